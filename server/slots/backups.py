"""Copies idle slots to RAM and to disk ahead of need, one state at a time."""

from server.cache.store import PromptCache
from server.settings.cache import CacheSettings
from server.slots.pool import Pool
from server.slots.slot import Slot


class Backups:
    """Belongs to the worker thread."""

    def __init__(self, pool: Pool, cache: PromptCache, settings: CacheSettings, bytes_per_token: float) -> None:
        self._pool = pool
        self._cache = cache
        self._settings = settings
        self._bytes_per_token = bytes_per_token
        # Each content of a slot is offered once to each tier. These have its `last_used` at that time.
        self.offered_to_ram: dict[Slot, int] = {}
        self._offered_to_disk: dict[Slot, int] = {}

    def offer_again(self) -> None:
        """A write has failed, so any state may be missing from the disk."""
        self._cache.offer_again()
        self._offered_to_disk.clear()

    def copy_next(self) -> bool:
        """Copy an idle slot to RAM, so that no request waits for that. False if none is left to copy."""
        for slot in self._not_in(self.offered_to_ram) if self._settings.cache_idle_slots else ():
            if self._pool.chooser.loss(slot):
                self.offered_to_ram[slot] = slot.last_used
                checkpoints = sum(checkpoint.nbytes for checkpoint in slot.sequence.checkpoints)
                if self._cache.has_room_for_spare(slot.key, slot.length * self._bytes_per_token + checkpoints):
                    self._pool.keep(slot)
                    return True
        return False

    def write_next(self, *, exactly: bool) -> bool:
        """Offer the disk the most recently used state that it lacks. False if there is none."""
        cache = self._cache
        if not self._settings.cache_prompt:
            return False
        for slot in self._not_in(self._offered_to_disk):
            in_ram = any(entry.key == slot.key and not entry.transient for entry in cache.ram.near(slot.key))
            if not (slot.transient or in_ram) and cache.wanted_on_disk(slot.key, exactly=exactly):
                self._offered_to_disk[slot] = slot.last_used
                if saved := self._pool.save(slot):
                    cache.write(cache.entry(slot.key, saved))
                return True
        if entry := cache.next_to_write(exactly=exactly):
            cache.write(entry)
        return entry is not None

    def _not_in(self, offered: dict[Slot, int]) -> list[Slot]:
        return [slot for slot in reversed(self._pool.idle) if offered.get(slot) != slot.last_used]
