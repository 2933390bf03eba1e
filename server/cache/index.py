"""An index of saved states within a byte budget: which one serves a prompt best, and which one goes first."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from server.cache.keys import Key
from server.request import Scope

State = TypeVar("State")

# Fewer tokens than this cost less to evaluate than any bookkeeping to avoid it.
MIN_GAIN = 16
# Copying a state takes about as long as evaluating one in this many of its tokens.
COPY_RATIO = 40
# So many entries on each side of a prompt, in the order of their tokens, are compared with it. The rest share less.
NEIGHBOURS = 24
# To make room, the least valuable of so many of the least recently used entries goes.
EVICTION_CANDIDATES = 64


def worth_copying(gain: int, length: int) -> bool:
    """Whether to copy the state of `length` tokens so as not to evaluate `gain` of them."""
    return gain >= max(MIN_GAIN, length // COPY_RATIO)


@dataclass(eq=False)
class Entry(Generic[State]):
    key: Key
    # The lengths, ascending, to which it can be rewound. None means any.
    stops: tuple[int, ...] | None
    nbytes: int
    state: State
    # Its request asked for no caching, so it is never written to disk.
    transient: bool = False
    # If not, this process cannot load it. It is never found, and is the first to go.
    usable: bool = True
    # The index's count of uses at its last one.
    used: int = 0
    # So many of its tokens could come from a later entry instead, while that is in the index.
    covered: int = 0
    covered_by: int = -1
    serial: int = -1

    def reach(self, common: int) -> int:
        """The tokens that it saves for a prompt with which it shares `common`."""
        if common >= len(self.key):
            return len(self.key)
        if self.stops is None:
            return common
        index = bisect_right(self.stops, common)
        return self.stops[index - 1] if index else 0


@dataclass(frozen=True)
class Match(Generic[State]):
    entry: Entry[State] | None = None
    reach: int = 0
    # The longest prefix shared with any entry, usable or not, and that entry's length.
    common: int = 0
    known: int = 0

    @property
    def length(self) -> int:
        return len(self.entry.key) if self.entry else 0


class StateIndex(Generic[State]):
    """Belongs to one thread. `nbytes` and `len()` may be read from any."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.nbytes = 0
        # By serial, the least recently used first. Those that cannot be used stand before all others.
        self._entries: OrderedDict[int, Entry[State]] = OrderedDict()
        # Sorted by tokens, so the entry that shares most with a prompt is a neighbour of the prompt's own place.
        self._sorted: dict[Scope, list[Entry[State]]] = {}
        self._uses = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry[State]]:
        """The most recently used first. To remove entries on the way, make a list of it."""
        return reversed(self._entries.values())

    def __contains__(self, entry: Entry[State]) -> bool:
        return self._entries.get(entry.serial) is entry

    def find(self, key: Key, limit: int, wanted: Callable[[Entry[State]], bool] = lambda _: True) -> Match[State]:
        """The wanted entry that saves most of the first `limit` tokens. Changes nothing."""
        nearest = [(key.common(entry.key), len(entry.key)) for side in self._sides(key) for entry in islice(side, 1)]
        best, best_reach = None, 0
        for side in self._sides(key):
            for entry in islice((each for each in side if each.usable and wanted(each)), NEIGHBOURS):
                if (common := min(limit, key.common(entry.key))) <= best_reach:
                    break
                if (reach := entry.reach(common)) > best_reach:
                    best, best_reach = entry, reach
        return Match(best, best_reach, *max(nearest, default=(0, 0)))

    def near(self, key: Key) -> list[Entry[State]]:
        """The entries that share most with it."""
        return [entry for side in self._sides(key) for entry in islice(side, NEIGHBOURS)]

    def touch(self, entry: Entry[State]) -> None:
        self._uses += 1
        entry.used = self._uses
        if entry in self:
            self._entries.move_to_end(entry.serial)

    def add(self, entry: Entry[State]) -> list[Entry[State]]:
        """Returns the entries that left: those made redundant, then those evicted, perhaps the new one too."""
        if entry.nbytes > self.limit:
            return [entry]
        self.touch(entry)
        entry.serial = self._uses
        gone = []
        for older in self.near(entry.key):
            # One that will never be written cannot stand in for one that may be.
            if entry.transient and not older.transient:
                continue
            common = entry.key.common(older.key)
            covered = entry.reach(common)
            needed = older.key.reply_start if older.key.outdated_by(entry.key) else len(older.key)
            if entry.usable and common >= needed and needed - covered < MIN_GAIN:
                self.remove(older)
                gone.append(older)
            elif entry.usable and covered >= self._covered(older):
                older.covered, older.covered_by = covered, entry.serial
        self._entries[entry.serial] = entry
        self._entries.move_to_end(entry.serial, last=entry.usable)
        insort(self._sorted.setdefault(entry.key.scope, []), entry, key=_packed)
        self.nbytes += entry.nbytes
        return gone + self.shrink(self.limit)

    def shrink(self, nbytes: float) -> list[Entry[State]]:
        """Evict entries until it holds no more than that, and return them."""
        gone = []
        while (excess := self.nbytes - nbytes) > 0:
            oldest = islice(self._entries.values(), EVICTION_CANDIDATES)
            gone.append(min(oldest, key=lambda entry: self._worth(entry, excess)))
            self.remove(gone[-1])
        return gone

    def remove(self, entry: Entry[State]) -> None:
        if entry not in self:
            return
        del self._entries[entry.serial]
        self.nbytes -= entry.nbytes
        entries = self._sorted[entry.key.scope]
        del entries[entries.index(entry, bisect_left(entries, entry.key.token_bytes, key=_packed))]
        if not entries:
            del self._sorted[entry.key.scope]

    def _sides(self, key: Key) -> tuple[Iterator[Entry[State]], ...]:
        """The entries before and after its place. Along each side, they share ever less with it."""
        entries = self._sorted.get(key.scope, [])
        place = bisect_left(entries, key.token_bytes, key=_packed)
        return tuple(map(entries.__getitem__, side) for side in (range(place - 1, -1, -1), range(place, len(entries))))

    def _covered(self, entry: Entry[State]) -> int:
        return entry.covered if entry.covered_by in self._entries else 0

    def _worth(self, entry: Entry[State], excess: float) -> float:
        """The work that only this entry saves, for each byte, discounted by the time since it was used.

        Only the bytes that must be freed count, or a long conversation would go to make room for a title.
        """
        if not entry.usable:
            return 0.0
        freed = max(1, min(entry.nbytes, excess))
        return (len(entry.key) - self._covered(entry)) / freed / (1 + self._uses - entry.used)


def _packed(entry: Entry[State]) -> bytes:
    return entry.key.token_bytes
