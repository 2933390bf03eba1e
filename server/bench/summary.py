"""From replies to figures. A speed-up is always taken within a trial: the same inputs, moments apart."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from os.path import commonprefix
from statistics import fmean, geometric_mean
from typing import Any

from server.bench.results import PREFIX, Measurement, Results, TrialResult
from server.bench.workloads import AGENT, DEPTHS, Depth

# These categories are timed from the first prompt to the last token.
WHOLE_RUNS = ("run", AGENT)

COPYING_CATEGORIES = ("rewrite", "edit", "extract")
_BUSY_CORES = 0.05

# Higher is better. None where the replies do not say.
Rate = Callable[[Measurement], float | None]


def _quotient(amount: float, seconds: float) -> float | None:
    return amount / seconds if amount > 0 and seconds > 0 else None


def generation_rate(measured: Measurement) -> float | None:
    """Tokens a second in one stream, once it has begun."""
    replies = measured.replies
    return _quotient(sum(r.timed_tokens for r in replies), sum(r.generation_seconds for r in replies))


def total_rate(measured: Measurement) -> float | None:
    """Tokens a second over all clients, with the prompts' time included."""
    return _quotient(sum(reply.completion_tokens for reply in measured.replies), measured.seconds)


def prompt_rate(measured: Measurement) -> float | None:
    replies = measured.replies
    return _quotient(sum(r.prompt_tokens - r.cached_tokens for r in replies), sum(r.prompt_seconds for r in replies))


def finish_rate(measured: Measurement) -> float:
    """Trials a second, so that its ratio is the inverse of the latencies'."""
    return 1 / measured.seconds


def deciding_rate(category: str, clients: int) -> tuple[str, Rate]:
    """The figure by which a kind of trial is judged, and its name."""
    if category == PREFIX:
        return "latency", finish_rate
    if clients > 1:
        return "total tokens/s", total_rate
    return ("latency", finish_rate) if category in WHOLE_RUNS else ("generation", generation_rate)


@dataclass(frozen=True)
class Spread:
    """A geometric mean, with the lowest and highest of its values."""

    mean: float
    low: float
    high: float


def spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value]
    return Spread(geometric_mean(known), min(known), max(known)) if known else None


def ratio(rate: Rate, pairs: Iterable[tuple[Measurement, Measurement]]) -> Spread | None:
    return spread(_quotient(rate(one) or 0, rate(other) or 0) for one, other in pairs)


@dataclass(frozen=True, order=True)
class Cell:
    """A kind of trial."""

    clients: int
    depth: Depth
    category: str


def by_cell(trials: Iterable[TrialResult]) -> dict[Cell, list[TrialResult]]:
    cells = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: (trial.clients, DEPTHS.index(trial.depth))):
        cells[Cell(trial.clients, trial.depth, trial.category)].append(trial)
    return dict(cells)


def _pairs(trials: Iterable[TrialResult], one: str, other: str) -> list[tuple[Measurement, Measurement]]:
    return [(trial.sides[one], trial.sides[other]) for trial in trials if {one, other} <= trial.sides.keys()]


@dataclass(frozen=True)
class Row:
    """One side's figures on one kind of trial."""

    cell: Cell
    side: str
    trials: int
    generation: Spread | None
    total: Spread | None
    prompt: Spread | None
    first_token_seconds: float
    latency_seconds: float
    accept_rate: float | None
    # How many times faster the first side is than this one.
    generation_speedup: Spread | None
    latency_speedup: Spread | None


def rows(results: Results) -> list[Row]:
    table = []
    for cell, trials in by_cell(results.trials).items():
        for side in results.sides:
            measured = [trial.sides[side] for trial in trials if side in trial.sides]
            if not measured:
                continue
            replies = [reply for measurement in measured for reply in measurement.replies]
            drafted = sum(reply.drafted for reply in replies)
            pairs = [] if side == results.subject else _pairs(trials, results.subject, side)
            generates = cell.category != PREFIX
            row = Row(
                cell=cell,
                side=side,
                trials=len(measured),
                generation=spread(map(generation_rate, measured)) if generates else None,
                total=spread(map(total_rate, measured)) if generates else None,
                prompt=spread(map(prompt_rate, measured)),
                first_token_seconds=fmean(reply.first_token_seconds for reply in replies),
                latency_seconds=fmean(measurement.seconds for measurement in measured),
                accept_rate=sum(reply.accepted for reply in replies) / drafted if drafted else None,
                generation_speedup=ratio(generation_rate, pairs) if generates else None,
                latency_speedup=ratio(finish_rate, pairs),
            )
            table.append(row)
    return table


