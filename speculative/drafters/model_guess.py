"""How a drafter with a model turns a logits row into a guess, by llama-server's rules."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from speculative.decoder import Foreseeable, Logits
from speculative.drafters.base import Guess
from speculative.sequence import Sequence
from speculative.settings.speculation import SpeculationSettings
from speculative.target import Rows

# Fewer kept tokens than this wait for the next draft, so a drafter that is seldom asked seldom costs a pass.
FEED_ROWS = 32

# The leading tokens among which a drafter's confidence is taken.
CANDIDATES = 10
# So many are sorted faster than they are picked from.
_FEW = 100
_CONFIDENCE_CLASSES = (0.25, 0.4, 0.6, 0.8, 0.95)
_RECENT, _OUTLIERS = 128, 2
# The end of a vocabulary, where many keep their special tokens.
_SPECIAL = 1024


def unlikely_tokens(history: list[int], n_vocab: int) -> range:
    """Ids that a drafter need not consider: those above nearly all of the recent ones.

    The output matrix is most of a drafter's time. Vocabularies list common tokens first, and often a script at a time.
    """
    end = n_vocab - _SPECIAL
    recent = sorted(token for token in history[-_RECENT:] if token < end)
    start = max(n_vocab // 8, recent[-1 - _OUTLIERS] + 1) if len(recent) > 8 * _OUTLIERS else end
    # A smaller saving would not pay for the guesses that are lost.
    return range(start, end) if 2 * (end - start) > n_vocab else range(0)


def unlikely_for_all(histories: Iterable[list[int]], n_vocab: int) -> range:
    return min((unlikely_tokens(history, n_vocab) for history in histories), key=len, default=range(0))


@dataclass(frozen=True)
class Leaders:
    """A row's likeliest tokens and their logits, the best first."""

    tokens: NDArray[np.integer]
    logits: Logits

    @classmethod
    def of(cls, rows: Rows, row: int = 0) -> "Leaders":
        logits = rows.logits[row]
        # Tokens further behind add nothing to a sum.
        near = np.flatnonzero(logits > logits.max() - 8)
        return cls._ranked(near if rows.tokens is None else rows.tokens[row, near], logits[near])

    @classmethod
    def _ranked(cls, tokens: NDArray[np.integer], logits: Logits) -> "Leaders":
        if len(logits) > _FEW:
            kept = logits >= np.partition(logits, -CANDIDATES)[-CANDIDATES]
            tokens, logits = tokens[kept], logits[kept]
        order = np.argsort(-logits, kind="stable")[:CANDIDATES]
        return cls(tokens[order], logits[order])

    def foreseen(self, sequence: Sequence, ahead: int, in_target: Callable[[int], int] = int) -> "Leaders":
        """As the request's random draw will favour them, so many tokens from now."""
        if len(self.tokens) < 2 or not hasattr(sequence.decoder, "foresee"):
            return self
        tokens = np.array(list(map(in_target, self.tokens.tolist())))
        return self._ranked(self.tokens, cast("Foreseeable", sequence.decoder).foresee(ahead, tokens, self.logits))

    def best(self, allowed: Callable[[int], bool] = lambda _: True) -> tuple[int, float]:
        """The first that is allowed, and its probability among it and those behind it. That is zero if none is."""
        logits = self.logits.tolist()
        for rank, token in enumerate(self.tokens.tolist()):
            if allowed(token):
                return token, 1 / sum([math.exp(logit - logits[rank]) for logit in logits[rank:]])
        return 0, 0.0


@dataclass(frozen=True)
class DraftLimits:
    n_max: int
    # A shorter draft is dropped.
    n_min: int = 0
    # A draft ends before the first token that the drafter itself finds less likely than this.
    p_min: float = 0.0

    @classmethod
    def of(cls, settings: SpeculationSettings) -> "DraftLimits":
        return cls(settings.spec_draft_n_max, settings.spec_draft_n_min, settings.spec_draft_p_min)

    def guess(self, rows: Rows, sequence: Sequence, ahead: int) -> Guess | None:
        """The likeliest token, classed by the drafter's own confidence in it."""
        return self.graded(*Leaders.of(rows).foreseen(sequence, ahead).best())

    def graded(self, token: int, confidence: float) -> Guess | None:
        if confidence < self.p_min:
            return None
        return Guess(token, bisect(_CONFIDENCE_CLASSES, confidence), prior=0.1 + 0.8 * confidence)

    def complete(self, guesses: list[Guess]) -> list[Guess]:
        return guesses if len(guesses) >= self.n_min else []
