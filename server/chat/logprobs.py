"""Log probabilities, from the model's own distribution: before temperature, penalties and grammars."""

import numpy as np

from server.events import TokenLogprob
from speculative import Vocabulary
from speculative.decoder import Logits

# JSON has no infinity, and this is what OpenAI reports in its place.
_IMPOSSIBLE = -9999.0


def token_logprob(vocabulary: Vocabulary, logits: Logits, token: int, alternatives: int) -> TokenLogprob:
    shifted = logits - logits.max()
    log_total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))

    def entry(token: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        return TokenLogprob(token, vocabulary.piece(token), max(_IMPOSSIBLE, float(shifted[token]) - log_total), top)

    count = min(alternatives, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    return entry(token, tuple(map(entry, sorted(best, key=lambda other: (-logits[other], other)))))
