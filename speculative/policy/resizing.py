"""What it costs to change the size of a pass, and which size to come back to.

llama.cpp builds its graph again for a pass of another size. CUDA then runs that pass kernel by kernel, and captures the
next one; only from the third is the captured graph replayed. On a CPU all this is too small to count.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import median

import numpy as np
from numpy.typing import NDArray

from speculative.policy.prices import Seconds

# The passes of a new size that cost more.
_WARMING = 2
_FEWEST_RUNS, _MOST_RUNS = 3, 15
# The weight of the newest choice in the usual size.
_RECENT = 0.04


class Resizing:
    def __init__(self) -> None:
        self._size: Hashable = None
        self._rows = 0
        # The first passes since the size changed.
        self._run: list[float] = []
        # For each of the latest runs that were long enough: what its first passes cost beyond the later one.
        self._extras: deque[list[float]] = deque(maxlen=_MOST_RUNS)
        self._extra = [0.0] * _WARMING
        self._wanted: defaultdict[int, float] = defaultdict(float)

    @property
    def seconds(self) -> float:
        """For one change."""
        return sum(self._extra)

    def settled(self, seconds: float, repeats: int) -> float:
        """The price of a pass without the change, if so many just before it had its size."""
        return max(seconds - self._extra[repeats], seconds / 4) if repeats < _WARMING else seconds

    def observe(self, rows: int, size: Hashable, seconds: float) -> float:
        """Every pass is reported, with all that decides its graph as `size`. Returns its price without the change.

        A prompt's has the size None. Its noise alone is more than a change costs, so nothing is learnt from it.
        """
        if size is None or size != self._size:
            self._size, self._rows, self._run = size, rows, []
        if len(self._run) > _WARMING:
            return seconds
        self._run.append(seconds)
        if len(self._run) <= _WARMING:
            return self.settled(seconds, len(self._run) - 1)
        self._extras.append([earlier - seconds for earlier in self._run[:_WARMING]])
        if len(self._extras) >= _FEWEST_RUNS:
            self._extra = [_surely_above_zero(list(each)) for each in zip(*self._extras, strict=True)]
        return seconds

    def wanted(self, rows: int) -> None:
        """This size would be best if a change were free."""
        for each in list(self._wanted):
            self._wanted[each] *= 1 - _RECENT
        self._wanted[rows] += _RECENT

    def surcharges(self, sizes: NDArray[np.int64]) -> Seconds:
        """A size is charged for going there, and for coming back to the one that is usually wanted."""
        usual = max(self._wanted, key=self._wanted.__getitem__, default=self._rows)
        # Rounding must not decide between leaving a size now and leaving it later.
        surcharges: Seconds = self.seconds * (0.99 * (sizes != self._rows) + (sizes != usual)) * (sizes > 0)
        return surcharges


def _surely_above_zero(values: list[float]) -> float:
    """Their median, or zero if noise could explain it."""
    middle = median(values)
    spread = median(abs(value - middle) for value in values)
    return middle if middle > 2 * spread and min(sorted(values)[len(values) // 4 :]) > 0 else 0.0
