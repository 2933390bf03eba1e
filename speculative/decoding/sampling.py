"""Picks tokens from logits rows with llama.cpp's samplers."""

import math
import secrets
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from speculative.decoder import Logits
from speculative.decoding.noise import gumbel
from speculative.errors import EvaluationError, InputError
from speculative.llama.samplers import SamplerChain
from speculative.llama.vocabulary import Vocabulary
from speculative.settings.sampler_order import PENALISERS
from speculative.settings.sampling_params import SamplingParams

Tokens = NDArray[np.intp]
Mask = NDArray[np.bool_]

_GROUPS = 1024
_LOWEST = float(np.finfo(np.float32).min)


class Sampler:
    """One request's random state and penalty history."""

    def __init__(self, vocabulary: Vocabulary, params: SamplingParams, prompt: Sequence[int] = ()) -> None:
        vocabulary.check(params.logit_bias)
        banned = [*vocabulary.suppressed_tokens, *(vocabulary.end_tokens if params.ignore_eos else ())]
        biases = {token: bias if bias > _LOWEST else -math.inf for token, bias in params.logit_bias.items()}
        biases.update(dict.fromkeys(banned, -math.inf))
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._greedy = params.greedy
        self._latest = 0
        self._window = max(params.repeat_window, params.dry_window)
        self._argmax = params.greedy and not self._window
        # The chain sees only the leading tokens and those that it may penalise, unless a sampler needs the others.
        leading = tuple(name for name in params.chain if name not in PENALISERS)[:1] == ("top_k",)
        self._top_k = 1 if params.greedy else params.top_k if leading else 0
        self._recent: deque[int] = deque(prompt[max(0, len(prompt) - self._window) :], min(self._window, _GROUPS))
        self._learns = self._window > 0 or params.adaptive
        self._chain = SamplerChain(vocabulary, params)
        self._params = params
        # Mirostat and adaptive-p learn from their own draws.
        self._draws_itself = not (params.greedy or params.mirostat or params.adaptive)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._place = self._attempt = 0
        for token in prompt[max(0, len(prompt) - self._window) :]:
            self._chain.accept(token)

    def sample(self, logits: Logits, mask: Mask | None = None) -> int:
        """`mask` is True for the tokens that may be chosen. It overrules a ban that would leave none."""
        allowed = logits if mask is None else np.where(mask, logits, np.float32(-np.inf))
        scores = self._with_bias(allowed)
        tokens = self._candidates(scores)
        if not len(tokens) and mask is not None:
            scores, tokens = allowed, self._candidates(allowed)
        if not len(tokens):
            raise InputError("Every token is banned.")
        self._latest = int(tokens[0]) if self._argmax else self._chain.sample(tokens, scores[tokens])
        if self._draws_itself:
            self._latest = self._draw()
        if mask is not None and not mask[self._latest]:
            # The infill sampler ends the text when no token is likely, whether or not that was a candidate.
            self._latest = int(tokens[scores[tokens].argmax()])
        return self._latest

    def distribution(self) -> tuple[NDArray[np.int32], Logits]:
        """The tokens that the latest `sample` could have given, and the probability of each."""
        if self._greedy:
            return np.array([self._latest], np.int32), np.ones(1, np.float32)
        tokens, probabilities = self._chain.survivors()
        return tokens[probabilities > 0], probabilities[probabilities > 0]

    def foresee(self, ahead: int, tokens: NDArray[np.integer], logits: Logits) -> Logits:
        """As `Foreseeable.foresee`."""
        if not self._draws_itself:
            return logits
        luck = self._params.temperature * gumbel(self._seed, self._place + ahead, 0, tokens)
        # No luck helps a token that min-p would drop.
        unlikely = np.exp(logits - logits.max()) < self._params.min_p
        return (logits + np.where(unlikely, luck.min(), luck)).astype(np.float32)

    def accept(self, token: int) -> None:
        self._place, self._attempt = self._place + 1, 0
        if self._learns:
            self._chain.accept(token)
            self._recent.append(token)

    def _draw(self) -> int:
        """In place of the chain's own draw, which no drafter could foresee."""
        tokens, probabilities = self.distribution()
        self._attempt += 1
        if len(tokens) < 2:
            return self._latest
        return int(
            tokens[(np.log(probabilities) + gumbel(self._seed, self._place, self._attempt - 1, tokens)).argmax()]
        )

    def _candidates(self, scores: Logits) -> Tokens:
        """In the order of their ids. They include all that the chain could choose, and none that is banned."""
        if self._argmax:
            best = scores.argmax()
            _check_finite(scores[best])
            return np.array([best] if scores[best] >= _LOWEST else [], np.intp)
        if not self._recent:
            return _leading(scores, self._top_k)
        recent = np.unique(np.array(self._recent, np.intp))
        known = self._top_k and len(self._recent) < _GROUPS
        return np.union1d(
            _leading(scores, self._top_k + len(recent) if known else 0), recent[scores[recent] >= _LOWEST]
        )

    def _with_bias(self, logits: Logits) -> Logits:
        if not len(self._biased):
            return logits
        biased = logits.copy()
        biased[self._biased] += self._biases
        return biased


def _leading(scores: Logits, k: int) -> Tokens:
    """The best k tokens and few others, or with 0 all. One sweep over a vocabulary is far quicker than sorting it."""
    if not 0 < k <= _GROUPS <= len(scores):
        _check_finite(scores.max())
        return np.flatnonzero(scores >= _LOWEST)
    whole = len(scores) // _GROUPS * _GROUPS
    grid, rest = scores[:whole].reshape(-1, _GROUPS), scores[whole:]
    maxima = grid.max(axis=0)
    _check_finite(rest.max(initial=maxima.max()))
    floor = max(float(np.partition(maxima, -k)[-k]), _LOWEST)
    groups = np.flatnonzero(maxima >= floor)
    rows, columns = np.nonzero(grid[:, groups] >= floor)
    return np.concatenate([rows * _GROUPS + groups[columns], whole + np.flatnonzero(rest >= floor)])


def _check_finite(best: float) -> None:
    if not best < math.inf:
        raise EvaluationError("The model's logits are not numbers: its file or its KV cache type may be at fault.")


class SamplingDecoder:
    """A `Decoder` that samples until an end token ("stop") or `max_tokens` ("length")."""

    def __init__(
        self, vocabulary: Vocabulary, params: SamplingParams, prompt: Sequence[int] = (), max_tokens: int | None = None
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}.")
        self._sampler = Sampler(vocabulary, params, prompt)
        self.foresee = self._sampler.foresee
        self._end_tokens = vocabulary.end_tokens
        self._remaining = max_tokens

    def pick(self, logits: Logits) -> int:
        return self._sampler.sample(logits)

    def accept(self, token: int) -> str | None:
        self._sampler.accept(token)
        if self._remaining is not None:
            self._remaining -= 1
        if token in self._end_tokens:
            return "stop"
        return "length" if self._remaining == 0 else None

    def remaining(self) -> int | None:
        return self._remaining

    def forced(self) -> list[int]:
        return []

    def allowed(self, draft: Sequence[int]) -> int:
        return len(draft)
