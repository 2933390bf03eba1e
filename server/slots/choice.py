"""Which idle slot a request gets, and what overwriting one would lose. Nothing here changes a slot or a cache."""

from collections.abc import Mapping
from dataclasses import dataclass

from server.cache.index import worth_copying
from server.cache.keys import Key
from server.cache.store import PromptCache
from server.slots.job import Job
from server.slots.reuse import Found, pinned_slot
from server.slots.slot import Slot
from speculative.internal import Ledger


@dataclass(frozen=True)
class Chooser:
    slots: list[Slot]
    cache: PromptCache
    caching: bool
    # Whether idle slots are emptied when a request starts, because each pass would pay for their cells.
    clears_idle: bool

    @property
    def idle(self) -> list[Slot]:
        """The least recently used first."""
        return sorted((slot for slot in self.slots if slot.job is None), key=lambda slot: slot.last_used)

    def loss(self, slot: Slot, prompt: Key | None = None) -> int:
        """The tokens that only this idle slot holds, if they are worth a copy. `prompt` is about to be in a slot."""
        if not slot.length or not self.caching:
            return 0
        common = slot.common(prompt) if prompt else 0
        if 0 < slot.key.reply_start <= common:
            # The conversation goes on without this reply as it was written, so nobody will ask for it.
            return 0
        in_ram = self.cache.in_ram(slot.key, lasting=bool(self.cache.disk) and not slot.transient)
        lost = slot.length - max(common, in_ram)
        return lost if worth_copying(lost, slot.length) else 0

    def candidates(self, job: Job) -> dict[Slot, int]:
        """With the loss of each. One that is claimed for another conversation is left out, unless no other is idle."""
        pinned, idle = pinned_slot(job, self.slots), self.idle
        open_to_it = [slot for slot in idle if slot is pinned or not slot.claimed or slot.key.leads_to(job.key)]
        return {slot: self.loss(slot, job.key) for slot in open_to_it or idle[:1]}

    def cheapest(self, job: Job, losses: Mapping[Slot, int], source: Slot | None, now: int) -> Slot:
        """The candidate that costs least to overwrite: the source of its cached state, if that loses nothing."""

        def cost(slot: Slot) -> tuple[float, bool, bool, bool, int]:
            could_stay = slot.length > 0 and (slot.claimed or not self.clears_idle)
            loss = losses[slot] / (1 + now - slot.last_used)
            return loss, slot is not source, could_stay, slot.moved is not None, slot.id

        return pinned_slot(job, self.slots) or min(losses, key=cost)

    def has_way(self, job: Job, found: Found, ledger: Ledger, *, may_copy: bool) -> bool:
        """Whether a job can run to its end with nothing lost, and with no state copied out for it."""
        spare = [slot for slot in self.idle if not (slot.claimed or self.loss(slot, job.key))]
        source = None if found.holder is None else self.slots[found.holder]
        copied = 0 if source in spare else ledger.fork_needs(source.id) if source else found.length
        if not spare or (copied and not may_copy):
            return False
        if self.clears_idle:
            return all(slot in spare or not self.loss(slot, job.key) for slot in self.idle)
        fits = not ledger.traits.pools_cells or copied + len(job.tokens) - found.reach <= ledger.free
        return source in spare or len(spare) == len(self.slots) or fits
