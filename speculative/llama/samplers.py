"""llama.cpp's native sampler chain, in llama-server's order."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from speculative.decoder import Logits
from speculative.errors import EvaluationError
from speculative.llama.vocabulary import Vocabulary
from speculative.sampling_params import SamplingParams

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_DRY_BREAKERS = (b"\n", b":", b'"', b"*")
# llama.cpp reads this seed as "choose one at random".
_RANDOM_SEED = 0xFFFFFFFF


class SamplerChain:
    def __init__(self, vocabulary: Vocabulary, params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)
        for sampler in _samplers(vocabulary, params):
            llama_cpp.llama_sampler_chain_add(self._chain, sampler)

    def sample(self, tokens: NDArray[np.intp], logits: Logits) -> int:
        """Choose among these candidates, of which there must be one at least."""
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["id"], candidates["logit"] = tokens, logits
        data = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(candidates), -1, False)
        reference: Any = ctypes.byref(array)
        llama_cpp.llama_sampler_apply(self._chain, reference)
        if not 0 <= array.selected < array.size:
            raise EvaluationError("The sampler chose no token.")
        return int(array.data[array.selected].id)

    def accept(self, token: int) -> None:
        self._vocabulary.check((token,))
        llama_cpp.llama_sampler_accept(self._chain, token)


def _samplers(vocabulary: Vocabulary, p: SamplingParams) -> Iterator[Any]:
    seed = _RANDOM_SEED if p.seed in (None, -1) else (p.seed or 0) % _RANDOM_SEED
    if p.penalises:
        yield llama_cpp.llama_sampler_init_penalties(
            vocabulary.size, p.repeat_window, p.repeat_penalty, p.frequency_penalty, p.presence_penalty
        )
    if p.dry_multiplier:
        breakers: Any = (ctypes.c_char_p * len(_DRY_BREAKERS))(*_DRY_BREAKERS)
        yield llama_cpp.llama_sampler_init_dry(
            vocabulary.handle, p.dry_multiplier, p.dry_base, p.dry_allowed_length, p.dry_window, breakers, len(breakers)
        )
    if p.greedy:
        yield llama_cpp.llama_sampler_init_greedy()
        return
    yield llama_cpp.llama_sampler_init_top_n_sigma(p.top_n_sigma)
    yield llama_cpp.llama_sampler_init_top_k(min(max(p.top_k, 0), vocabulary.size))
    yield llama_cpp.llama_sampler_init_typical(p.typical_p, 1)
    yield llama_cpp.llama_sampler_init_top_p(p.top_p, 1)
    yield llama_cpp.llama_sampler_init_min_p(p.min_p, 1)
    yield llama_cpp.llama_sampler_init_xtc(p.xtc_probability, p.xtc_threshold, 1, seed)
    yield llama_cpp.llama_sampler_init_temp(p.temperature)
    yield llama_cpp.llama_sampler_init_dist(seed)
