"""Finds the places that one reply may be copying from, and weighs them."""

import math

import numpy as np

from speculative.drafters.text.index import WINDOW, Origin, Positions, TokenIndex
from speculative.drafters.text.spelling import Spelling
from speculative.drafters.text.trail import REACH, Renames, Trail
from speculative.drafters.text.vote import LENGTH_POWER, Candidate

_MOST_CANDIDATES = 12
_MOST_TRAILS = 3
_SHORTEST_TRAIL = 2
# Renames are applied to a trail that has come this far, while no more than a name has been written since.
_SURE_TRAIL, _LONGEST_NAME = 6, 8
# Merits are logarithms of votes. Tokens that agree beyond a mismatch count for less the further back they are.
_LIKENESS = 0.5 * 0.8 ** np.arange(WINDOW)
_RECENCY = 0.5
_BLIND_REJOIN = 2
_ON_TRAIL, _NEAR_TRAIL, _RENAMED = 0.7, 0.5, 0.7
# By origin, outside a JSON string and inside one.
_ORIGIN_MERITS = np.array([[0.0, 0.0, 0.7, -3.0, -1.0], [0.0, 0.0, -1.0, 1.0, -1.0]])


class Copier:
    def __init__(self, spelling: Spelling) -> None:
        self.trails: list[Trail] = []
        self._spelling = spelling
        self._renames = Renames()

    def candidates(self, index: TokenIndex, tokens: list[int], limit: int, in_string: bool = False) -> list[Candidate]:
        """`index` is the same in each call, and `tokens` has only grown."""
        self._advance(index, tokens)
        merits, runs = self._near_trails(index, tokens)
        tail = tokens[-WINDOW:]
        found = {*index.search(tail).tolist(), *merits}
        placed = weigh(index, np.fromiter(found, np.intp, len(found)), tail, limit, in_string, merits)
        for position, candidate in placed:
            candidate.run = runs.get(position, candidate.length)
        if placed and placed[0][1].length >= _SHORTEST_TRAIL and placed[0][0] not in runs:
            self.trails.append(Trail(placed[0][0], len(tokens), placed[0][1].length))
        return [candidate for _, candidate in placed] + self._renamed(index, tokens, limit, placed)

    def _advance(self, index: TokenIndex, tokens: list[int]) -> None:
        for trail in self.trails:
            trail.advance(index, tokens, self._renames, self._spelling)
        self.trails.sort(key=lambda trail: trail.run / (4 + len(tokens) - trail.at), reverse=True)
        distinct = {trail.position: trail for trail in reversed(self.trails) if len(tokens) - trail.at < REACH}
        self.trails = [trail for trail in self.trails if distinct.get(trail.position) is trail][:_MOST_TRAILS]

    def _near_trails(self, index: TokenIndex, tokens: list[int]) -> tuple[dict[int, float], dict[int, int]]:
        """The merits of the places where a trail goes on or may be rejoined, and the runs of the former."""
        merits: dict[int, float] = {}
        runs = {}
        for trail in reversed(self.trails):
            strength, stalled = math.log(1 + trail.run), len(tokens) - trail.at
            if not stalled:
                merits[trail.position], runs[trail.position] = _ON_TRAIL * strength, trail.run
                continue
            # The edit may be over with no sign yet: an insertion, or so many tokens in the place of as many.
            places = [trail.position, trail.position + stalled] if stalled <= _BLIND_REJOIN else []
            for position in places + index.places_after(tokens[-1], trail.position, trail.position + REACH)[:4]:
                if position < index.end:
                    skipped = position - trail.position
                    merits[position] = _NEAR_TRAIL * strength / (1 + (stalled + abs(skipped - stalled)) / 8)
        return merits, runs

    def _renamed(
        self, index: TokenIndex, tokens: list[int], limit: int, placed: list[tuple[int, Candidate]]
    ) -> list[Candidate]:
        if not self._renames or not self.trails or not placed:
            return []
        trail = self.trails[0]
        if trail.run < _SURE_TRAIL or len(tokens) - trail.at > _LONGEST_NAME:
            return []
        draft, times = trail.renamed(index, tokens, limit, self._renames, self._spelling)
        if not draft:
            return []
        # It stands against all the places that have the old word.
        length = placed[0][1].length
        rivals = sum(math.exp(each.merit) * (1 + each.length) ** LENGTH_POWER for _, each in placed)
        merit = math.log(rivals / (1 + length) ** LENGTH_POWER) + _RENAMED * min(times, 3) ** 1.5
        return [Candidate(draft, Origin.RENAMED, length, trail.run, merit)]


def weigh(
    index: TokenIndex,
    positions: Positions,
    tail: list[int],
    limit: int,
    in_string: bool,
    bonuses: dict[int, float] | None = None,
) -> list[tuple[int, Candidate]]:
    """The strongest of the positions, strongest first."""
    positions = index.continuing(positions)
    if not len(positions):
        return []
    agreement = index.agreement(positions, tail)
    exact = np.logical_and.accumulate(agreement, axis=1)
    lengths, origins = exact.sum(axis=1), index.origins(positions)
    merits = (agreement ^ exact) @ _LIKENESS[: agreement.shape[1]] + _ORIGIN_MERITS[int(in_string)][origins]
    merits -= _RECENCY * np.log(index.end - positions + 16)
    if bonuses:
        merits += [bonuses.get(position, 0.0) for position in positions.tolist()]
    best = (merits + LENGTH_POWER * np.log1p(lengths)).argsort()[: -_MOST_CANDIDATES - 1 : -1]
    columns = (column[best].tolist() for column in (positions, origins, lengths, merits))
    placed = []
    for position, origin, length, merit in zip(*columns, strict=True):
        tokens = index.read(position, limit)
        if position + len(tokens) == index.end and origin == Origin.REPLY:
            # A copy that catches up with itself repeats.
            tokens *= -(-limit // len(tokens))
        placed.append((position, Candidate(tokens, origin, length, length, merit)))
    return placed
