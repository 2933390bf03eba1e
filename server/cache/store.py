"""The prompt cache: states that have left their slots, in RAM and perhaps on disk."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import ref

from server.cache.budget import Budget
from server.cache.checkpoints import LIKELY, thin
from server.cache.disk import DiskCache
from server.cache.index import Entry, StateIndex, worth_copying
from server.cache.keys import Key
from server.cache.origin import Origin
from server.settings.cache import CacheSettings
from speculative import Snapshot
from speculative.internal import Traits

# A token's place in a tuple, its int object, and its packed form.
TOKEN_OVERHEAD = 8 + 32 + 4


class PromptCache:
    """Belongs to the worker thread."""

    def __init__(
        self, settings: CacheSettings, budget: Budget, origin: Origin, traits: Traits, wake: Callable[[], None]
    ) -> None:
        self.ram: StateIndex[Snapshot] = StateIndex(budget.ram)
        self.disk: DiskCache | None = None
        if settings.cache_dir and budget.disk:
            self.disk = DiskCache(settings.cache_dir, budget.disk, origin, traits, wake)
        self._needs_checkpoints = traits.needs_checkpoints
        # The shortest state that RAM could not hold. Saving a longer one would only waste time and memory.
        self._too_long = math.inf if budget.ram else 0
        # Each state is offered to the disk once, so that one for which it has no place is not tried for ever.
        self._unoffered: list[ref[Entry[Snapshot]]] = []

    def in_ram(self, key: Key, *, lasting: bool = False) -> int:
        """How many of these tokens could be had from RAM; with `lasting`, from a state that may reach the disk."""
        return self.ram.find(key, len(key), lambda entry: not (lasting and entry.transient)).reach

    def wanted_on_disk(self, key: Key, *, exactly: bool = False) -> bool:
        """Whether the disk lacks enough of these tokens for a new file to pay, or with `exactly`, lacks any."""
        if self.disk is None:
            return False
        on_disk = (*self.disk.files.near(key), *self.disk.unwritten)
        if any(key.outdated_by(entry.key) for entry in on_disk if entry.usable):
            return False
        held = max(states.find(key, len(key)).reach for states in (self.disk.files, self.disk.unwritten))
        return worth_copying(len(key) - held, 0 if exactly else len(key))

    def may_fit_in_ram(self, length: int) -> bool:
        return length < self._too_long

    def has_room_for_spare(self, key: Key, nbytes: float) -> bool:
        """Whether a copy of a state that stays in its slot fits beside the conversation that was last put here."""
        newest = next((entry.nbytes for entry in self.ram if not entry.key.leads_to(key)), 0)
        return self.may_fit_in_ram(len(key)) and nbytes + newest <= self.ram.limit

    def keep(self, key: Key, save: Callable[[], Snapshot], *, transient: bool = False) -> bool:
        """Take a state that is about to leave its slot. False if there is no place for it."""
        if not self.may_fit_in_ram(len(key)):
            return not transient and self._spill(key, lambda: self.entry(key, save()))
        whole = self.entry(key, save())
        fitted = self._fitted(whole)
        if fitted is None:
            self._too_long = len(key)
        else:
            fitted.transient = transient
            self._unoffered += [ref(fitted)] if self.disk else []
        for gone in self.ram.add(fitted) if fitted else ():
            if not gone.transient and gone.key.common(key) < len(gone.key) and not gone.key.outdated_by(key):
                self._spill(gone.key, partial(replace, gone))
        return (fitted is not None and fitted in self.ram) or (not transient and self._spill(key, lambda: whole))

    def entry(self, key: Key, saved: Snapshot) -> Entry[Snapshot]:
        stops = tuple(checkpoint.length for checkpoint in saved.checkpoints) if self._needs_checkpoints else None
        return Entry(key, stops, saved.nbytes + TOKEN_OVERHEAD * len(key), saved)

    def write(self, entry: Entry[Snapshot]) -> bool:
        return self.disk is not None and self.disk.write(entry)

    def offer_again(self) -> None:
        self._unoffered = [ref(entry) for entry in self.ram][::-1]

    def refuse(self, key: Key) -> None:
        """llama.cpp will not load this state. Its file stays, for another release or other settings."""
        on_disk = (*self.disk.files, *self.disk.unwritten) if self.disk else ()
        for entry in on_disk:
            entry.usable &= entry.key != key
        for saved in list(self.ram):
            if saved.key == key:
                self.ram.remove(saved)

    def next_to_write(self, *, exactly: bool) -> Entry[Snapshot] | None:
        """The newest state that is only in RAM. It is not offered again."""
        while self._unoffered:
            entry = self._unoffered.pop()()
            if entry and entry in self.ram and not entry.transient and self.wanted_on_disk(entry.key, exactly=exactly):
                return entry
        return None

    def keys(self, near: Key | None = None) -> list[Key]:
        """Of all its states, or of those that share most with `near`."""
        tiers: list[StateIndex[Any]] = [self.ram, *((self.disk.files, self.disk.unwritten) if self.disk else ())]
        return [entry.key for tier in tiers for entry in (tier if near is None else tier.near(near))]

    def erase(self, unwanted: Callable[[Key], bool], owner: str | None = None) -> Future[None] | None:
        """Forget every copy of those states. The result is that of `DiskCache.erase`."""
        for entry in list(self.ram):
            if unwanted(entry.key):
                self.ram.remove(entry)
        return self.disk.erase(unwanted, owner) if self.disk else None

    def _spill(self, key: Key, entry: Callable[[], Entry[Snapshot]]) -> bool:
        """Whether the disk has, or will have, a state for which RAM has no place."""
        if self.disk is None:
            return False
        return not self.wanted_on_disk(key) or (self.disk.can_write and self.disk.write(entry()))

    def _fitted(self, entry: Entry[Snapshot]) -> Entry[Snapshot] | None:
        """The entry with as many of its checkpoints as RAM can hold."""
        while entry.nbytes > self.ram.limit:
            if not entry.stops:
                return None
            stops = thin(entry.stops, {len(entry.key): LIKELY}, len(entry.stops) - 1)
            checkpoints = tuple(checkpoint for checkpoint in entry.state.checkpoints if checkpoint.length in stops)
            entry = self.entry(entry.key, replace(entry.state, checkpoints=checkpoints))
        return entry
