"""Which passes to time at start-up, within a budget."""

from collections.abc import Callable

# Some of the two seconds is left for a pass that takes longer than foreseen.
BUDGET_SECONDS = 1.6
# In order of worth. The first pass is cold, and a size is timed again because interference only ever slows a pass.
_SIZES = (1, 1, 4, 2, 8, 4, 1, 16, 3, 8, 32, 5, 2, 64, 16, 12, 7, 32, 64, 6, 3, 128)


def budget_for(weight_bytes: int) -> float:
    """A small model loads quickly, and should not then wait long for its calibration."""
    return min(BUDGET_SECONDS, BUDGET_SECONDS / 4 * max(1, weight_bytes / 1e9))


def time_passes(measure: Callable[[int], float], most_rows: int, budget: float = BUDGET_SECONDS) -> dict[int, float]:
    """The best time of each size that there was time for."""
    best: dict[int, float] = {}
    spent = 0.0
    for rows in _SIZES:
        if rows > most_rows or spent + _at_worst(best, rows) > budget:
            continue
        seconds = measure(rows)
        spent += seconds
        best[rows] = min(seconds, best.get(rows, seconds))
    # A pass that took longer than its rows would take in smaller passes was disturbed.
    return {rows: min(seconds, 1.1 * rows * best[1]) for rows, seconds in best.items()}


def _at_worst(best: dict[int, float], rows: int) -> float:
    """A pass costs no more than the same rows in several smaller ones."""
    return min((-(-rows // size) * seconds for size, seconds in best.items() if size <= rows), default=0.0)
