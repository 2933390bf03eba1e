"""How likely each guess is to be kept: the drafter's prior, corrected by what became of such guesses.

The correction is an online logistic regression. A kind that is a tuple has a weight for each of its parts, so what
is learnt about one part serves every kind that has it. Each running request has a weight too, because a faithful
copy and a loose retelling can look alike token by token. Nothing here holds text.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from speculative.drafters.base import Guess

# Variances, in log-odds, before any evidence and at the least. A floor keeps a weight able to follow a change.
_SOURCE_DOUBT, _KIND_DOUBT, _LEAST_DOUBT = 0.15, 0.8, 0.004
_REQUEST_DOUBT, _LEAST_REQUEST_DOUBT = 0.25, 0.04
_SUREST = 0.999
# The parts of kinds are few, but their combinations are not.
_MOST_KINDS = 4096


@dataclass(slots=True)
class _Weight:
    variance: float
    floor: float = _LEAST_DOUBT
    mean: float = 0.0


class Acceptance:
    def __init__(self) -> None:
        self._weights: dict[Hashable, _Weight] = {}
        self._by_kind: dict[tuple[str, Hashable], list[_Weight]] = {}
        self._by_request: dict[int, dict[str, _Weight]] = {}

    def chances(self, request: int, source: str, guesses: Iterable[Guess]) -> list[float]:
        """For each guess, the chance that it is kept if all before it are."""
        own = self._request_weight(request, source).mean
        return [_chance(guess, self._kind_weights(source, guess.kind), own) for guess in guesses]

    def score(self, request: int, source: str, guesses: Iterable[Guess], tokens: Iterable[int]) -> int:
        """Learn from the tokens that followed a proposal, sent or not. Returns how many of them it foresaw."""
        own = self._request_weight(request, source)
        right = 0
        for guess, token in zip(guesses, tokens, strict=False):
            weights = [own, *self._kind_weights(source, guess.kind)]
            _learn(weights, _chance(guess, weights, 0.0), guess.token == token)
            if guess.token != token:
                break
            right += 1
        return right

    def forget(self, request: int) -> None:
        self._by_request.pop(request, None)

    def _request_weight(self, request: int, source: str) -> _Weight:
        weights = self._by_request.setdefault(request, {})
        return weights.setdefault(source, _Weight(_REQUEST_DOUBT, _LEAST_REQUEST_DOUBT))

    def _kind_weights(self, source: str, kind: Hashable) -> list[_Weight]:
        weights = self._by_kind.get((source, kind))
        if weights is None:
            if len(self._by_kind) >= _MOST_KINDS:
                self._by_kind.clear()
            parts = kind if isinstance(kind, tuple) else (kind,)
            weights = self._by_kind[source, kind] = [self._weights.setdefault(source, _Weight(_SOURCE_DOUBT))]
            for part in enumerate(parts):
                weights.append(self._weights.setdefault((source, part), _Weight(_KIND_DOUBT / len(parts))))
        return weights


def _chance(guess: Guess, weights: list[_Weight], shift: float) -> float:
    for weight in weights:
        shift += weight.mean
    prior = guess.prior if 1 - _SUREST < guess.prior < _SUREST else _SUREST if guess.prior > 0.5 else 1 - _SUREST
    return prior / (prior + (1 - prior) * math.exp(-shift))


def _learn(weights: list[_Weight], chance: float, kept: bool) -> None:
    """One Newton step, which the weights share by how uncertain they are."""
    curvature = chance * (1 - chance)
    damping = 1 + curvature * sum([weight.variance for weight in weights])
    step, shrink = (kept - chance) / damping, curvature / damping
    for weight in weights:
        weight.mean += weight.variance * step
        if weight.variance > weight.floor:
            weight.variance -= weight.variance**2 * shrink
