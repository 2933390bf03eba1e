"""Puts questions to the processes that validate."""

import asyncio
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from server import confined
from server.service.limits import over_limit
from server.service.threads import shutting_down

# With two, one slow schema holds up nobody else.
_PROCESSES = 2
_REMEMBERED = 4096
_VALIDATOR = Path(__file__).with_name("validator.py")


class Checker:
    """The methods raise RequestError if a process gives no answer in time.

    What is remembered for one scope speeds up no other.
    """

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._threads = ThreadPoolExecutor(_PROCESSES, "forerun-check")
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
        confined.end_idle()

    async def _ask(self, scope: str, schemas: Sequence[str], text: str | None) -> list[str]:
        if self._closed:
            raise shutting_down()
        question = partial(confined.ask, _VALIDATOR, self._time_limit, scope, schemas, text)
        try:
            faults: list[str] = await asyncio.get_running_loop().run_in_executor(self._threads, question)
        except confined.OverrunError:
            what = "Too many seconds to check against the schema"
            raise over_limit(what, self._time_limit, "max_check_seconds") from None
        return faults
