"""Carries a request's events from the worker thread to the event loop.

The worker only appends to a queue and wakes the loop. All encoding and writing happens on the loop, while the worker
is back inside llama.cpp.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from server.cache.keys import Fingerprint
from server.chat.reply.decoder import ReplyDecoder
from server.errors import ClientGoneError, RequestError
from server.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finished,
    KeepAlive,
    Progress,
    Reasoning,
    Text,
    Usage,
)
from server.request import Message, ToolCall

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


class Submission:
    """A request that the slot manager has accepted. Iterate it once: it ends when every choice has finished.

    Iteration raises RequestError if a choice fails or the request is cancelled, after the events that came before.
    """

    def __init__(self, waker: LoopWaker, choices: int, max_unread: int) -> None:
        # There is one prompt, except on the text completion routes.
        self.prompts: list[tuple[int, ...]] = []
        self.choices = choices
        # The newest decoder of each choice.
        self.decoders: dict[int, ReplyDecoder] = {}
        # Each choice's tokens so far. The worker appends, so they may be ahead of the events.
        self.tokens: list[list[int]] = [[] for _ in range(choices)]
        # What finds the first prompt in the cache.
        self.fingerprint: Fingerprint
        self.on_cancel: Callable[[], None] | None = None
        # Given each batch, it returns the events that the reader may have.
        self.review: Callable[[Submission, Batch], Awaitable[Batch]] | None = None
        # Given all the events that the reader has had, once it has had the last.
        self.on_end: Callable[[list[Event]], None] | None = None
        # False if the reader wants only the whole reply. Then tokens do not wake the event loop at all.
        self.streamed = True
        self._waker = waker
        self._max_unread = max_unread
        self._unread: deque[tuple[int, Event]] = deque()
        self._delivered: list[Event] = []
        self._ready = asyncio.Event()
        self._unfinished = choices
        self._error: RequestError | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def failed(self) -> bool:
        return self._error is not None

    def listen(self, choice: int, decoder: ReplyDecoder, *, prompt_only: bool) -> "ChoiceListener":
        self.decoders[choice] = decoder
        return (PromptOnlyListener if prompt_only else ChoiceListener)(self, choice, decoder)

    def push(self, choice: int, events: Sequence[Event]) -> None:
        """From any thread, and never blocks."""
        if self._error is not None:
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
        """End every choice. From any thread; the first error stands."""
        if self._error is None:
            self._error = error
            self._release()
            self._waker.wake(self._ready)

    def cancel(self) -> None:
        """Free the request's slots. Does nothing once it has ended."""
        if self._unfinished:
            self.fail(ClientGoneError())
            # A review holds the jobs too.
            self.review = self.review and _withhold

    async def next_batch(self) -> Batch:
        """Wait, then take all the events that have come. Empty at the end."""
        while self._unfinished:
            self._ready.clear()
            # Read before the queue, since events pushed before an error must be delivered before it.
            error = self._error
            if self._unread:
                batch = [self._unread.popleft() for _ in range(len(self._unread))]
                if self.review and not (batch := await self.review(self, batch)):
                    continue
                self._unfinished -= sum(type(event) is Finished for _, event in batch)
                if self.on_end:
                    self._delivered += [event for _, event in batch]
                    if not self._unfinished:
                        self.on_end(self._delivered)
                return batch
            if error is not None:
                self.review = None
                raise error
            await self._ready.wait()
        self.on_cancel = self.review = None
        return []

    async def __aiter__(self) -> AsyncIterator[tuple[int, Event]]:
        try:
            while batch := await self.next_batch():
                for item in batch:
                    yield item
        finally:
            self.cancel()

    def _release(self) -> None:
        # The callback holds the jobs, which hold this object: dropping it frees their decoders without a collection.
        on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel is not None:
            on_cancel()


def as_message(events: Sequence[Event]) -> Message:
    """`events` are all those of one choice. A call that was cut off is left out."""
    arguments: dict[int, list[str]] = {}
    for event in events:
        if isinstance(event, CallArguments):
            arguments.setdefault(event.index, []).append(event.text)
    ended = {event.index for event in events if isinstance(event, CallEnd)}
    starts = [event for event in events if isinstance(event, CallStart) and event.index in ended]
    return Message(
        "assistant",
        content="".join(event.text for event in events if isinstance(event, Text)),
        reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
        tool_calls=tuple(
            ToolCall(call.id, call.name, "".join(arguments.get(call.index, ())) or "{}") for call in starts
        ),
    )


async def _withhold(submission: Submission, batch: Batch) -> Batch:
    return []


class ChoiceListener:
    """One choice's `Listener`: turns the worker's tokens into events."""

    def __init__(self, submission: Submission, choice: int, decoder: ReplyDecoder) -> None:
        self._submission = submission
        self._choice = choice
        self._decoder = decoder

    def progress(self, progress: Progress) -> None:
        self._submission.push(self._choice, [progress])

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        self._submission.tokens[self._choice] += tokens
        if events := self._decoder.drain(sources):
            self._submission.push(self._choice, events)

    def finished(self, reason: str, usage: Usage) -> None:
        self._submission.push(self._choice, self._decoder.finish(reason, usage))

    def failed(self, error: RequestError) -> None:
        self._submission.fail(error)


class PromptOnlyListener(ChoiceListener):
    """For a limit of zero tokens, which warms the cache. A step always samples one token, so it is dropped here."""

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        if self._decoder.scorer:
            self._submission.push(self._choice, [self._decoder.scorer.result()])

    def finished(self, reason: str, usage: Usage) -> None:
        self._submission.push(self._choice, [Finished("length", replace(usage, completion_tokens=0))])
