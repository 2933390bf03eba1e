"""The slots: which one a request gets, what is put into it first, and where its old state goes."""

import logging
from collections.abc import Callable
from functools import partial

from server.cache.budget import Budget
from server.cache.keys import Key, Scope
from server.cache.settings import CacheSettings
from server.cache.shelf import Entry, worth_copying
from server.cache.store import PromptCache
from server.slots.checkpointer import Checkpointer
from server.slots.lookup import Found
from server.slots.run import Run, Slot, if_copied
from speculative import Engine, Snapshot

logger = logging.getLogger(__name__)

# In a unified cache a pass pays for every cell up to the highest in use, whoever holds it. Copying a cell out and
# in again costs about as much as so many passes pay for it...
PASSES_PER_COPY = 40
# ...where a pass counts once more for each so many prompt rows. Fewer dead cells than the last go unnoticed.
ROWS_PER_PASS = 8
MIN_DEAD_CELLS = 256


class Pool:
    """Belongs to the worker thread."""

    def __init__(self, engine: Engine, cache: PromptCache, settings: CacheSettings, budget: Budget) -> None:
        self.slots = [Slot(engine.open()) for _ in range(engine.traits.n_seq)]
        self.checkpointer = Checkpointer(engine, self.slots, settings, budget.checkpoints)
        self._engine = engine
        self._cache = cache
        self._caching = settings.cache_prompt
        self._clears_idle = settings.cache_idle_slots and engine.traits.unified
        self._longest_copy = budget.longest_copy
        self._releases = 0

    @property
    def idle(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.run is None]

    def pinned(self, run: Run) -> Slot | None:
        return None if run.job.slot is None else self.slots[run.job.slot % len(self.slots)]

    @property
    def cells_used(self) -> int:
        """An estimate: the engine does not say which cells forks really share."""
        lengths = [(slot.length, slot.shared) for slot in self.slots]
        return max(sum(max(0, length - shared) for length, shared in lengths), max(lengths)[0])

    def prepare(self, run: Run, found: Found) -> Slot | None:
        """An idle slot that holds what was found. None if running requests leave no room for that."""
        if found.saved:
            return self._restore(run, found.saved)
        slot = self._choose(run, found.slot)
        if slot is found.slot:
            return slot
        self.clear(slot)
        if found.slot and worth_copying(found.reach, found.length) and not self._fork(found.slot, slot, found.reach):
            # The context cannot hold it twice.
            return None if found.slot.run else (self.pinned(run) or found.slot)
        return slot

    def begin(self, slot: Slot, run: Run, parting: int = 0) -> int:
        """Returns the tokens reused."""
        reused = self._engine.begin(slot.sequence, run.tokens, run.job.decoder, run.job.hints, run.job.scorer)
        slot.run, slot.key, slot.places, slot.reply_start = run, run.key, dict(run.places), run.reply_start
        slot.offered, slot.transient = False, run.purged or not (self._caching and run.job.cache_prompt)
        slot.shared = min(slot.shared, reused)
        if not reused:
            slot.stranded = slot.waste = 0
        self.checkpointer.begin(slot, parting)
        self.checkpointer.enforce()
        self._note_neighbours()
        return reused

    def release(self, slot: Slot) -> None:
        """End its run. What was evaluated stays in it."""
        self._note_neighbours()
        sequence = slot.sequence
        self._engine.end(sequence)
        if slot.run:
            slot.run.add_counts(sequence.counts)
        slot.run = slot.parent = None
        self.holds(slot, slot.key.scope)

    def holds(self, slot: Slot, scope: Scope) -> None:
        """Record that an idle slot has new contents."""
        self._releases += 1
        slot.key, slot.last_used = Key.of(scope, slot.sequence.tokens[: slot.length]), self._releases
        slot.offered = False

    def park(self, slot: Slot, run: Run) -> None:
        """Take a running request out of the context. It resumes from the cache, or failing that from its tokens."""
        run.tokens = tuple(slot.sequence.tokens)
        run.key, run.parked = Key.of(run.key.scope, run.tokens), True
        self.release(slot)
        if worth_copying(slot.length, 0):
            self._keep(slot)
        self.clear(slot)

    def evict(self, slot: Slot) -> None:
        """Empty an idle slot, into the cache where that saves work."""
        if self._loss(slot):
            self._keep(slot)
        self.clear(slot)

    def evict_oldest(self, spare: Slot | None = None) -> bool:
        """False if no idle slot holds anything."""
        holding = [slot for slot in self.idle if slot.length and slot is not spare]
        if holding:
            self.evict(min(holding, key=lambda slot: slot.last_used))
        return bool(holding)

    def with_room(self, attempt: Callable[[], bool], spare: Slot | None = None) -> bool:
        """Try again each time that an idle slot has been emptied."""
        while not attempt():
            if not (self._engine.traits.unified and self.evict_oldest(spare)):
                return False
        return True

    def clear(self, slot: Slot) -> None:
        self._engine.clear(slot.sequence)
        slot.key, slot.places, slot.parent = Key(Scope()), {}, None
        slot.transient = False
        slot.reply_start = slot.shared = slot.stranded = slot.waste = 0

    def pack_if_due(self, slot: Slot, run: Run, prompt_rows: int) -> None:
        """Move the only running sequence to the lowest cells, once the dead ones have cost as much as moving does."""
        if slot.stranded < MIN_DEAD_CELLS or not self._clears_idle:
            return
        slot.waste += slot.stranded * (1 + prompt_rows // ROWS_PER_PASS)
        if slot.waste < PASSES_PER_COPY * sum(each.length for each in self.slots):
            return
        slot.stranded = slot.waste = 0
        if not self._cache.may_fit_in_ram(slot.length):
            return
        for other in self.idle:
            if self._loss(other) and not self._keep(other):
                # Its cells stay, and if they are shared there may be no room for a copy beside them.
                return
            self.clear(other)
        sequence, tokens = slot.sequence, list(slot.sequence.tokens)
        if snapshot := self.save(slot):
            run.add_counts(sequence.counts)
            self._engine.restore(sequence, snapshot)
            self._engine.begin(sequence, tokens, run.job.decoder, run.job.hints, run.job.scorer)
            slot.parent, slot.shared = None, 0

    def save(self, slot: Slot) -> Snapshot | None:
        return if_copied(slot, lambda: self._snapshot(slot))

    def write_next(self, *, exactly: bool) -> bool:
        """Offer the disk the most recently used state that it lacks. False if there is none."""
        for slot in sorted(self.idle, key=lambda slot: -slot.last_used):
            writable = self._caching and not (slot.offered or slot.transient)
            if writable and self._cache.wanted_on_disk(slot.key, exactly=exactly):
                slot.offered = True
                if snapshot := self.save(slot):
                    self._cache.write(self._cache.entry(slot.key, snapshot))
                return True
        entry = self._cache.next_to_write(exactly=exactly) if self._caching else None
        if entry:
            self._cache.write(entry)
        return entry is not None

    def _choose(self, run: Run, source: Slot | None) -> Slot:
        """The idle slot that costs least to overwrite: the source itself, if that loses nothing."""
        losses = {slot: self._loss(slot, run.key) for slot in self.idle}
        if self._clears_idle:
            for slot in sorted(losses, key=lambda slot: slot.last_used):
                if losses[slot] and self._keep(slot):
                    losses[slot] = 0

        def cost(slot: Slot) -> tuple[float, bool, bool]:
            could_stay = slot.length > 0 and not self._clears_idle
            return losses[slot] / (1 + self._releases - slot.last_used), slot is not source, could_stay

        chosen = self.pinned(run) or min(losses, key=cost)
        if losses[chosen] and not self._clears_idle:
            self._keep(chosen)
        for slot, loss in losses.items():
            if self._clears_idle and slot.length and not loss and slot not in (chosen, source):
                self.clear(slot)
        return chosen

    def _loss(self, slot: Slot, prompt: Key | None = None) -> int:
        """The tokens that only this idle slot holds, if they are worth a copy. `prompt` is about to be in a slot."""
        if not slot.length or not self._caching:
            return 0
        common = slot.common(prompt) if prompt else 0
        if 0 < slot.reply_start <= common:
            # The conversation goes on without this reply as it was written, so nobody will ask for it.
            return 0
        lost = slot.length - max(common, self._cache.in_ram(slot.key))
        return lost if worth_copying(lost, slot.length) else 0

    def _keep(self, slot: Slot) -> bool:
        save = partial(self._snapshot, slot)
        return bool(if_copied(slot, lambda: self._cache.keep(slot.key, save, transient=slot.transient)))

    def _snapshot(self, slot: Slot) -> Snapshot:
        # The system would grant the memory, and then kill the process for using it.
        if slot.length > self._longest_copy:
            raise MemoryError("it would take over half of the free memory; --cache-ram can allow that")
        return self._engine.save(slot.sequence)

    def _restore(self, run: Run, saved: Entry[Snapshot]) -> Slot | None:
        ram, length = self._cache.ram, len(saved.key)
        # A state that the prompt goes on from leaves RAM, which is needed for what the slots hold now.
        taken = saved in ram and not worth_copying(length - run.key.common(saved.key), length)
        if taken:
            ram.remove(saved)
        elif saved in ram:
            ram.touch(saved)
        slot = self._choose(run, None)
        self.clear(slot)
        if self.with_room(lambda: self._engine.restore(slot.sequence, saved.state)):
            return slot
        if self._engine.free_cells < length and len(self.idle) < len(self.slots):
            if taken:
                ram.add(saved)
            return None
        logger.warning("llama.cpp refused a cached state of %d tokens, so they are evaluated again", length)
        self._cache.erase(lambda key: key.leads_to(saved.key))
        return slot

    def _fork(self, source: Slot, slot: Slot, reach: int) -> bool:
        fork = partial(self._engine.fork, source.sequence, slot.sequence)
        forked = self.with_room(lambda: bool(if_copied(source, fork)), spare=source)
        if forked and self._engine.traits.unified:
            slot.parent, slot.shared = source.run, reach
        return forked

    def _note_neighbours(self) -> None:
        in_use = self.cells_used
        for slot in self.slots:
            if slot.run:
                slot.stranded = max(slot.stranded, in_use - slot.length)
