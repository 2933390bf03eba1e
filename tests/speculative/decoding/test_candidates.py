"""The chain sees only a few tokens of a large vocabulary, and draws what it would draw from all."""

import numpy as np
import pytest

from speculative import Sampler, SamplingParams, Vocabulary
from speculative.errors import EvaluationError
from speculative.llama.samplers import SamplerChain


@pytest.fixture(scope="module")
def vocabulary(smollm):
    return Vocabulary.load(smollm)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"presence_penalty": 1.5, "top_k": 3},
        {"presence_penalty": -9.0, "top_k": 3},
        {"repeat_penalty": 1.8, "temperature": 0},
        {"frequency_penalty": 2.0, "repeat_last_n": 2000, "top_k": 5},
        {"dry_multiplier": 5.0, "dry_allowed_length": 1, "top_k": 2},
    ],
    ids=str,
)
def test_the_draws_are_those_from_the_whole_vocabulary(vocabulary, settings):
    rng, params = np.random.default_rng(0), SamplingParams(seed=1, **settings).within(4096)
    prompt = rng.integers(0, vocabulary.size, 1000).tolist()
    sampler, whole = Sampler(vocabulary, params, prompt), SamplerChain(vocabulary, params)
    for token in prompt:
        whole.accept(token)
    usual = 2 * rng.standard_normal(vocabulary.size, np.float32)
    for _ in range(60):
        logits = usual + rng.standard_normal(vocabulary.size, np.float32) / 4
        token = sampler.sample(logits)
        drawn = whole.sample(np.arange(vocabulary.size), logits)
        expected = {drawn: 1} if params.greedy else {t: p for t, p in zip(*whole.survivors(), strict=True) if p}
        assert dict(zip(*sampler.distribution(), strict=True)) == pytest.approx(expected, rel=1e-4)
        assert token in expected
        sampler.accept(token)
        whole.accept(token)


@pytest.mark.parametrize("token", [0, 20_000, -1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_logit_that_is_no_number_is_found_anywhere(vocabulary, token, value):
    logits = np.zeros(vocabulary.size - 3, np.float32)
    logits[token] = value
    with pytest.raises(EvaluationError, match="not numbers"):
        Sampler(vocabulary, SamplingParams()).sample(logits)


def test_the_infill_sampler_ends_a_text_that_is_unsure_unless_a_mask_forbids_that(vocabulary):
    logits = np.full(vocabulary.size, -30, np.float32)
    logits[5000:5040] = 0
    sampler = Sampler(vocabulary, SamplingParams(samplers=("top_k", "infill")))
    assert sampler.sample(logits) in vocabulary.end_tokens
    assert sampler.sample(logits, logits == 0) == 5000
    assert "infill" not in SamplingParams(samplers=("infill", "top_k")).chain
