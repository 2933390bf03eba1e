"""Where the most of a prompt can be had from. Nothing here changes a slot or a cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from server.cache.index import MIN_GAIN, Entry, worth_copying
from server.cache.store import PromptCache
from server.slots.admission import Offer, Tier
from server.slots.job import Job
from server.slots.slot import Slot
from speculative import Engine, Snapshot


@dataclass(frozen=True)
class Found(Offer):
    # One of these has the state, if no slot has.
    saved: Entry[Snapshot] | None = None
    file: Entry[Path] | None = None
    # The longest prefix shared with anything cached, usable or not, and the length of that thing.
    common: int = 0
    known: int = 0


def pinned_slot(job: Job, slots: Sequence[Slot]) -> Slot | None:
    return None if job.slot is None else slots[job.slot % len(slots)]


def offers(job: Job, slots: Sequence[Slot], cache: PromptCache, engine: Engine, longest: int) -> list[Found]:
    """Each way to start, the cheapest first. No saved state of more than `longest` tokens is among them."""
    found, nearest = [Found()], (0, 0)
    pinned = pinned_slot(job, slots)
    tiers = {slot: Tier.FORK if slot.job or pinned not in (None, slot) else Tier.SLOT for slot in slots}
    for slot in sorted(slots, key=lambda slot: tiers[slot] is Tier.FORK):
        if common := slot.common(job.key):
            nearest = max(nearest, (common, slot.length))
            reach = engine.reusable(slot.sequence, job.tokens)
            found.append(Found(tiers[slot], reach, slot.length, slot.id))

    def wanted(entry: Entry[Any]) -> bool:
        return len(entry.key) <= longest and entry not in job.unread

    limit = len(job.tokens) - 1
    for states in (cache.ram, cache.disk.unwritten) if cache.disk else (cache.ram,):
        match = states.find(job.key, limit, wanted)
        nearest = max(nearest, (match.common, match.known))
        found.append(Found(Tier.RAM, match.reach, match.length, saved=match.entry))
    if cache.disk:
        on_disk = cache.disk.files.find(job.key, limit, wanted)
        nearest = max(nearest, (on_disk.common, on_disk.known))
        found.append(Found(Tier.DISK, on_disk.reach, on_disk.length, file=on_disk.entry))
    return [replace(each, common=nearest[0], known=nearest[1]) for each in found if each.reach or each is found[0]]


def find_leader(job: Job, slots: Iterable[Slot], found: Found) -> tuple[Slot, int] | None:
    """A slot that has yet to read a prefix of this prompt, and the length at which to fork from it."""
    best: tuple[Slot, int] | None = None
    for slot in slots:
        if slot.job is None or slot.sequence.generating:
            continue
        common = min(slot.key.common(job.key), len(job.tokens) - 1)
        length = next((mark for mark in slot.plan.marks if 0 <= common - mark < MIN_GAIN), common)
        if length > max(slot.length, best[1] if best else 0) and worth_copying(length - found.reach, length):
            best = slot, length
    return best
