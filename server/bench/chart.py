"""Results as an SVG bar chart: the first side, the second, and the fastest of the rest on each kind of work."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from server.bench.errors import BenchError
from server.bench.results import PREFIX, Results
from server.bench.sides import LLAMA_SERVER
from server.bench.summary import WHOLE_RUNS, Cell, Row, rows
from server.bench.workloads import AGENT

_WIDTH = 880
_MARGIN = 24
_LABEL_WIDTH = 132
# Beyond the longest bar, for its figure and note.
_NOTE_WIDTH = 136
_TOP = 122
_BAR = 13
_BAR_PITCH = 16
_GROUP_GAP = 16
_ROLES = ("first", "second", "best")
_TITLES = {
    "rewrite": "Rewrite",
    "edit": "Edit call",
    "extract": "Extract",
    "code": "New code",
    "story": "Story",
    "sampled": "Sampled text",
    "run": "Several turns",
    AGENT: "A real agent",
    "mixed": "Mixed",
}
_DEPTH_TITLES = {"shallow": "Short context", "deep": "Over 2,000 tokens deep"}
# It paints its own background, so it also reads where a page's theme is not the system's.
_STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 18px; font-weight: 600 } .strong { font-weight: 600 }
.small { font-size: 11.5px } .muted { fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .first { fill: #0b7a63 } .second { fill: #b4bcc6 } .best { fill: #66717f }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .muted { fill: #9ba4ae }
  .card { fill: #0d1117; stroke: #3d444d } .first { fill: #3ddbb4 } .second { fill: #4a535e } .best { fill: #939dab }
}
"""


@dataclass(frozen=True)
class _Bar:
    role: str
    speed: float
    note: str = ""


def _includes_prompts(cell: Cell) -> bool:
    return cell.clients > 1 or cell.category in WHOLE_RUNS


def _bars(cell_rows: Sequence[Row], results: Results) -> list[_Bar]:
    # A side that missed a trial has a mean over other inputs, which cannot stand beside the rest.
    trials = max(row.trials for row in cell_rows)
    speeds = {
        row.side: speed.mean
        for row in cell_rows
        if row.trials == trials and (speed := row.total if _includes_prompts(row.cell) else row.generation)
    }
    if results.subject not in speeds:
        return []
    ours = speeds[results.subject]
    bars = [_Bar("first", ours)]
    if results.rivals and (second := speeds.get(results.rivals[0])):
        bars = [_Bar("first", ours, f"{ours / second:.2f}×"), _Bar("second", second)]
    if rest := [side for side in results.rivals[1:] if side in speeds]:
        best = max(rest, key=speeds.__getitem__)
        bars.append(_Bar("best", speeds[best], best))
    return bars


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}">{escape(content)}</text>'


def _legend(results: Results) -> list[str]:
    labels = [results.subject, *results.rivals[:1]]
    if rest := results.rivals[1:]:
        tuned = all(results.sides[side].startswith(LLAMA_SERVER) for side in rest)
        best = f"{LLAMA_SERVER}, tuned for each row" if tuned else "another side"
        labels.append(best if len(rest) > 1 else rest[0])
    parts, x = [], float(_MARGIN)
    for role, label in zip(_ROLES, labels, strict=False):
        parts += [f'<rect x="{x}" y="69" width="12" height="12" rx="3" class="{role}"/>', _text(x + 18, 80, label)]
        x += 44 + 7 * len(label)
    return parts


def _draw_bar(bar: _Bar, x: float, y: float, scale: float) -> str:
    length = bar.speed * scale
    style = "strong first" if bar.role == "first" else "muted"
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{length:.1f}" height="{_BAR}" rx="3" class="{bar.role}"/>'
        f'<text x="{x + length + 6:.1f}" y="{y + 11}" class="small">{bar.speed:.1f}'
        f'<tspan dx="6" class="{style}">{escape(bar.note)}</tspan></text>'
    )


def draw_chart(results: Results) -> str:
    groups = {
        cell: bars
        for cell, cell_rows in groupby(rows(results), lambda row: row.cell)
        if cell.category != PREFIX and (bars := _bars(list(cell_rows), results))
    }
    if not groups:
        raise BenchError("there is nothing to chart: no trial has a generation speed")
    depths = list(dict.fromkeys(cell.depth for cell in groups))
    panel_width = (_WIDTH - 2 * _MARGIN - _LABEL_WIDTH) / len(depths)
    lefts = {depth: _MARGIN + _LABEL_WIDTH + index * panel_width for index, depth in enumerate(depths)}
    scale = (panel_width - _NOTE_WIDTH) / max(bar.speed for bars in groups.values() for bar in bars)
    group_height = max(2, *map(len, groups.values())) * _BAR_PITCH + _GROUP_GAP

    title = "Generated tokens a second"
    baseline = f"× is against {results.rivals[0]}" if results.rivals else ""
    setting = " · ".join(filter(None, [results.model, results.machine, baseline]))
    parts = [_text(_MARGIN, 34, title, "title"), _text(_MARGIN, 54, setting, "muted"), *_legend(results)]
    parts += [_text(left, _TOP - 12, _DEPTH_TITLES[depth], "strong") for depth, left in lefts.items()]
    y = _TOP
    for clients, category in dict.fromkeys((cell.clients, cell.category) for cell in groups):
        label = _TITLES.get(category, category) + (f", {clients} clients" if clients > 1 else "")
        parts.append(_text(_MARGIN, y + 12, label, "strong"))
        if _includes_prompts(Cell(clients, depths[0], category)):
            parts.append(_text(_MARGIN, y + 28, "prompts included", "small muted"))
        for depth, left in lefts.items():
            bars = groups.get(Cell(clients, depth, category), [])
            parts += [_draw_bar(bar, left, y + index * _BAR_PITCH, scale) for index, bar in enumerate(bars)]
        y += group_height
    height = y + 4
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" role="img">',
            f"<title>{title}: {escape(', '.join(results.sides))}</title>",
            f"<style>{_STYLE}</style>",
            f'<rect x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="10" class="card"/>',
            *parts,
            "</svg>\n",
        ]
    )
