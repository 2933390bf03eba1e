"""The threads for template, tokenizer and grammar work, which must stall neither the event loop nor the worker."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from threading import Event
from typing import Any, TypeVar

from server.abandoning import ABANDONED
from server.errors import RequestError
from server.service.limits import over_limit
from speculative import InputError
from speculative.internal import TooLargeError

T = TypeVar("T")

# The work is mostly Python, so more threads would only take the GIL from the worker more often.
_THREADS = 4
_CLOSING_SECONDS = 3


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503, code="shutting_down")


class PreparingThreads:
    """Work that overruns or loses its client stops at its next `stop_if_abandoned`, and keeps its thread until then."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._pool = ThreadPoolExecutor(_THREADS, "forerun-prepare")
        # Waiting here, and not in the pool's queue, keeps the wait out of a request's time limit.
        self._free = asyncio.Semaphore(_THREADS)
        self._running: set[asyncio.Future[Any]] = set()
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._running)

    async def run(self, work: Callable[[], T]) -> T:
        await self._free.acquire()
        if self._closed:
            self._free.release()
            raise shutting_down()
        context, abandoned = copy_context(), Event()
        context.run(ABANDONED.set, abandoned)
        future = asyncio.wrap_future(self._pool.submit(context.run, work))
        self._running.add(future)
        future.add_done_callback(self._ended)
        try:
            await asyncio.wait([future], timeout=self._time_limit)
        finally:
            abandoned.set()
        if not future.done():
            raise over_limit("Too many seconds to prepare the request", self._time_limit, "max_prepare_seconds")
        try:
            return future.result()
        except TooLargeError as error:
            raise RequestError(str(error), status=413, code="too_large") from None
        except InputError as error:
            raise RequestError(str(error)) from None

    async def close(self) -> None:
        """Refuse new work, and wait a little for the rest. It may still be `busy` afterwards."""
        self._closed = True
        self._pool.shutdown(wait=False)
        if self._running:
            await asyncio.wait(self._running, timeout=_CLOSING_SECONDS)

    def _ended(self, future: asyncio.Future[Any]) -> None:
        self._running.remove(future)
        self._free.release()
        if not future.cancelled():
            # Marks the error of abandoned work as seen, or asyncio would log it.
            future.exception()
