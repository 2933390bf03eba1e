"""The target's memory and its followers' as one: nothing here moves one without the others."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from speculative.drafters.base import Follower
from speculative.engine.ledger import Ledger, Shares, after_fork, after_trim
from speculative.rollback import can_trim, window_holds
from speculative.sequence import Blob, Checkpoint, Sequence, Snapshot
from speculative.target import Hidden, Target
from speculative.tiles import splits_tile

log = logging.getLogger(__name__)


class Memory:
    """Every method leaves `sequence.evaluated` at what memory really holds, which may be less than was asked."""

    def __init__(self, target: Target, drafters: list[Follower], faults: Counter[str]) -> None:
        self._target = target
        self._traits = target.traits
        self._drafters = drafters
        self._faults = faults
        # Drafters' caches are no larger than the target's, so they could not hold copies of what it shares.
        self._forks_share = self._traits.shares_cells and not drafters
        self._shares: Shares = {}
        # A drafter that lost its place stays off for a sequence until the next request begins in it.
        self._following = [list(drafters) for _ in range(self._traits.n_seq)]

    def ledger(self, sequences: list[Sequence]) -> Ledger:
        held = {each.id: each.evaluated for each in sequences}
        known = {each.id: len(each.tokens) for each in sequences}
        return Ledger(self._traits, self._forks_share, held, known, self._shares)

    def following(self, sequence: Sequence) -> list[Follower]:
        """The drafters that stand where the target does."""
        for drafter in self._following[sequence.id]:
            with self._contained(drafter, sequence):
                if not drafter.in_step(sequence.id, sequence.evaluated):
                    self._drop(drafter, sequence, "its position is not the target's")
        return self._following[sequence.id]

    def rejoin(self, sequence: Sequence) -> None:
        """Bring back the drafters that an earlier request lost, or that a restored state did not have."""
        lost = [drafter for drafter in self._drafters if drafter not in self._following[sequence.id]]
        self._following[sequence.id] = list(self._drafters)
        for drafter in lost:
            with self._contained(drafter, sequence):
                drafter.rejoin(sequence)

    def advance(self, sequence: Sequence, rows: int, hidden: Hidden | None) -> None:
        """The target has evaluated and kept the next `rows` known tokens. `hidden` ends with the last one's row."""
        start = sequence.evaluated
        sequence.evaluated += rows
        for drafter in self._following[sequence.id]:
            with self._contained(drafter, sequence):
                drafter.follow(sequence, start, hidden)

    def trim_pass(self, sequence: Sequence, length: int) -> bool:
        """Undo the end of the pass that has just run, of which the drafters know nothing."""
        # A hybrid reports its recurrent position as the oldest, but one micro-batch cannot have moved its window.
        intact = self._traits.recurrent or window_holds(self._traits, self._oldest(sequence), length)
        return intact and self._target.trim(sequence.id, length)

    def undo_pass(self, sequence: Sequence, before: Blob | None) -> None:
        """Undo all of the pass that has just run: from the state saved `before` it, or else from further back."""
        if before is None or not self._load_partial(sequence, sequence.evaluated, before):
            self._fall_back(sequence, sequence.evaluated)

    def reachable(self, held: Sequence | Snapshot, length: int) -> int:
        """The longest prefix, of at most `length` evaluated tokens, that `rewind` can keep."""
        checkpoint = _latest(held, length)
        return max(self._trim_point(held, length), checkpoint.length if checkpoint else 0)

    def rewind(self, sequence: Sequence, length: int) -> None:
        point = self._trim_point(sequence, length)
        if point < self.reachable(sequence, length):
            self._fall_back(sequence, length)
        elif point == 0 or not self._target.trim(sequence.id, point):
            self.clear(sequence)
        elif point < sequence.evaluated:
            self._stand_at(sequence, point)
            for drafter in self._following[sequence.id]:
                with self._contained(drafter, sequence):
                    drafter.trim(sequence.id, point)

    def clear(self, sequence: Sequence) -> None:
        self._target.trim(sequence.id, 0)
        self._stand_at(sequence, 0)
        self._following[sequence.id] = list(self._drafters)
        for drafter in self._drafters:
            with self._contained(drafter, sequence):
                drafter.trim(sequence.id, 0)

    def checkpoint(self, sequence: Sequence) -> Checkpoint:
        state = self._target.save(sequence.id, partial=True)
        return Checkpoint(sequence.evaluated, state, self._save_drafters(sequence, partial=True))

    def save(self, sequence: Sequence) -> Snapshot:
        return Snapshot(
            tuple(sequence.tokens[: sequence.evaluated]),
            self._target.save(sequence.id, partial=False),
            self._save_drafters(sequence, partial=False),
            tuple(sequence.checkpoints),
        )

    def restore(self, sequence: Sequence, snapshot: Snapshot) -> bool:
        self.clear(sequence)
        length = len(snapshot.tokens)
        with self._cleared_on_failure(sequence):
            loaded = self._target.load(sequence.id, snapshot.state, partial=False)
        if not loaded or not self._holds(sequence, length):
            self.clear(sequence)
            return False
        sequence.checkpoints = sorted(snapshot.checkpoints, key=lambda checkpoint: checkpoint.length)
        self._stand_at(sequence, length)
        self._load_drafters(sequence, snapshot.drafters, partial=False)
        return True

    def fork(self, source: Sequence, destination: Sequence) -> bool:
        self.clear(destination)
        with self._cleared_on_failure(destination):
            if not (self._forks_share and self._target.share(source.id, destination.id)):
                return self.restore(destination, self.save(source))
        self._shares = after_fork(self._shares, source.id, destination.id, source.evaluated)
        destination.checkpoints = list(source.checkpoints)
        destination.evaluated = source.evaluated
        return True

    def _trim_point(self, held: Sequence | Snapshot, length: int) -> int:
        """Where trimming alone can resume, at or just before `length`. Zero if nowhere."""
        if isinstance(held, Snapshot):
            evaluated = len(held.tokens)
            # Only the window is saved.
            oldest = max(0, evaluated - self._traits.n_swa + 1)
            overlaps = [each.overlap for each in self._drafters if length < evaluated]
        else:
            evaluated, oldest = held.evaluated, self._oldest(held)
            overlaps = [each.overlap for each in self._following[held.id] if not each.resumes(held.id, length)]
        overlap = max(overlaps, default=0)
        point = max(0, length - overlap)
        while point and (splits_tile(held.tokens, point) or splits_tile(held.tokens, point + overlap)):
            point -= 1
            overlap = max((each.overlap for each in self._drafters), default=0)
        return point if can_trim(self._traits, evaluated, oldest, point) else 0

    def _fall_back(self, sequence: Sequence, length: int) -> None:
        checkpoint = _latest(sequence, length)
        if checkpoint and self._load_partial(sequence, checkpoint.length, checkpoint.state):
            self._stand_at(sequence, checkpoint.length)
            self._load_drafters(sequence, checkpoint.drafters, partial=True)
        else:
            self.clear(sequence)

    def _load_partial(self, sequence: Sequence, length: int, state: Blob) -> bool:
        # Without the trim, stale attention cells stay, and llama.cpp reports nothing.
        loaded = self._target.load(sequence.id, state, partial=True) and self._target.trim(sequence.id, length)
        return loaded and self._holds(sequence, length)

    def _stand_at(self, sequence: Sequence, length: int) -> None:
        sequence.evaluated = length
        sequence.checkpoints[:] = [each for each in sequence.checkpoints if each.length <= length]
        self._shares = after_trim(self._shares, sequence.id, length)

    def _holds(self, sequence: Sequence, length: int) -> bool:
        return self._target.length(sequence.id) == length

    def _oldest(self, sequence: Sequence) -> int:
        return self._target.oldest(sequence.id) if self._traits.n_swa else 0

    def _save_drafters(self, sequence: Sequence, *, partial: bool) -> dict[str, Blob]:
        states = {}
        for drafter in self.following(sequence):
            with self._contained(drafter, sequence):
                states[drafter.name] = drafter.save(sequence.id, partial=partial)
        return states

    def _load_drafters(self, sequence: Sequence, states: Mapping[str, Blob], *, partial: bool) -> None:
        for drafter in self._following[sequence.id]:
            with self._contained(drafter, sequence):
                if drafter.name not in states:
                    self._leave_behind(drafter, sequence)
                elif not drafter.load(sequence.id, sequence.evaluated, states[drafter.name], partial=partial):
                    self._drop(drafter, sequence, "it refused its saved state")

    def _drop(self, drafter: Follower, sequence: Sequence, reason: object) -> None:
        log.warning("%s is off for the request in sequence %d: %s", drafter.name, sequence.id, reason)
        self._faults[drafter.name] += 1
        self._leave_behind(drafter, sequence)

    def _leave_behind(self, drafter: Follower, sequence: Sequence) -> None:
        # A new list, since callers are looping over the old one.
        self._following[sequence.id] = [other for other in self._following[sequence.id] if other is not drafter]
        # Its fault has been counted, and `rejoin` starts it afresh.
        with suppress(Exception):
            drafter.trim(sequence.id, 0)

    @contextmanager
    def _cleared_on_failure(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.clear(sequence)
            raise

    @contextmanager
    def _contained(self, drafter: Follower, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._drop(drafter, sequence, error)


def _latest(held: Sequence | Snapshot, length: int) -> Checkpoint | None:
    return max((each for each in held.checkpoints if each.length <= length), key=lambda each: each.length, default=None)
