"""Tokens, and where each one stands. Time and memory are linear in the text, whatever it is."""

from array import array
from bisect import bisect_left
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.intp]

# How far back matches are compared.
WINDOW = 32
# Stands between passages that do not follow each other, and all around the text.
BREAK = -1
# A search looks at no more than the latest of a token's places, and half as many at each further token back.
_MOST_PLACES = 8192
_FEW, _KEPT_AT_EACH_LENGTH = 24, 8
_NARROW_AT = (2, 3, 4, 5, 6, 8, 11, 15, 20, 26, WINDOW)
_BACKWARDS = np.arange(1, WINDOW + 1)
_BULK = 256
_BYTES_PER_DISTINCT_TOKEN = 180


class Origin(IntEnum):
    PROMPT = 0
    REPLY = 1
    # Other spellings of a prompt's text: without line numbers and CRs, and that as it stands in a JSON string.
    PLAIN = 2
    ESCAPED = 3
    # Another request's reply.
    EARLIER = 4
    # Never indexed, but worked out: a source with the reply's renames, and a list's next items in the reply's form.
    RENAMED = 5
    RECORD = 6


class TokenIndex:
    """A position is the place of a continuation: the tokens before it are what matched."""

    def __init__(self) -> None:
        self.end = WINDOW
        self._tokens = np.full(2 * WINDOW, BREAK, np.int32)
        self._origins = np.zeros(2 * WINDOW, np.uint8)
        self._after: dict[int, array[int]] = {}

    @property
    def nbytes(self) -> int:
        return self._tokens.nbytes + self._origins.nbytes + 4 * self.end + _BYTES_PER_DISTINCT_TOKEN * len(self._after)

    def extend(self, tokens: list[int], origin: Origin) -> None:
        start, self.end = self.end, self.end + len(tokens)
        if self.end >= len(self._tokens):
            room = self.end + self.end // 2 - len(self._tokens)
            self._tokens = np.concatenate([self._tokens, np.full(room, BREAK, np.int32)])
            self._origins = np.concatenate([self._origins, np.zeros(room, np.uint8)])
        self._tokens[start : self.end] = tokens
        self._origins[start : self.end] = origin
        if len(tokens) < _BULK:
            for position, token in enumerate(tokens, start + 1):
                self._places(token).append(position)
            return
        order = np.argsort(self._tokens[start : self.end], kind="stable")
        distinct, firsts = np.unique(self._tokens[start + order], return_index=True)
        positions = (order + start + 1).astype(np.intc)
        edges = [*firsts.tolist(), len(tokens)]
        for token, first, last in zip(distinct.tolist(), edges, edges[1:], strict=False):
            self._places(token).frombytes(positions[first:last].tobytes())

    def read(self, position: int, count: int) -> list[int]:
        """Up to `count` tokens, and none past the end of their passage."""
        tokens: list[int] = self._tokens[position : position + count].tolist()
        return tokens[: tokens.index(BREAK)] if BREAK in tokens else tokens

    def search(self, tail: list[int]) -> Positions:
        """Places that follow the tail's last token: the best matches, and the latest few of each shorter length."""
        places = self._after.get(tail[-1])
        if not places:
            return np.zeros(0, np.intp)
        found = np.array(places[-_MOST_PLACES:], np.intp)
        kept = []
        for level, back in enumerate(_NARROW_AT, 1):
            if len(found) <= _FEW or back > len(tail):
                break
            narrowed = found[self._tokens[found - back] == tail[-back]]
            if len(narrowed) < len(found):
                kept.append(found[-_KEPT_AT_EACH_LENGTH:])
            found = narrowed[-max(_FEW, _MOST_PLACES >> level) :]
        return np.concatenate([*kept, found[-_FEW:]])

    def matches(self, tail: list[int], length: int) -> Positions:
        """The latest few places that follow the tail's last `length` tokens."""
        places = self._after.get(tail[-1]) if length <= len(tail) else None
        found = np.array(places[-_MOST_PLACES:] if places else (), np.intp)
        for back in range(length, 1, -1):
            if not len(found):
                break
            found = found[self._tokens[found - back] == tail[-back]]
        return found[-4 * _FEW :]

    def places_after(self, token: int, start: int, stop: int) -> list[int]:
        places = self._after.get(token)
        return places[bisect_left(places, start) : bisect_left(places, stop)].tolist() if places else []

    def agreement(self, positions: Positions, tail: list[int]) -> NDArray[np.bool_]:
        """Row by position, column n: whether the token n + 1 back is the tail's."""
        recent = tail[: -WINDOW - 1 : -1]
        agrees: NDArray[np.bool_] = self._tokens[positions[:, None] - _BACKWARDS[: len(recent)]] == recent
        return agrees

    def continuing(self, positions: Positions) -> Positions:
        going_on: Positions = positions[self._tokens[positions] != BREAK]
        return going_on

    def origins(self, positions: Positions) -> NDArray[np.uint8]:
        return self._origins[positions]

    def _places(self, token: int) -> "array[int]":
        places = self._after.get(token)
        if places is None:
            places = self._after[token] = array("i")
        return places
