"""Sets two saved results side by side, on the trials that both hold."""

from dataclasses import dataclass

from server.bench.errors import BenchError
from server.bench.results import Results
from server.bench.summary import Cell, Spread, by_cell, deciding_rate, ratio


@dataclass(frozen=True)
class Change:
    cell: Cell
    side: str
    measure: str
    # The later speed over the earlier: above 1 is faster, for latency too.
    speedup: Spread
    same_text: bool


def compare(before: Results, after: Results) -> list[Change]:
    """Sides are matched by name. First sides that match no other are matched with each other."""
    matches = {name: name for name in after.sides if name in before.sides}
    if after.subject not in before.sides and before.subject not in after.sides:
        matches = {after.subject: before.subject, **matches}
    earlier_cells = by_cell(before.trials)
    changes = []
    for cell, trials in by_cell(after.trials).items():
        measure, rate = deciding_rate(cell.category, cell.clients)
        for side, earlier_side in matches.items():
            pairs = [
                (trial.sides[side], earlier.sides[earlier_side])
                for trial in trials
                for earlier in earlier_cells.get(cell, ())
                if trial.inputs == earlier.inputs and side in trial.sides and earlier_side in earlier.sides
            ]
            if speedup := ratio(rate, pairs):
                same = all([r.text for r in new.replies] == [r.text for r in old.replies] for new, old in pairs)
                changes.append(Change(cell, side, measure, speedup, same))
    if not changes:
        raise BenchError("the two results have no side and input in common")
    return changes
