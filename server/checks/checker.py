"""Puts questions to the processes that validate."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, LifoQueue
from typing import Any

from server.errors import RequestError
from server.limits import over_limit
from server.threads import shutting_down

# With two, one slow schema holds up nobody else.
_PROCESSES = 2
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("validator.py")))

Process = subprocess.Popen[bytes]


class Checker:
    """A process starts when it is first needed. The methods raise RequestError if it gives no answer in time."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._threads = ThreadPoolExecutor(_PROCESSES, "forerun-check")
        self._idle: LifoQueue[Process] = LifoQueue()
        self._closed = False

    async def schema_faults(self, schemas: Sequence[Mapping[str, Any]]) -> list[str]:
        """For each schema: why nothing can be checked against it, or nothing."""
        return await self._ask(schemas, None)

    async def reply_fault(self, schema: Mapping[str, Any], text: str) -> str:
        """Where the text breaks the schema and how, or nothing."""
        return (await self._ask([schema], text))[0]

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._threads.shutdown)
        while not self._idle.empty():
            _end(self._idle.get())

    async def _ask(self, schemas: Sequence[Mapping[str, Any]], text: str | None) -> list[str]:
        if self._closed:
            raise shutting_down()
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._exchange, schemas, text)

    def _exchange(self, schemas: Sequence[Mapping[str, Any]], text: str | None) -> list[str]:
        question = json.dumps([self._time_limit, schemas, text], default=dict).encode() + b"\n"
        process, answer = self._process(), b""
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(question)
            process.stdin.flush()
            answer = process.stdout.readline()
        if not answer.endswith(b"\n"):
            _end(process)
            raise over_limit("Too many seconds to check against the schema", self._time_limit, "max_check_seconds")
        self._idle.put(process)
        faults: list[str] = json.loads(answer)
        return faults

    def _process(self) -> Process:
        with suppress(Empty):
            while (process := self._idle.get_nowait()).poll() is not None:
                _end(process)
            return process
        process = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        # It writes an empty line when it is ready.
        if not (process.stdout and process.stdout.readline()):
            _end(process)
            problem = "The schema validator did not start. Is jsonschema-rs installed?"
            raise RequestError(problem, status=500, code="internal_error")
        return process


def _end(process: Process) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
