"""A sequence that the server keeps, and the states that it goes through."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from server.cache.keys import Key
from server.request import Scope
from server.slots.job import Job
from server.slots.scheduler import Demand
from speculative import Sequence
from speculative.internal import EvaluationError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass
class CheckpointPlan:
    """The checkpointer's notes on a slot."""

    # Where later prompts may part from its last one.
    places: dict[int, float] = field(default_factory=dict)
    # Lengths ahead, ascending, at which to take a checkpoint.
    marks: list[int] = field(default_factory=list)
    # The length and the time of the last one.
    length: int = 0
    time: float = 0.0


@dataclass
class Waste:
    """The most cells that other slots have held while a slot grew, and what passes have paid for those since."""

    cells: int = 0
    paid: int = 0


class Slot:
    """It is empty, then busy with a job, then idle with what that job has evaluated, until it is emptied again.

    Only these methods change its fields. They record a change that the pool has made in the engine.
    """

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.job: Job | None = None
        # While it is idle, the tokens that it holds. While it is busy, those that the job began with.
        self.key = Key(Scope())
        # When it last became idle, by the pool's count. This also tells one of its contents from the next.
        self.last_used = 0
        # Whether a client has put this conversation here by the slot's id, and so may come back to save or erase it.
        self.claimed = False
        # What it held before it was emptied to make room, until another request runs in it.
        self.moved: Key | None = None
        # Whether its state must stay off the disk.
        self.transient = False
        self.plan = CheckpointPlan()
        self.waste = Waste()

    @property
    def id(self) -> int:
        return self.sequence.id

    @property
    def length(self) -> int:
        return self.sequence.evaluated

    @property
    def conversation(self) -> Key | None:
        """What it holds, or held until it was emptied to make room."""
        return self.key or self.moved

    def common(self, key: Key) -> int:
        """The evaluated tokens that it shares with a prompt."""
        return min(self.key.common(key), self.length)

    def demand(self) -> Demand:
        backlog, marks = self.sequence.backlog, self.plan.marks
        return Demand(self.sequence.generating, backlog, marks[0] - self.length if marks else backlog)

    def started(self, job: Job, *, transient: bool) -> None:
        self.claimed = job.slot is not None or (self.claimed and self.key.leads_to(job.key))
        self.job, self.key, self.moved, self.transient = job, job.key, None, transient
        self.waste = self.waste if self.length else Waste()

    def ended(self, now: int) -> None:
        """A preempted job's reply is still wanted, so it does not count as one that a later prompt may replace."""
        job, self.job = self.job, None
        self._holds(self.key.scope, 0 if job and job.preempted else self.key.reply_start, now)
        self.key = replace(self.key, follows=job.key.follows if job else None)

    def restored(self, scope: Scope, reply_start: int, now: int) -> None:
        """From a slot file."""
        self._holds(scope, reply_start, now)
        self.claimed = True

    def purged(self) -> None:
        """Its job goes on, but nothing of it may be stored."""
        self.transient = True

    def emptied(self, *, to_make_room: bool = False) -> None:
        self.moved = self.conversation if to_make_room else None
        self.key, self.plan, self.waste = Key(Scope()), CheckpointPlan(), Waste()
        self.transient = self.claimed = False

    def _holds(self, scope: Scope, reply_start: int, now: int) -> None:
        self.key = Key.of(scope, self.sequence.tokens[: self.length], reply_start)
        self.last_used, self.moved = now, None


def if_copied(slot: Slot, copy: Callable[[], Result]) -> Result | None:
    """Run something that copies a slot's state. A copy only saves time, so one that fails must end nothing."""
    try:
        return copy()
    except (MemoryError, EvaluationError) as error:
        logger.warning("The %d tokens of slot %d are not copied: %s", slot.length, slot.id, str(error) or "no memory")
        return None
