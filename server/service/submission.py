"""A request that the slot manager has accepted, as a protocol reads it."""

from collections.abc import Callable, Sequence
from functools import partial

from server.errors import ClientGoneError
from server.events import CallArguments, CallEnd, CallStart, Event, Finished, Reasoning, Text
from server.request import Message, ToolCall
from server.service.checks.review import Review
from server.service.outbox import Batch, Outbox
from server.slots.job import Job


class Submission:
    def __init__(
        self,
        outbox: Outbox,
        jobs: list[Job],
        n: int,
        cancel: Callable[[Job], None],
        review: Review | None = None,
        on_end: Callable[[list[Event]], None] | None = None,
    ) -> None:
        """There are `n` jobs for each prompt, and a review may replace one. `on_end` gets all that the reader had."""
        self.outbox = outbox
        self.choices = len(jobs)
        self.tokens = outbox.tokens
        # There is one prompt, except on the text completion routes.
        self.prompts = [job.prompt for job in jobs[::n]]
        self.prompt_tokens = sum(map(len, self.prompts))
        # What finds the first prompt in the cache.
        self.fingerprint = jobs[0].fingerprint()
        self._jobs = jobs
        self._review = review
        self._on_end = on_end
        self._delivered: list[Event] = []
        self._unfinished = len(jobs)
        outbox.failure.add_done_callback(partial(_cancel_all, jobs, cancel))

    def cancel(self) -> None:
        """Free the request's slots. Does nothing once it has ended."""
        if self._unfinished:
            self.outbox.fail(ClientGoneError())

    async def next_batch(self) -> Batch:
        """Empty once every choice has finished. Raises RequestError if one fails or the request is cancelled."""
        batch: Batch = []
        while self._unfinished and not batch:
            batch = await self.outbox.take()
            batch = await self._review(batch) if self._review else batch
        self._unfinished -= sum(type(event) is Finished for _, event in batch)
        if self._on_end and batch:
            self._delivered += [event for _, event in batch]
            if not self._unfinished:
                self._on_end(self._delivered)
        if not self._unfinished:
            self._jobs.clear()
        return batch


def _cancel_all(jobs: list[Job], cancel: Callable[[Job], None], _: object) -> None:
    for job in jobs:
        cancel(job)
    # The jobs hold the outbox, which holds this list. Emptying it frees their decoders without a collection.
    jobs.clear()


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
