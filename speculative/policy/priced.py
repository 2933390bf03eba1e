"""Drafts only what pays at the measured price of a pass."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from speculative.decoder import Logits
from speculative.drafters.base import Guess
from speculative.policy.base import Clock, Draft, PassShape, Round
from speculative.sequence import Sequence
from speculative.target import Traits


class PricedPolicy:
    def __init__(self, traits: Traits, clock: Clock) -> None:
        self._traits = traits
        self._prices = {1: 1.0, 64: 16.0}
        self._counts: dict[tuple[str, Hashable], tuple[float, float]] = {}
        self._proposals: dict[int, list[tuple[str, list[Guess]]]] = {}

    def calibrate(self, measure: Callable[[int], float]) -> None:
        self._prices = {rows: measure(rows) for rows in (1, 2, 4, 8) if rows <= self._traits.n_outputs}
        self._prices[64] = 6 * self._prices[max(self._prices)]

    def choose(self, round: Round) -> list[Draft]:
        known = sorted(self._prices)
        curve = np.interp(np.arange(1026), known, [self._prices[rows] for rows in known])
        drafts, spare = [], round.spare_rows
        for opening in round.openings:
            limit = min(opening.limit, opening.free_undo, spare)
            asked = [(d.name, round.propose(d, opening.sequence, limit)) for d in opening.drafters if limit > 0]
            self._proposals[opening.sequence.id] = asked
            best, best_rate = Draft(), 1 / curve[1]
            for source, guesses in asked:
                chance = expected = 1.0
                for length, guess in enumerate(guesses, 1):
                    kept, tried = self._counts.get((source, guess.kind), (0, 0))
                    chance *= (kept + 4 * guess.prior) / (tried + 4)
                    expected += chance
                    if expected / curve[length + 1] > best_rate:
                        best = Draft(source, tuple(g.token for g in guesses[:length]))
                        best_rate = expected / curve[length + 1]
            drafts.append(best)
            spare -= len(best.tokens)
        return drafts

    def passed(self, shape: PassShape, seconds: float) -> None:
        if shape.rows == shape.outputs:
            self._prices[shape.rows] = 0.8 * self._prices.get(shape.rows, seconds) + 0.2 * seconds

    def emitted(self, sequence: Sequence, sent: Draft, tokens: tuple[int, ...], logits: Logits) -> None:
        for source, guesses in self._proposals.pop(sequence.id, []):
            for guess, token in zip(guesses, tokens, strict=False):
                kept, tried = self._counts.get((source, guess.kind), (0, 0))
                self._counts[source, guess.kind] = (kept + (guess.token == token), tried + 1)
                if guess.token != token:
                    break

    def forget(self, sequence: Sequence) -> None:
        self._proposals.pop(sequence.id, None)

    def prices(self) -> Mapping[int, float]:
        return dict(self._prices)
