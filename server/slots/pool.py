"""The slots: which one a request gets, what is put into it first, and where its old state goes."""

import logging
from dataclasses import replace
from functools import partial

from server.cache.budget import Budget
from server.cache.index import Entry, worth_copying
from server.cache.keys import Key
from server.cache.store import PromptCache
from server.request import Scope
from server.settings.cache import CacheSettings
from server.slots.checkpointer import Checkpointer
from server.slots.job import Job
from server.slots.reuse import Found, pinned_slot
from server.slots.slot import Slot, if_copied
from speculative import Engine, Snapshot

logger = logging.getLogger(__name__)

# With ggml's attention on a CPU or on CUDA, a pass in a unified cache pays for every cell up to the highest in use,
# whoever holds it. Copying a cell out and in again costs about as much as so many passes pay for it...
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
        self._copies_idle = settings.cache_idle_slots
        self._clears_idle = settings.cache_idle_slots and engine.traits.pools_cells and not engine.facts.own_attention
        self._budget = budget
        self._releases = 0

    @property
    def idle(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.job is None]

    @property
    def busy(self) -> set[int]:
        return {slot.id for slot in self.slots if slot.job}

    def pinned(self, job: Job) -> Slot | None:
        return pinned_slot(job, self.slots)

    def prepare(self, job: Job, found: Found) -> Slot:
        """An idle slot that holds what was found, or nothing if its copy fails. Admission has seen to the room."""
        for slot in self.idle if self._cache.disk and not job.cache_prompt else ():
            # This turn will never be written, so it must not take the place of the turns before it.
            if not slot.transient and slot.key.leads_to(job.key) and self._loss(slot):
                self._keep(slot)
        if found.saved:
            return self._restore(job, found.saved)
        source = None if found.holder is None else self.slots[found.holder]
        slot = self._choose(job, source)
        if slot is source:
            return slot
        self.clear(slot)
        if source is None or not (source.job or worth_copying(found.reach, found.length)):
            return slot
        if self._fork(source, slot) or source.job or self.pinned(job):
            return slot
        # The context cannot hold it twice.
        if source.claimed:
            self.evict(source)
            saved = self._cache.ram.find(job.key, len(job.tokens) - 1, lambda entry: entry.key == source.moved).entry
            return self._restore(job, saved) if saved else slot
        if self._loss(source, job.key):
            self._keep(source)
        return source

    def has_way(self, job: Job, found: Found, *, may_copy: bool) -> bool:
        """Whether a job can run to its end with nothing lost, and with no state copied out for it."""
        spare = [slot for slot in self.idle if not (slot.claimed or self._loss(slot, job.key))]
        source, ledger = None if found.holder is None else self.slots[found.holder], self._engine.ledger()
        copied = 0 if source in spare else ledger.fork_needs(source.id) if source else found.length
        if not spare or (copied and not may_copy):
            return False
        if self._clears_idle:
            return all(slot in spare or not self._loss(slot, job.key) for slot in self.idle)
        needed = copied + len(job.tokens) - found.reach
        return (
            source in spare or len(spare) == len(self.slots) or not ledger.traits.pools_cells or needed <= ledger.free
        )

    def begin(self, slot: Slot, job: Job, parting: int = 0) -> int:
        """Returns the tokens reused."""
        reused = self._engine.begin(
            slot.sequence, job.tokens, job.decoder, job.hints, job.scorer, job.images, job.scope.adapters
        )
        slot.claimed = job.slot is not None or (slot.claimed and slot.key.leads_to(job.key))
        slot.job, slot.key, slot.places, slot.moved = job, job.key, dict(job.places), None
        slot.offered, slot.transient = False, job.purged or not (self._caching and job.cache_prompt)
        if not reused:
            slot.stranded = slot.waste = 0
        self.checkpointer.begin(slot, parting)
        self.checkpointer.enforce()
        self._note_neighbours()
        return reused

    def release(self, slot: Slot) -> None:
        """End its job. What was evaluated stays in it."""
        self._note_neighbours()
        sequence = slot.sequence
        self._engine.end(sequence)
        if slot.job:
            slot.job.add_counts(sequence.counts)
        slot.job = None
        self.holds(slot, slot.key.scope, slot.key.reply_start)

    def holds(self, slot: Slot, scope: Scope, reply_start: int) -> None:
        """Record that an idle slot has new contents."""
        self._releases += 1
        slot.key, slot.last_used = Key.of(scope, slot.sequence.tokens[: slot.length], reply_start), self._releases
        slot.spared, slot.offered, slot.moved = False, False, None

    def preempt(self, slot: Slot, job: Job) -> None:
        """Take a running request out of the context. It resumes from the cache, or failing that from its tokens."""
        job.tokens = tuple(slot.sequence.tokens)
        job.key, job.preempted = Key.of(job.key.scope, job.tokens, job.key.reply_start), True
        self.release(slot)
        # This reply is still wanted, whatever other prompts go on from the same place.
        slot.key = replace(slot.key, reply_start=0)
        if worth_copying(slot.length, 0):
            self._keep(slot)
        self.clear(slot)

    def evict(self, slot: Slot) -> None:
        """Empty an idle slot, into the cache where that saves work."""
        if self._loss(slot) or (slot.claimed and self._caching):
            self._keep(slot)
        self._move_out(slot)

    def evict_oldest(self, spare: Slot | None = None) -> bool:
        """False if no idle slot holds anything."""
        holding = [slot for slot in self.idle if slot.length and slot is not spare]
        if holding:
            self.evict(min(holding, key=lambda slot: (slot.claimed, slot.last_used)))
        return bool(holding)

    def make_room(self, cells: int, spare: Slot | None = None) -> bool:
        """Empty idle slots until so many cells are free. False, with none emptied, if that cannot be done."""
        staying = self.busy | ({spare.id} if spare else set())
        if cells > self._engine.ledger().room_to_restore(staying):
            return False
        while self._engine.traits.pools_cells and self._engine.free_cells < cells and self.evict_oldest(spare):
            pass
        return True

    def restore(self, slot: Slot, saved: Snapshot) -> bool | None:
        """Into an empty slot. False if llama.cpp refuses the state, and None if there is no room or memory."""
        if not self.make_room(len(saved.tokens)):
            return None
        return if_copied(slot, lambda: self._engine.restore(slot.sequence, saved))

    def clear(self, slot: Slot) -> None:
        self._engine.clear(slot.sequence)
        slot.key, slot.places, slot.moved = Key(Scope()), {}, None
        slot.transient = slot.claimed = False
        slot.stranded = slot.waste = 0

    def compact_if_due(self, slot: Slot, job: Job, prompt_rows: int) -> None:
        """Move the only running sequence to the lowest cells, once the dead ones have cost as much as moving does."""
        if slot.stranded < MIN_DEAD_CELLS or not self._clears_idle or slot.sequence.tile_at(slot.length):
            return
        slot.waste += slot.stranded * (1 + prompt_rows // ROWS_PER_PASS)
        if slot.waste < PASSES_PER_COPY * sum(each.length for each in self.slots):
            return
        slot.stranded = slot.waste = 0
        if not self._cache.may_fit_in_ram(slot.length) or any(other.claimed for other in self.idle):
            return
        for other in self.idle:
            if self._loss(other) and not self._keep(other):
                # Its cells stay, and if they are shared there may be no room for a copy beside them.
                return
            self._move_out(other)
        sequence, tokens = slot.sequence, list(slot.sequence.tokens)
        if saved := self.save(slot):
            job.add_counts(sequence.counts)
            # If this fails, the tokens are evaluated again.
            if_copied(slot, lambda: self._engine.restore(sequence, saved))
            self._engine.begin(sequence, tokens, job.decoder, job.hints, job.scorer, job.images, job.scope.adapters)

    def save(self, slot: Slot) -> Snapshot | None:
        return if_copied(slot, lambda: self._save(slot))

    def offer_again(self) -> None:
        """A write has failed, so any state may be missing from the disk."""
        self._cache.offer_again()
        for slot in self.slots:
            slot.offered = False

    def spare_next(self) -> bool:
        """Copy an idle slot to RAM, so that no request waits for that. False if none is left to copy."""
        for slot in sorted(self.idle, key=lambda slot: -slot.last_used):
            if self._copies_idle and not slot.spared and self._loss(slot):
                slot.spared = True
                checkpoints = sum(checkpoint.nbytes for checkpoint in slot.sequence.checkpoints)
                if self._cache.has_room_for_spare(slot.key, slot.length * self._budget.bytes_per_token + checkpoints):
                    self._keep(slot)
                    return True
        return False

    def write_next(self, *, exactly: bool) -> bool:
        """Offer the disk the most recently used state that it lacks. False if there is none."""
        for slot in sorted(self.idle, key=lambda slot: -slot.last_used):
            in_ram = any(entry.key == slot.key and not entry.transient for entry in self._cache.ram.near(slot.key))
            writable = self._caching and not (slot.offered or slot.transient or in_ram)
            if writable and self._cache.wanted_on_disk(slot.key, exactly=exactly):
                slot.offered = True
                if saved := self.save(slot):
                    self._cache.write(self._cache.entry(slot.key, saved))
                return True
        entry = self._cache.next_to_write(exactly=exactly) if self._caching else None
        if entry:
            self._cache.write(entry)
        return entry is not None

    def _choose(self, job: Job, source: Slot | None) -> Slot:
        """The idle slot that costs least to overwrite: the source itself, if that loses nothing.

        One that is claimed for another conversation stays as it is, unless no other is idle.
        """
        pinned = self.pinned(job)
        open_to_it = [slot for slot in self.idle if slot is pinned or not slot.claimed or slot.key.leads_to(job.key)]
        open_to_it = open_to_it or [min(self.idle, key=lambda slot: slot.last_used)]
        losses = {slot: self._loss(slot, job.key) for slot in open_to_it}
        if self._clears_idle:
            for slot in sorted(losses, key=lambda slot: slot.last_used):
                if losses[slot] and self._keep(slot):
                    losses[slot] = 0

        def cost(slot: Slot) -> tuple[float, bool, bool, bool]:
            could_stay = slot.length > 0 and (slot.claimed or not self._clears_idle)
            loss = losses[slot] / (1 + self._releases - slot.last_used)
            return loss, slot is not source, could_stay, slot.moved is not None

        chosen = pinned or min(losses, key=cost)
        if losses[chosen] and not self._clears_idle:
            self._keep(chosen)
        for slot, loss in losses.items():
            if self._clears_idle and slot.length and not (loss or slot.claimed) and slot not in (chosen, source):
                self._move_out(slot)
        return chosen

    def _move_out(self, slot: Slot) -> None:
        held = slot.key if slot.length else slot.moved
        self.clear(slot)
        slot.moved = held

    def _loss(self, slot: Slot, prompt: Key | None = None) -> int:
        """The tokens that only this idle slot holds, if they are worth a copy. `prompt` is about to be in a slot."""
        if not slot.length or not self._caching:
            return 0
        common = slot.common(prompt) if prompt else 0
        if 0 < slot.key.reply_start <= common:
            # The conversation goes on without this reply as it was written, so nobody will ask for it.
            return 0
        lost = slot.length - max(
            common, self._cache.in_ram(slot.key, lasting=bool(self._cache.disk) and not slot.transient)
        )
        return lost if worth_copying(lost, slot.length) else 0

    def _keep(self, slot: Slot) -> bool:
        save = partial(self._save, slot)
        return bool(if_copied(slot, lambda: self._cache.keep(slot.key, save, transient=slot.transient)))

    def _save(self, slot: Slot) -> Snapshot:
        # The system would grant the memory, and then kill the process for using it.
        if slot.length > self._budget.longest_copy:
            raise MemoryError("it would take over half of the free memory; --cache-ram can allow that")
        return self._engine.save(slot.sequence)

    def _restore(self, job: Job, saved: Entry[Snapshot]) -> Slot:
        ram, length = self._cache.ram, len(saved.key)
        # A state that the prompt goes on from leaves RAM, which is needed for what the slots hold now.
        spent = saved.key.outdated_by(job.key) or not worth_copying(length - job.key.common(saved.key), length)
        if spent and saved in ram:
            ram.remove(saved)
        elif saved in ram:
            ram.touch(saved)
        slot = self._choose(job, None)
        self.clear(slot)
        if self.restore(slot, saved.state) is False:
            logger.warning("llama.cpp refused a cached state of %d tokens, so they are evaluated again", length)
            self._cache.refuse(saved.key)
        return slot

    def _fork(self, source: Slot, slot: Slot) -> bool:
        if not self.make_room(self._engine.ledger().fork_needs(source.id), spare=source):
            return False
        return bool(if_copied(source, lambda: self._engine.fork(source.sequence, slot.sequence)))

    def _note_neighbours(self) -> None:
        in_use = self._engine.ledger().used
        for slot in self.slots:
            if slot.job:
                slot.stranded = max(slot.stranded, in_use - slot.length)
