"""Where the most of a prompt can be had from. Nothing here changes a slot or a cache."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from server.cache.shelf import MIN_GAIN, Entry, Match, worth_copying
from server.cache.store import PromptCache
from server.slots.run import Run, Slot
from speculative import Engine, Snapshot


class Tier(StrEnum):
    NONE = "none"
    # An idle slot.
    SLOT = "slot"
    # The slot of a running request.
    FORK = "fork"
    RAM = "ram"
    DISK = "disk"


@dataclass(frozen=True)
class Found:
    tier: Tier = Tier.NONE
    # The tokens that need not be evaluated, and those in the whole state that they come from.
    reach: int = 0
    length: int = 0
    # One of these holds the state.
    slot: Slot | None = None
    saved: Entry[Snapshot] | None = None
    file: Entry[Path] | None = None
    # The longest prefix shared with anything cached, usable or not, and the length of that thing.
    common: int = 0
    known: int = 0


def find(run: Run, slots: Iterable[Slot], cache: PromptCache, engine: Engine) -> Found:
    """Sources are tried from the cheapest up, and a dearer one must gain enough to pay for its copy."""
    best, nearest = Found(), (0, 0)
    for slot in sorted(slots, key=lambda slot: slot.run is not None):
        common = slot.common(run.key)
        nearest = max(nearest, (common, slot.length))
        if common > best.reach:
            reach = engine.reusable(slot.sequence, run.tokens)
            if worth_copying(reach - best.reach, slot.length) if slot.run else reach > best.reach:
                best = Found(Tier.FORK if slot.run else Tier.SLOT, reach, slot.length, slot=slot)

    limit = len(run.tokens) - 1
    for shelf in (cache.ram, cache.disk.unwritten) if cache.disk else (cache.ram,):
        match = shelf.find(run.key, limit)
        nearest = max(nearest, (match.common, match.known))
        if _beats(match, best):
            best = Found(Tier.RAM, match.reach, match.length, saved=match.entry)
    if cache.disk:
        on_disk = cache.disk.files.find(run.key, limit)
        nearest = max(nearest, (on_disk.common, on_disk.known))
        if _beats(on_disk, best):
            best = Found(Tier.DISK, on_disk.reach, on_disk.length, file=on_disk.entry)
    return replace(best, common=nearest[0], known=nearest[1])


def _beats(match: Match[Snapshot] | Match[Path], best: Found) -> bool:
    return worth_copying(match.reach - best.reach, match.length)


def find_leader(run: Run, slots: Iterable[Slot], found: Found) -> tuple[Slot, int] | None:
    """A slot that has yet to read a prefix of this prompt, and the length at which to fork from it."""
    best: tuple[Slot, int] | None = None
    for slot in slots:
        if slot.run is None or slot.sequence.generating:
            continue
        common = min(slot.key.common(run.key), len(run.tokens) - 1)
        length = next((mark for mark in slot.marks if 0 <= common - mark < MIN_GAIN), common)
        if length > max(slot.length, best[1] if best else 0) and worth_copying(length - found.reach, length):
            best = slot, length
    return best


def explain(run: Run, found: Found | None, reused: int) -> str:
    """The log's account of a prompt: counts and positions, and none of its text."""
    total = len(run.tokens)
    if found is None:
        return f"reused 0 of {total} prompt tokens: cache_prompt is off"
    source = {Tier.SLOT: "its slot", Tier.FORK: "a running request", Tier.RAM: "RAM", Tier.DISK: "disk"}
    line = f"reused {reused} of {total} prompt tokens"
    if reused:
        line += f" from {source.get(found.tier, 'its slot')}"
    if not found.common:
        return f"{line}: nothing cached starts as it does"
    if found.common >= total:
        line += ": the whole prompt was seen before"
    elif found.common >= found.known:
        line += f": it continues a cached sequence of {found.known}"
    else:
        line += f": it diverges at token {found.common} from a cached sequence of {found.known}"
        if passed := [boundary for boundary in run.job.boundaries if boundary <= found.common]:
            line += f", {found.common - passed[-1]} after message boundary {len(passed)} of {len(run.job.boundaries)}"
    if min(found.common, total - 1) - reused >= MIN_GAIN:
        line += "; nothing nearer had a checkpoint, or was worth its copy"
    return line
