"""One completion as the slot manager sees it, from its arrival to its end: tokens in, tokens out."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from server.cache.checkpoints import likely_places
from server.cache.index import Entry
from server.cache.keys import Fingerprint, Key
from server.errors import RequestError
from server.events import Progress, Usage
from server.request import MessageStart, Scope
from speculative import Decoder, DraftHints, Image, Scorer, Snapshot
from speculative.internal import DraftCounts

# No generation prompt is longer.
GENERATION_PROMPT_TOKENS = 32


class Listener(Protocol):
    """Called on the worker thread, so no call may block. Unless cancelled, a job ends with one of the last two."""

    def progress(self, progress: Progress) -> None: ...

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        """The job's decoder has already accepted these tokens."""

    def finished(self, reason: str, usage: Usage) -> None: ...

    def failed(self, error: RequestError) -> None: ...


class Waiter:
    """A listener that cares only for the end."""

    def __init__(self) -> None:
        self.done: Future[None] = Future()
        # Nobody can cancel it now, so setting its result cannot fail.
        self.done.set_running_or_notify_cancel()

    def progress(self, progress: Progress) -> None:
        pass

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        pass

    def finished(self, reason: str, usage: Usage) -> None:
        self.done.set_result(None)

    def failed(self, error: RequestError) -> None:
        self.done.set_exception(error)


@dataclass(frozen=True)
class Fetch:
    """A cache file that is being read for a waiting job."""

    entry: Entry[Path]
    saved: Future[Snapshot | Exception]


@dataclass(eq=False)
class Job:
    """The fields say what is asked. Once it is submitted, the rest belongs to the slot manager.

    It outlives each stay in a slot, so a preempted job resumes with its tokens and its counts.
    """

    request_id: str
    prompt: tuple[int, ...]
    decoder: Decoder
    listener: Listener
    # Prompt lengths, ascending, at which a later prompt is likely to part from this one: the start of each
    # message's content, the end of the system text and tools, and the start of the generation prompt.
    boundaries: tuple[int, ...] = ()
    hints: DraftHints = DraftHints()  # noqa: RUF009
    scope: Scope = Scope()  # noqa: RUF009
    cache_prompt: bool = True
    # The one slot that it may run in, as llama-server's `id_slot` asks. Too large a number wraps around.
    slot: int | None = None
    scorer: Scorer | None = None
    messages: tuple[MessageStart, ...] = ()
    # Those whose stand-ins are in the prompt.
    images: tuple[Image, ...] = ()
    # For the log: how many tokens that the model was sure of its decoder has refused.
    overruled: Callable[[], int] = lambda: 0

    def __post_init__(self) -> None:
        # The order of arrival.
        self.number = 0
        # The round of the queue in which its key gives it a turn.
        self.round = 0
        # What to begin with: the prompt, and after preemption the reply so far too.
        self.tokens = self.prompt
        self.key = Key.of(self.scope, self.prompt, self._reply_start)
        self.places = likely_places(len(self.prompt), self.boundaries)
        self.fetch: Fetch | None = None
        # The files that it could not read.
        self.unread: set[Entry[Path]] = set()
        self.cancelled = False
        # Its owner has purged the cache, so it must leave nothing behind.
        self.purged = False
        self.preempted = False
        self.ended = False
        self.slot_id = -1
        self.cached = 0
        # The prompt's other tokens that have been evaluated, and what the log will say of its reuse.
        self.read = 0
        self.reuse = ""
        self.emitted = 0
        self.counts = DraftCounts()
        self.arrived = time.perf_counter()
        self.started: float | None = None
        self.first_token: float | None = None
        self.last_token = 0.0

    @property
    def tag(self) -> dict[str, str]:
        """The `extra` of a log line about it."""
        return {"request_id": self.request_id}

    def add_counts(self, counts: DraftCounts) -> None:
        self.counts.drafted.update(counts.drafted)
        self.counts.accepted.update(counts.accepted)

    def progress(self, evaluated: int) -> Progress:
        return Progress(len(self.prompt), self.cached, evaluated, self.usage().prompt_seconds)

    def usage(self) -> Usage:
        now = time.perf_counter()
        started = self.started or now
        return Usage(
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached,
            completion_tokens=self.emitted,
            queue_seconds=started - self.arrived,
            prompt_seconds=(self.first_token or now) - started,
            generation_seconds=self.last_token - self.first_token if self.first_token else 0.0,
            drafted=Counter(self.counts.drafted),
            accepted=Counter(self.counts.accepted),
            slot=self.slot_id,
        )

    def fingerprint(self) -> Fingerprint:
        """Recognises each state that holds the job's messages, however a later prompt renders the reply."""
        return Fingerprint.of(self.key, self._reply_start)

    @property
    def _reply_start(self) -> int:
        """Where the generation prompt begins. A prompt that shares this much goes on from here, or asks again."""
        length = len(self.prompt)
        return max(self.boundaries[-1], length - GENERATION_PROMPT_TOKENS) if self.boundaries else length
