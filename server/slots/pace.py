"""How many rows a pass of reading ahead takes. A request that arrives waits for that pass, so it is kept short."""

from server.cache.checkpoints import ROW_GROUP
from server.slots.checkpointer import COSTLY_ROWS

PASS_SECONDS = 0.1
# How many times more rows than the last one a pass may have, and how many times too long it must be to overrun.
_GROWTH = _OVERRUN = 4
# One alone may be a stall.
_MOST_OVERRUNS = 2


class Pace:
    def __init__(self, most_rows: int) -> None:
        self.rows = ROW_GROUP
        self._most_rows = most_rows
        self._overruns = 0

    def timed(self, rows: int, seconds: float) -> None:
        """A pass that was cut short says little of a whole one."""
        if rows != self.rows:
            return
        if rows >= COSTLY_ROWS:
            self._overruns = self._overruns + 1 if seconds > _OVERRUN * PASS_SECONDS else 0
        # With experts on the CPU, smaller passes are quick, and would lead back to a slow one again and again.
        most = COSTLY_ROWS - 1 if self._overruns >= _MOST_OVERRUNS else self._most_rows
        fitting = min(int(rows * PASS_SECONDS / seconds), _GROWTH * rows, most)
        self.rows = max(ROW_GROUP, fitting - fitting % ROW_GROUP)
