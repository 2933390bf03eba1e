"""Results as tables for a terminal."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table

from server.bench.comparison import Change
from server.bench.results import Results, TrialResult
from server.bench.summary import Row, Spread, cautions, deciding_rate, headlines, rows

_PIPE_WIDTH = 200


def plain_console(*, stderr: bool = False) -> Console:
    """Names and errors come from users and servers, so nothing is read as markup."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def new_table(title: str, labels: Iterable[str], figures: Iterable[str]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for label in labels:
        table.add_column(label, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", overflow="fold")
    return table


def figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _mean(values: Spread | None, style: str) -> str:
    return figure(values.mean if values else None, style)


def _with_range(values: Spread | None, style: str) -> str:
    if values is None or values.low == values.high:
        return _mean(values, style)
    return f"{values.mean:{style}} ({values.low:{style}}-{values.high:{style}})"


def trial_line(trial: TrialResult, sides: Sequence[str]) -> str:
    measure, rate = deciding_rate(trial.category, trial.clients)

    def outcome(side: str) -> str:
        if side not in trial.sides:
            return "failed"
        return f"{trial.sides[side].seconds:.2f} s" if measure == "latency" else figure(rate(trial.sides[side]), ".1f")

    outcomes = ", ".join(f"{side} {outcome(side)}" for side in sides)
    return f"{trial.depth} {trial.category} ({', '.join(trial.inputs)}), {measure}: {outcomes}"


def print_results(results: Results) -> None:
    console = plain_console()
    console.print(", ".join(filter(None, [results.model, results.machine, results.started])))
    for name, definition in results.sides.items():
        console.print(f"  {name}: {definition}")
    console.print()
    for (depth, clients), group in groupby(rows(results), lambda row: (row.cell.depth, row.cell.clients)):
        console.print(_stage_table(f"{depth}, {clients} client{'s' * (clients > 1)}", list(group), results))
    if lines := headlines(results):
        title = f"How many times faster {results.subject} is"
        table = new_table(title, ["work", "depth", "by"], [*results.rivals, "the best of them"])
        for line in lines:
            speedups = [figure(line.speedups.get(rival), ".2f") for rival in results.rivals]
            table.add_row(line.work, line.depth, line.measure, *speedups, f"{min(line.speedups.values()):.2f}")
        console.print(table)
    for caution in cautions(results):
        console.print(caution, soft_wrap=True)


def _stage_table(title: str, stage: Sequence[Row], results: Results) -> Table:
    figures = ["generation\ntokens/s", "total\ntokens/s", "prompt\ntokens/s", "first\ntoken, s", "latency,\ns"]
    speedups = ["speed-up in\ngeneration", "speed-up in\nlatency"] if results.rivals else []
    table = new_table(title, ["work", "side"], [*figures, "drafts\nkept", *speedups])
    for cell, group in groupby(stage, lambda row: row.cell):
        for position, row in enumerate(group):
            ratios = [_with_range(row.generation_speedup, ".2f"), _mean(row.latency_speedup, ".2f")]
            table.add_row(
                "" if position else cell.category,
                row.side,
                _with_range(row.generation, ".1f"),
                _mean(row.total, ".1f"),
                _mean(row.prompt, ".0f"),
                f"{row.first_token_seconds:.2f}",
                f"{row.latency_seconds:.2f}",
                figure(row.accept_rate, ".0%"),
                *(ratios if speedups else ()),
            )
        table.add_section()
    return table


def print_changes(changes: Sequence[Change]) -> None:
    labels = ["work", "depth", "clients", "side", "by"]
    table = new_table("How many times faster the second result is", labels, ["speed-up", "text"])
    for change in changes:
        cell = change.cell
        figures = [_with_range(change.speedup, ".2f"), "same" if change.same_text else "differs"]
        table.add_row(cell.category, cell.depth, str(cell.clients), change.side, change.measure, *figures)
    plain_console().print(table)
