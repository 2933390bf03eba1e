"""How the rows of one step are shared. Pure functions: nothing here touches the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from server.cache.checkpoints import ROW_GROUP

# What a generating sequence may take: all that one pass can check. The engine uses only as many as pay.
GENERATION_ROWS = 256
# While others stream, a step reads about this many seconds of prompt...
STREAM_PAUSE = 0.5
# ...but never fewer rows than this, below which a pass costs much more for each row.
MIN_CHUNK = 64


@dataclass(frozen=True)
class Demand:
    generating: bool
    # Known tokens that are not yet evaluated.
    backlog: int
    # How many of them may be read before a checkpoint is due.
    until_stop: int


def share_rows(demands: Sequence[Demand], n_ubatch: int, prompt_rate: float) -> list[int]:
    """The rows for each running sequence, given oldest first. `prompt_rate` is in tokens a second."""
    rows = [GENERATION_ROWS if demand.generating else 0 for demand in demands]
    reading = [index for index, demand in enumerate(demands) if not demand.generating]
    if not reading:
        return rows

    budget = min(n_ubatch, rows_beside_streams(prompt_rate)) if len(reading) < len(demands) else n_ubatch

    # The oldest prompt is sure of half, so none starves. The rest goes to whichever will finish first.
    oldest = reading[0]
    rows[oldest] = min(demands[oldest].until_stop, _whole_groups(budget // 2) or budget)
    budget -= rows[oldest]
    for index in sorted(reading, key=lambda index: demands[index].backlog):
        wanted = demands[index].until_stop - rows[index]
        granted = wanted if wanted <= budget else _whole_groups(budget)
        rows[index] += granted
        budget -= granted
    return rows


def rows_beside_streams(prompt_rate: float) -> int:
    return max(MIN_CHUNK, _whole_groups(int(prompt_rate * STREAM_PAUSE)))


def _whole_groups(rows: int) -> int:
    return rows - rows % ROW_GROUP
