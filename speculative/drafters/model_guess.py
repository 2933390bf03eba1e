"""How a drafter with a model turns a logits row into a guess, by llama-server's rules."""

import math
from dataclasses import dataclass

import numpy as np

from speculative.decoder import Logits
from speculative.drafters.base import Guess

# Fewer kept tokens than this wait for the next draft, so a drafter that is seldom asked seldom costs a pass.
FEED_ROWS = 32

_CANDIDATES = 10
_CONFIDENCE_CLASSES = 5


@dataclass(frozen=True)
class DraftLimits:
    n_max: int
    # A shorter draft is dropped.
    n_min: int = 0
    # A draft ends before the first token that the drafter itself finds less likely than this.
    p_min: float = 0.0

    def guess(self, logits: Logits) -> Guess | None:
        """The likeliest token, classed by the drafter's own confidence in it."""
        token = int(logits.argmax())
        # Tokens further behind add nothing to the sum.
        leaders = np.sort(logits[logits >= logits[token] - 12])[-_CANDIDATES:]
        confidence = 1 / max(float(np.exp(leaders - logits[token]).sum()), 1)
        if confidence < self.p_min:
            return None
        grade = math.ceil(confidence * _CONFIDENCE_CLASSES)
        return Guess(token, grade, prior=0.85 * grade / _CONFIDENCE_CLASSES)

    def complete(self, guesses: list[Guess]) -> list[Guess]:
        return guesses if len(guesses) >= self.n_min else []