@dataclass(frozen=True)
class Headline:
    """How many times faster the first side is than each other side, on one kind of work."""

    work: str
    measure: str
    # A depth, or "both".
    depth: str
    speedups: dict[str, float]


def headlines(results: Results) -> list[Headline]:
    cells = by_cell(results.trials)
    solo = [cell for cell in cells if cell.clients == 1]
    agent = [cell for cell in solo if cell.category in COPYING_CATEGORIES]
    groups: list[tuple[str, tuple[str, Rate], list[Cell]]] = []
    if len(kinds := dict.fromkeys(cell.category for cell in agent)) > 1:
        groups.append((" + ".join(kinds), ("generation", generation_rate), agent))
    for clients, category in dict.fromkeys((cell.clients, cell.category) for cell in cells):
        members = [cell for cell in cells if (cell.clients, cell.category) == (clients, category)]
        work = category if clients == 1 else f"{category}, {clients} clients"
        groups.append((work, deciding_rate(category, clients), members))
    groups.append(("every prompt", ("prompt tokens/s", prompt_rate), solo))

    lines = []
    for work, (measure, rate), members in groups:
        scopes: dict[str, list[Cell]] = {d: found for d in DEPTHS if (found := [c for c in members if c.depth == d])}
        if len(scopes) > 1 and members is agent:
            scopes["both"] = members
        for depth, scope in scopes.items():
            speedups = {}
            for rival in results.rivals:
                ratios = [ratio(rate, _pairs(cells[cell], results.subject, rival)) for cell in scope]
                # A mean over fewer cells than the other sides' could not be set beside theirs.
                if all(ratios):
                    speedups[rival] = geometric_mean(found.mean for found in ratios if found)
            if speedups:
                lines.append(Headline(work, measure, depth, speedups))
    return lines


def cautions(results: Results) -> list[str]:
    """Whatever makes a figure less than it seems."""
    notes = []
    for trial in results.trials:
        where = f"{trial.depth} {trial.category} ({', '.join(trial.inputs)})"
        notes += [f"{where}: {side} failed: {error}" for side, error in trial.errors.items()]
        if trial.category == PREFIX:
            continue
        if later := [side for side, measured in trial.sides.items() if measured.shift]:
            stage = f"{trial.depth}, {trial.clients} at a time"
            notes.append(f"{stage}: {', '.join(sorted(later))} ran afterwards, and did not take turns with the rest")
        if differences := _differences(trial, results.subject):
            notes.append(f"{where}: the text differs from {results.subject}'s on {', '.join(differences)}")
        for side, measured in trial.sides.items():
            if any(0 < reply.cached_tokens >= reply.prompt_tokens - 1 for reply in measured.replies):
                notes.append(f"{where}: {side} had seen this input, and may have drafted from memory; restart it")
            if measured.idle_cores > _BUSY_CORES and measured.idle_cores * measured.seconds > 0.1:
                notes.append(f"{where}: idle servers used {measured.idle_cores:.2f} cores while {side} ran")
    return list(dict.fromkeys(notes))


def _differences(trial: TrialResult, subject: str) -> list[str]:
    found = []
    for side in trial.sides:
        for ours, theirs in _pairs([trial], subject, side):
            texts: Sequence[str] = ["\n".join(reply.text for reply in each.replies) for each in (ours, theirs)]
            if texts[0] != texts[1]:
                tokens = [sum(reply.completion_tokens for reply in each.replies) for each in (theirs, ours)]
                place = len(commonprefix(texts)) + 1  # noqa: RUF071 (they are not paths)
                found.append(f"{side} (from character {place}; {tokens[0]} tokens against {tokens[1]})")
    return found


def document(results: Results) -> dict[str, Any]:
    """The saved and printed JSON: the measurements, and their summary for other programs to read."""
    summary = {
        "rows": [asdict(row) for row in rows(results)],
        "headlines": [asdict(line) for line in headlines(results)],
        "cautions": cautions(results),
    }
    return {**results.model_dump(), "summary": summary}
