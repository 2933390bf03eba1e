"""Puts questions to the processes that validate."""

import asyncio
import hashlib
import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, LifoQueue

from server.errors import RequestError
from server.service.limits import over_limit
from server.service.threads import shutting_down

# With two, one slow schema holds up nobody else.
_PROCESSES = 2
_REMEMBERED = 4096
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("validator.py")))

Process = subprocess.Popen[bytes]


class Checker:
    """A process starts when it is first needed. The methods raise RequestError if it gives no answer in time.

    What is remembered for one scope speeds up no other.
    """

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._threads = ThreadPoolExecutor(_PROCESSES, "forerun-check")
        self._idle: LifoQueue[Process] = LifoQueue()
        self._sound: set[bytes] = set()
        self._closed = False

    async def schema_faults(self, scope: str, schemas: Sequence[str]) -> list[str]:
        """For each schema, as JSON: why nothing can be checked against it, or nothing."""
        key = hashlib.sha256("\0".join((scope, *schemas)).encode(errors="surrogatepass")).digest()
        if key in self._sound:
            return [""] * len(schemas)
        faults = await self._ask(scope, schemas, None)
        if len(self._sound) >= _REMEMBERED:
            self._sound.clear()
        if not any(faults):
            self._sound.add(key)
        return faults

    async def reply_fault(self, scope: str, schema: str, text: str) -> str:
        """Where the text breaks the schema and how, or nothing."""
        return (await self._ask(scope, [schema], text))[0]

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._threads.shutdown)
        self.forget()

    def forget(self) -> None:
        """End the idle processes, and with them the schemas that they remember."""
        with suppress(Empty):
            while True:
                _end(self._idle.get_nowait())

    async def _ask(self, scope: str, schemas: Sequence[str], text: str | None) -> list[str]:
        if self._closed:
            raise shutting_down()
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._exchange, scope, schemas, text)

    def _exchange(self, scope: str, schemas: Sequence[str], text: str | None) -> list[str]:
        question = json.dumps([self._time_limit, scope, schemas, text]).encode() + b"\n"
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
