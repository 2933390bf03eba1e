"""The slot manager's records: a job from arrival to its end, and a slot."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from server.cache.checkpoints import likely_places
from server.cache.keys import Fingerprint, Key, Scope, digest
from server.cache.shelf import Entry
from server.events import Progress, Usage
from server.slots.job import Job
from server.slots.scheduler import Demand
from speculative.errors import EvaluationError
from speculative.sequence import DraftCounts, Sequence, Snapshot

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# No generation prompt is longer.
GENERATION_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Fetch:
    """A cache file that is being read for a waiting job."""

    entry: Entry[Path]
    snapshot: Future[Snapshot | Exception]


class Run:
    """Outlives each stay in a slot, so a parked job resumes with its tokens and its counts."""

    def __init__(self, job: Job, number: int, scope: Scope | None = None) -> None:
        self.job = job
        # The order of arrival.
        self.number = number
        # What to begin with: the prompt, and after parking the reply so far too.
        self.tokens = job.prompt
        self.key = Key.of(scope or _scope(job), job.prompt, _reply_start(job))
        self.places = likely_places(len(job.prompt), job.boundaries)
        self.fetch: Fetch | None = None
        # The files that it could not read.
        self.unread: set[Entry[Path]] = set()
        self.cancelled = False
        # Its owner has purged the cache, so it must leave nothing behind.
        self.purged = False
        self.parked = False
        self.ended = False
        self.slot_id = -1
        self.cached = 0
        self.emitted = 0
        self.counts = DraftCounts()
        self.arrived = time.perf_counter()
        self.started: float | None = None
        self.first_token: float | None = None
        self.last_token = 0.0

    @property
    def tag(self) -> dict[str, str]:
        """The `extra` of a log line about it."""
        return {"request_id": self.job.request_id}

    def add_counts(self, counts: DraftCounts) -> None:
        self.counts.drafted.update(counts.drafted)
        self.counts.accepted.update(counts.accepted)

    def progress(self, evaluated: int) -> Progress:
        return Progress(len(self.job.prompt), self.cached, evaluated, self.usage().prompt_seconds)

    def usage(self) -> Usage:
        now = time.perf_counter()
        started = self.started or now
        return Usage(
            prompt_tokens=len(self.job.prompt),
            cached_tokens=self.cached,
            completion_tokens=self.emitted,
            queue_seconds=started - self.arrived,
            prompt_seconds=(self.first_token or now) - started,
            generation_seconds=self.last_token - self.first_token if self.first_token else 0.0,
            drafted=Counter(self.counts.drafted),
            accepted=Counter(self.counts.accepted),
            slot=self.slot_id,
        )


@dataclass(eq=False)
class Slot:
    sequence: Sequence
    run: Run | None = None
    # While it is idle, the tokens that it holds. While it is busy, those that the run began with.
    key: Key = field(default_factory=lambda: Key(Scope()))
    # From the last run: where later prompts may part, and when it ended.
    places: dict[int, float] = field(default_factory=dict)
    last_used: int = 0
    # Lengths ahead, ascending, at which to take a checkpoint.
    marks: list[int] = field(default_factory=list)
    # The length and the time of the last one.
    checkpointed: int = 0
    checkpointed_at: float = 0.0
    # Whether a client has put this conversation here by the slot's id, and so may come back to save or erase it.
    claimed: bool = False
    # What it held before it was emptied to make room, until another request runs in it.
    moved: Key | None = None
    # The most cells that other slots have held while it grew, and what passes have paid for those since.
    stranded: int = 0
    waste: int = 0
    # Whether its present state has been offered to the disk.
    offered: bool = False
    # Whether it must stay off the disk.
    transient: bool = False

    @property
    def id(self) -> int:
        return self.sequence.id

    @property
    def length(self) -> int:
        return self.sequence.evaluated

    def common(self, key: Key) -> int:
        """The evaluated tokens that it shares with a prompt."""
        return min(self.key.common(key), self.length)

    def demand(self) -> Demand:
        backlog = self.sequence.backlog
        return Demand(self.sequence.generating, backlog, self.marks[0] - self.length if self.marks else backlog)


def fingerprint(job: Job) -> Fingerprint:
    """Recognises each state that holds the job's messages, however a later prompt renders the reply."""
    return Fingerprint.of(Key.of(_scope(job), job.prompt), _reply_start(job))


def _scope(job: Job) -> Scope:
    return Scope(digest(job.owner), digest(job.cache_salt))


def _reply_start(job: Job) -> int:
    """Where the generation prompt begins. A prompt that shares this much goes on from here, or asks again."""
    length = len(job.prompt)
    return max(job.boundaries[-1], length - GENERATION_PROMPT_TOKENS) if job.boundaries else length


def if_copied(slot: Slot, copy: Callable[[], Result]) -> Result | None:
    """Run something that copies a slot's state. A copy only saves time, so one that fails must end nothing."""
    try:
        return copy()
    except (MemoryError, EvaluationError) as error:
        logger.warning("The %d tokens of slot %d are not copied: %s", slot.length, slot.id, str(error) or "no memory")
        return None
