"""Moves state into the slots and out of them."""

import logging
from functools import partial

from server.cache.budget import Budget
from server.cache.index import Entry, worth_copying
from server.cache.keys import Key
from server.cache.store import PromptCache
from server.request import Scope
from server.settings.cache import CacheSettings
from server.slots.checkpointer import Checkpointer
from server.slots.choice import Chooser
from server.slots.job import Job
from server.slots.reuse import Found, pinned_slot
from server.slots.slot import Slot, if_copied
from speculative import Engine, Snapshot

logger = logging.getLogger(__name__)


class Pool:
    """Belongs to the worker thread."""

    def __init__(self, engine: Engine, cache: PromptCache, settings: CacheSettings, budget: Budget) -> None:
        self.slots = [Slot(engine.open()) for _ in range(engine.traits.n_seq)]
        self.checkpointer = Checkpointer(engine, self.slots, settings, budget.checkpoints)
        self._engine = engine
        self._cache = cache
        self._longest_copy = budget.longest_copy
        # How many times a slot has become idle.
        self._clock = 0
        clears_idle = settings.cache_idle_slots and engine.traits.pools_cells and not engine.facts.own_attention
        self.chooser = Chooser(self.slots, cache, settings.cache_prompt, clears_idle)

    @property
    def idle(self) -> list[Slot]:
        return self.chooser.idle

    @property
    def busy(self) -> set[int]:
        return {slot.id for slot in self.slots if slot.job}

    def pinned(self, job: Job) -> Slot | None:
        return pinned_slot(job, self.slots)

    def prepare(self, job: Job, found: Found) -> Slot:
        """An idle slot that holds what was found, or nothing if its copy fails. Admission has seen to the room."""
        for slot in self.idle if self._cache.disk and not job.cache_prompt else ():
            # This turn will never be written, so it must not take the place of the turns before it.
            if not slot.transient and slot.key.leads_to(job.key) and self.chooser.loss(slot):
                self.keep(slot)
        if found.saved:
            return self._restore(job, found.saved)
        source = None if found.holder is None else self.slots[found.holder]
        slot = self._vacate(job, source)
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
        if self.chooser.loss(source, job.key):
            self.keep(source)
        return source

    def begin(self, slot: Slot, job: Job, parting: int = 0) -> int:
        """Returns the tokens reused."""
        reused = self._engine.begin(
            slot.sequence, job.tokens, job.decoder, job.hints, job.scorer, job.images, job.scope.adapters
        )
        slot.started(job, transient=job.purged or not (self.chooser.caching and job.cache_prompt))
        self.checkpointer.begin(slot, job.places, parting)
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
        self._clock += 1
        slot.ended(self._clock)

    def preempt(self, slot: Slot, job: Job) -> None:
        """Take a running request out of the context. It resumes from the cache, or failing that from its tokens."""
        job.tokens = tuple(slot.sequence.tokens)
        job.key, job.preempted = Key.of(job.key.scope, job.tokens, job.key.reply_start), True
        self.release(slot)
        if worth_copying(slot.length, 0):
            self.keep(slot)
        self.clear(slot)

    def evict(self, slot: Slot) -> None:
        """Empty an idle slot, into the cache where that saves work."""
        if self.chooser.loss(slot) or (slot.claimed and self.chooser.caching):
            self.keep(slot)
        self.clear(slot, to_make_room=True)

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

    def restore_file(self, slot: Slot, saved: Snapshot, scope: Scope, reply_start: int) -> bool:
        """As `restore`, for a client that has asked for this slot."""
        if restored := bool(self.restore(slot, saved)):
            self._clock += 1
            slot.restored(scope, reply_start, self._clock)
            self.checkpointer.enforce()
        return restored

    def clear(self, slot: Slot, *, to_make_room: bool = False) -> None:
        self._engine.clear(slot.sequence)
        slot.emptied(to_make_room=to_make_room)

    def save(self, slot: Slot) -> Snapshot | None:
        return if_copied(slot, lambda: self._save(slot))

    def keep(self, slot: Slot) -> bool:
        """Copy an idle slot into the cache. False if there is no place for it."""
        save = partial(self._save, slot)
        return bool(if_copied(slot, lambda: self._cache.keep(slot.key, save, transient=slot.transient)))

    def _vacate(self, job: Job, source: Slot | None) -> Slot:
        """Choose the job's slot, and copy out what would be lost with it."""
        chooser = self.chooser
        losses = chooser.candidates(job)
        for slot in losses if chooser.clears_idle else ():
            if losses[slot] and self.keep(slot):
                losses[slot] = 0
        chosen = chooser.cheapest(job, losses, source, self._clock)
        if losses[chosen] and not chooser.clears_idle:
            self.keep(chosen)
        for slot, loss in losses.items():
            if chooser.clears_idle and slot.length and not (loss or slot.claimed) and slot not in (chosen, source):
                self.clear(slot, to_make_room=True)
        return chosen

    def _save(self, slot: Slot) -> Snapshot:
        # The system would grant the memory, and then kill the process for using it.
        if slot.length > self._longest_copy:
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
        slot = self._vacate(job, None)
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
                slot.waste.cells = max(slot.waste.cells, in_use - slot.length)
