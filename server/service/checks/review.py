"""Stands between a request's events and its client, so that nothing invalid is reported as a success."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from server.chat.reply.decoder import ReplyDecoder
from server.errors import InvalidReplyError
from server.events import CallArguments, CallEnd, CallStart, Event, Finished, KeepAlive, Progress
from server.service.checks.checker import Checker
from server.service.outbox import Batch, Outbox

TRIES = 3

# Given a choice and how many tries it has had: starts it again, and returns its new decoder.
Retry = Callable[[int, int], Awaitable[ReplyDecoder]]


@dataclass
class _Try:
    decoder: ReplyDecoder
    number: int = 1
    held: list[Event] = field(default_factory=list)
    # The name of the latest call, and its arguments so far.
    tool: str = ""
    arguments: list[str] = field(default_factory=list)
    sent: bool = False
    spoiled: bool = False


class Review:
    """A choice that breaks its schema is tried again if none of it has been sent. Otherwise the request fails."""

    def __init__(self, checker: Checker, outbox: Outbox, decoders: Sequence[ReplyDecoder], retry: Retry) -> None:
        self._outbox = outbox
        self._checker = checker
        self._retry = retry
        self._tries = [_Try(decoder) for decoder in decoders]

    async def __call__(self, batch: Batch) -> Batch:
        """The events that may go on."""
        passed: Batch = []
        for choice, event in batch:
            attempt = self._tries[choice]
            if isinstance(event, KeepAlive | Progress):
                passed.append((choice, event))
                continue
            if not attempt.spoiled and (fault := await self._fault(attempt, event)):
                attempt.spoiled = True
                if attempt.sent or attempt.number == TRIES:
                    self._outbox.fail(InvalidReplyError(fault, attempt.number))
                    return passed
            if isinstance(event, Finished):
                event = replace(event, usage=replace(event.usage, tries=attempt.number))
            if not attempt.spoiled:
                attempt.held.append(event)
            elif isinstance(event, Finished) and not self._outbox.failure.done():
                self._tries[choice] = _Try(await self._retry(choice, attempt.number), attempt.number + 1)
        for choice, attempt in enumerate(self._tries):
            if (
                attempt.held
                and not attempt.spoiled
                and (self._outbox.streamed or isinstance(attempt.held[-1], Finished))
            ):
                passed += [(choice, event) for event in attempt.held]
                attempt.held, attempt.sent = [], True
        return passed

    async def _fault(self, attempt: _Try, event: Event) -> str:
        promises = attempt.decoder.promises
        match event:
            case CallStart(name=name):
                attempt.tool, attempt.arguments = name, []
            case CallArguments(text=text):
                attempt.arguments.append(text)
            case CallEnd() if attempt.tool in promises.calls:
                fault = await self._checker.reply_fault(
                    promises.scope, promises.calls[attempt.tool], "".join(attempt.arguments)
                )
                return fault and f"The model's call to {attempt.tool!r} does not fit its schema: {fault}"
            case Finished(reason="stop", stop_string=stop) if promises.answer is not None:
                fault = await self._checker.reply_fault(promises.scope, promises.answer, attempt.decoder.answer)
                cut = ", and a `stop` string ended it" if stop else ""
                return fault and f"The model's answer does not fit its schema: {fault}{cut}"
        return ""
