"""Carries a request's events from the worker thread to the event loop.

The worker only appends to a queue and wakes the loop. All encoding and writing happens on the loop, while the worker
is back inside llama.cpp.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace

from server.chat.reply.decoder import ReplyDecoder
from server.errors import RequestError
from server.events import Event, Finished, KeepAlive, Progress, Usage

# Events in order, each with the index of its choice.
Batch = list[tuple[int, Event]]


class LoopWaker:
    """Wakes the event loop once for all the streams that a step has fed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: deque[asyncio.Event] = deque()
        self._scheduled = False

    def wake(self, ready: asyncio.Event) -> None:
        """Set `ready` from any thread."""
        self._waiting.append(ready)
        if not self._scheduled:
            self._scheduled = True
            # A closed loop has nobody left to wake.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        # Cleared first, so that an event added during the loop below schedules it again.
        self._scheduled = False
        while self._waiting:
            self._waiting.popleft().set()


class Outbox:
    """Any thread may push and fail, and neither blocks."""

    def __init__(self, waker: LoopWaker, choices: int, max_unread: int) -> None:
        # Each choice's tokens so far. The worker appends, so they may be ahead of the events.
        self.tokens: list[list[int]] = [[] for _ in range(choices)]
        # False if the reader wants only the whole reply. Then tokens do not wake the event loop at all.
        self.streamed = True
        # Its result is the first error, which ends every choice.
        self.failure: Future[RequestError] = Future()
        self._waker = waker
        self._max_unread = max_unread
        self._unread: deque[tuple[int, Event]] = deque()
        self._ready = asyncio.Event()

    def push(self, choice: int, events: Sequence[Event]) -> None:
        if self.failure.done():
            return
        if self.streamed and len(self._unread) >= self._max_unread:
            message = f"The client fell {self._max_unread} events behind the stream (see --max-unread-events)."
            self.fail(RequestError(message, status=408, code="slow_reader"))
            return
        self._unread.extend([(choice, event) for event in events])
        if self.streamed or type(events[-1]) is Finished:
            self._waker.wake(self._ready)

    def keep_alive(self) -> None:
        if not self._unread:
            self.push(0, [KeepAlive()])

    def fail(self, error: RequestError) -> None:
        with suppress(InvalidStateError):
            self.failure.set_result(error)
            self._waker.wake(self._ready)

    async def take(self) -> Batch:
        """Wait, then take all the events that have come. Raises the failure, after the events that came before it."""
        while True:
            self._ready.clear()
            failed = self.failure.done()
            if self._unread:
                return [self._unread.popleft() for _ in range(len(self._unread))]
            if failed:
                raise self.failure.result()
            await self._ready.wait()


class ChoiceListener:
    """One choice's `Listener`: turns the worker's tokens into events."""

    def __init__(self, outbox: Outbox, choice: int, decoder: ReplyDecoder) -> None:
        self._outbox = outbox
        self._choice = choice
        self._decoder = decoder

    def progress(self, progress: Progress) -> None:
        self._outbox.push(self._choice, [progress])

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        self._outbox.tokens[self._choice] += tokens
        if events := self._decoder.drain(sources):
            self._outbox.push(self._choice, events)

    def finished(self, reason: str, usage: Usage) -> None:
        self._outbox.push(self._choice, self._decoder.finish(reason, usage))

    def failed(self, error: RequestError) -> None:
        self._outbox.fail(error)


class PromptOnlyListener(ChoiceListener):
    """For a limit of zero tokens, which warms the cache. A step always samples one token, so it is dropped here."""

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        if self._decoder.scorer:
            self._outbox.push(self._choice, [self._decoder.scorer.result()])

    def finished(self, reason: str, usage: Usage) -> None:
        self._outbox.push(self._choice, [Finished("length", replace(usage, completion_tokens=0))])
