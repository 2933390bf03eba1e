"""The one place where a sequence's cells, which all other code counts, become llama.cpp's positions.

They differ after a tile on a model with M-RoPE, and after one that a drafter has left out.
"""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from speculative.sequence import Blob
from speculative.target import Span
from speculative.tiles import is_stand_in

# A state with folds ends with them, their number and this mark. One without is llama.cpp's own, to the byte.
_MARK = b"\0FORERUN FOLDS 1"
_END = struct.Struct(f"<I{len(_MARK)}s")
_FOLD = struct.Struct("<3I")


class _Fold(NamedTuple):
    """The cells from `start` to `end` take only so many positions."""

    start: int
    end: int
    positions: int

    @property
    def saved(self) -> int:
        return self.end - self.start - self.positions


@dataclass
class Positions:
    folds: list[_Fold] = field(default_factory=list)

    def position(self, cell: int) -> int:
        """Inside a fold, that of its start."""
        saved = 0
        for fold in self.folds:
            if cell < fold.end:
                return min(cell, fold.start) - saved
            saved += fold.saved
        return cell - saved

    def cell(self, position: int) -> int:
        """How many cells stand before a position. All of a fold's count as standing at its first."""
        saved = 0
        for fold in self.folds:
            start = fold.start - saved
            if position < start + min(1, fold.positions):
                break
            position = max(position, start + fold.positions)
            saved += fold.saved
        return position + saved

    def start_of(self, span: Span) -> int:
        """The position of its first token, or of its tile's first cell."""
        return self.position(span.start - (span.tile.first if span.tile else 0))

    def add(self, span: Span) -> None:
        """It has been evaluated."""
        if tile := span.tile:
            start = span.start - tile.first
            # An image that is one cell high has a position for each cell, though all stand at the first.
            cells = len(tile.layout.origin)
            if tile.layout.positions != cells or tile.layout.origin[-1, 0] != cells - 1:
                self.folds[:] = [fold for fold in self.folds if fold.start < start]
                self.folds.append(_Fold(start, span.start + len(span.tokens), tile.layout.positions))
        elif span.rows < len(span.tokens):
            for cell in (cell for cell, token in enumerate(span.tokens, span.start) if is_stand_in(token)):
                goes_on = self.folds and self.folds[-1][1:] == (cell, 0)
                self.folds.append(_Fold(self.folds.pop().start if goes_on else cell, cell + 1, 0))

    def can_trim(self, length: int) -> bool:
        return not any(fold.positions and fold.start < length < fold.end for fold in self.folds)

    def trim(self, length: int) -> None:
        self.folds[:] = [fold._replace(end=min(fold.end, length)) for fold in self.folds if fold.start < length]

    def trailer(self) -> bytes:
        folds = b"".join(_FOLD.pack(*fold) for fold in self.folds)
        return folds and folds + _END.pack(len(self.folds), _MARK)


def split_state(state: Blob) -> tuple[Blob, Positions]:
    """Parts a whole state into llama.cpp's bytes and what its trailer says."""
    view = memoryview(state)
    if len(view) < _END.size or view[-len(_MARK) :] != _MARK:
        return state, Positions()
    size = _END.size + _FOLD.size * _END.unpack(view[-_END.size :])[0]
    if size > len(view):
        return state, Positions()
    return view[:-size], Positions([_Fold(*each) for each in _FOLD.iter_unpack(view[-size : -_END.size])])
