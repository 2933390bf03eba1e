import math
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speculative import InputError, Sampler, SamplingParams, SpeculativeError, Vocabulary
from speculative.drafters.base import Drafter, Guess
from speculative.llama.samplers import SamplerChain
from speculative.settings.sampler_order import BY_LETTER, DEFAULT_ORDER
from speculative.settings.sampling_params import recommended_sampling
from speculative.target import Span
from tests.support.drafters import with_drafters
from tests.support.engines import GREEDY, begin, complete, finish, random_prompt, reply

UNTRUNCATED = SamplingParams(temperature=1, top_k=0, top_p=1, min_p=0, seed=0)


@pytest.fixture(scope="module")
def vocabulary(models):
    return Vocabulary.load(models / "llama.gguf")


def row(**logits):
    values = np.full(260, -30, np.float32)
    values[[ord(letter) for letter in logits]] = list(logits.values())
    return values


def draws(vocabulary, logits, count=300, **params):
    sampler = Sampler(vocabulary, replace(UNTRUNCATED, **params))
    return "".join(sorted({chr(sampler.sample(logits)) for _ in range(count)}))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, "abcd"),
        ({"temperature": 0}, "a"),
        ({"temperature": 1e-40}, "a"),
        ({"top_k": 2}, "ab"),
        ({"top_k": 10**12}, "abcd"),
        ({"top_p": 0.85}, "abc"),
        ({"top_p": 0}, "a"),
        ({"min_p": 0.6}, "ab"),
        ({"logit_bias": {97: -math.inf, 99: -1e300}}, "bd"),
        ({"logit_bias": {100: 100}}, "d"),
        ({"top_p": 0, "min_keep": 3}, "abc"),
        ({"min_p": 0.6, "temperature": 0.3}, "ab"),
        ({"min_p": 0.6, "temperature": 0.3, "samplers": ("temperature", "min_p")}, "a"),
        ({"top_k": 1, "temperature": 0, "samplers": ("min_p",)}, "abcd"),
        ({"temperature": 0, "top_k": 2, "dynatemp_range": 1}, "ab"),
        ({"top_k": 1, "mirostat": 1}, "abcd"),
        ({"top_k": 1, "mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0}, "ab"),
        ({"temperature": 0, "mirostat": 2, "dynatemp_range": 1}, "a"),
    ],
)
def test_each_setting_leaves_the_tokens_it_should(vocabulary, params, expected):
    logits = row(a=math.log(0.4), b=math.log(0.3), c=math.log(0.2), d=math.log(0.1))
    assert draws(vocabulary, logits, **params) == expected


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"presence_penalty": 1.5}, "b"),
        ({"presence_penalty": 0.6}, "a"),
        ({"frequency_penalty": 0.6}, "b"),
        ({"repeat_penalty": 1.5}, "b"),
        ({"repeat_penalty": 1.5, "repeat_last_n": 1}, "a"),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, "b"),
    ],
)
def test_penalties_count_the_prompt_and_the_accepted_tokens(vocabulary, params, expected):
    sampler = Sampler(vocabulary, replace(GREEDY, **params), prompt=[97])
    sampler.accept(97)
    sampler.accept(99)
    assert chr(sampler.sample(row(a=5, b=4))) == expected


@pytest.mark.parametrize(("breakers", "expected"), [((), "b"), (("y",), "a"), (("", "q", "q"), "b")])
def test_a_breaker_ends_the_run_that_dry_penalises(vocabulary, breakers, expected):
    params = replace(GREEDY, dry_multiplier=5, dry_sequence_breakers=breakers)
    assert chr(Sampler(vocabulary, params, prompt=list(b"xyza-xyz")).sample(row(a=5, b=4))) == expected


@pytest.mark.parametrize("target", [0.15, 0.3])
def test_adaptive_p_holds_the_mean_probability_at_its_target(vocabulary, target):
    chances = {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}
    params = replace(UNTRUNCATED, min_p=0.01, samplers=("min_p", "adaptive_p"), adaptive_target=target)
    sampler, logits = Sampler(vocabulary, params), row(**{letter: math.log(p) for letter, p in chances.items()})
    drawn = []
    for _ in range(3000):
        sampler.accept(token := sampler.sample(logits))
        drawn.append(chances[chr(token)])
    assert np.mean(drawn) == pytest.approx(target, abs=0.04)


@pytest.mark.parametrize("name", ["dry", "penalties"])
def test_a_sampler_with_a_history_cannot_be_repeated(name):
    with pytest.raises(InputError, match=f"{name} only once"):
        SamplingParams(samplers=(name, "top_k", name))


@pytest.mark.parametrize(("last_n", "window"), [(-1, 512), (10**9, 512), (64, 64), (0, 0)])
def test_windows_are_no_longer_than_the_context(last_n, window):
    params = SamplingParams(repeat_penalty=2, repeat_last_n=last_n, dry_multiplier=1, dry_penalty_last_n=last_n)
    assert params.within(512).repeat_window == params.within(512).dry_window == window


def _once_if_costly(names):
    return tuple(name for at, name in enumerate(names) if name not in ("dry", "penalties") or name not in names[:at])


EXTREMES = st.sampled_from([0, 1e-30, 1e-7, 0.5, 1, 1e6])
SIGNED = EXTREMES | EXTREMES.map(lambda value: -value)
SHARES = st.sampled_from([0, 1e-30, 0.3, 1])
ANY_PARAMS = st.fixed_dictionaries(
    {"samplers": st.lists(st.sampled_from(list(BY_LETTER.values())), max_size=12).map(_once_if_costly)},
    optional={
        **dict.fromkeys(("temperature", "dynatemp_range", "top_n_sigma", "presence_penalty"), SIGNED),
        **dict.fromkeys(("mirostat_tau", "mirostat_eta", "adaptive_target", "adaptive_decay"), SIGNED),
        **dict.fromkeys(("dynatemp_exponent", "dry_multiplier", "dry_base"), EXTREMES),
        **dict.fromkeys(("top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"), SHARES),
        **dict.fromkeys(("top_k", "min_keep"), st.sampled_from([-1, 0, 1, 3, 10**20])),
        "mirostat": st.integers(0, 2),
        "dry_sequence_breakers": st.lists(st.text("a\0é🦊\ud800", max_size=50), max_size=3).map(tuple),
    },
)


@settings(max_examples=300)
@given(ANY_PARAMS, st.sampled_from([1, 2, 260]))
def test_any_chain_picks_an_allowed_token(vocabulary, params, allowed):
    sampler, rng = Sampler(vocabulary, SamplingParams(seed=0, **params), [0, 1] * 20), np.random.default_rng(0)
    for spread in (0, 1, 30) * 3:
        token = sampler.sample(rng.normal(0, spread, 260).astype(np.float32), np.arange(260) < allowed)
        assert 0 <= token < allowed
        sampler.accept(token)


def test_a_mask_overrules_a_ban_that_would_leave_nothing(vocabulary):
    sampler, logits = Sampler(vocabulary, replace(GREEDY, ignore_eos=True)), row(a=1, b=0)
    logits[vocabulary.eos] = 9
    only = lambda token: np.arange(260) == token  # noqa: E731

    assert [sampler.sample(logits, mask) for mask in (None, only(98), only(vocabulary.eos))] == [97, 98, vocabulary.eos]


@pytest.mark.parametrize("order", [DEFAULT_ORDER, ("top_p", "top_k"), ("temperature",)])
def test_handing_the_chain_only_the_leaders_changes_no_draw(smollm, order):
    vocabulary, rng = Vocabulary.load(smollm), np.random.default_rng(0)
    params = SamplingParams(seed=3, min_p=0, top_p=0.5, samplers=order)
    sampler, chain = Sampler(vocabulary, params), SamplerChain(vocabulary, params)
    for logits in rng.normal(0, 2, (50, vocabulary.size)).astype(np.float32):
        sampler.sample(logits)
        chain.sample(np.arange(vocabulary.size), logits)
        assert dict(zip(*sampler.distribution(), strict=True)) == pytest.approx(
            dict(zip(*chain.survivors(), strict=True)), rel=1e-4
        )


def test_draws_are_independent_from_place_to_place_and_from_try_to_try(vocabulary):
    logits, sampler, runs = row(a=1, b=0.5, c=0), Sampler(vocabulary, UNTRUNCATED), 3000
    chances = dict(zip(b"abc", np.exp([1, 0.5, 0]) / np.exp([1, 0.5, 0]).sum(), strict=True))
    seen, before = Counter(), sampler.sample(logits)
    for _ in range(runs):
        sampler.accept(before)
        first, second = sampler.sample(logits), sampler.sample(logits)
        seen[before, first, second] += 1
        before = first
    expected = {cell: runs * math.prod(map(chances.get, cell)) for cell in product(b"abc", repeat=3)}
    assert sum((seen[cell] - count) ** 2 / count for cell, count in expected.items()) < 26 + 4 * math.sqrt(2 * 26)


def test_a_drafter_with_the_targets_own_logits_foresees_every_draw(vocabulary):
    logits, tokens = row(a=1, b=0.8, c=0.5, d=-3), np.array(list(b"abcd"))
    sampler = Sampler(vocabulary, replace(UNTRUNCATED, temperature=0.7, min_p=0.05))
    foreseen, drawn = [tokens[sampler.foresee(ahead, tokens, logits[tokens]).argmax()] for ahead in range(300)], []
    for _ in foreseen:
        drawn.append(sampler.sample(logits))
        sampler.accept(drawn[-1])
    assert foreseen == drawn
    assert set(drawn) == set(b"abc")


@pytest.mark.parametrize(
    "bad", [{"temperature": math.nan}, {"top_p": 1.5}, {"repeat_penalty": 0}, {"logit_bias": {1: math.nan}}]
)
def test_a_value_out_of_range_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        SamplingParams(**bad)


def test_what_would_abort_llama_cpp_is_an_error(vocabulary):
    with pytest.raises(InputError, match="260"):
        Sampler(vocabulary, SamplingParams(logit_bias={260: 1}))
    with pytest.raises(InputError, match="banned"):
        Sampler(vocabulary, SamplingParams(logit_bias=dict.fromkeys(range(260), -math.inf))).sample(row(a=1))
    with pytest.raises(SpeculativeError, match="not numbers"):
        Sampler(vocabulary, SamplingParams()).sample(row(a=math.nan))


def test_a_models_recommended_values_replace_the_defaults_unless_they_are_wrong():
    metadata = {"general.sampling.temp": "0.600000", "general.sampling.top_k": "20", "general.sampling.top_p": "7"}
    assert recommended_sampling(metadata) == SamplingParams(temperature=0.6, top_k=20)
    metadata = {"general.sampling.sequence": "top_k;unheard_of;temp", "general.sampling.mirostat": "2"}
    assert recommended_sampling(metadata) == SamplingParams(samplers=("top_k", "temperature"), mirostat=2)


class Fixed(Drafter):
    name = "fixed"

    def __init__(self, draft):
        self.draft = draft

    def propose(self, sequence, limit):
        return [Guess(token, "any", 0.5) for token in self.draft[len(sequence.tokens) - sequence.prompt_length :]]


@pytest.mark.parametrize("good", [True, False])
def test_sampled_output_has_the_targets_distribution_whatever_the_drafter(models, good):
    """Pearson's test of two-token replies against probabilities that are computed from the logits alone."""
    path, prompt, temperature, runs = models / "llama.gguf", random_prompt(12), 1.4, 2000
    plain = with_drafters(path, parallel=1)

    def probabilities(tokens):
        (rows,) = plain._target.evaluate([Span(0, 0, tokens, 1)])
        weights = np.exp(rows.logits[0].astype(np.float64) / temperature)
        plain._target.trim(0, 0)
        return weights / weights.sum()

    first = probabilities(prompt)
    joint = np.array([chance * probabilities([*prompt, token]) for token, chance in enumerate(first)])
    likeliest = complete(plain, prompt, 2)
    engine = with_drafters(path, Fixed(likeliest if good else np.argsort(first)[-3:-1].tolist()), parallel=1)
    sequence, seen = engine.open(), Counter()
    for seed in range(runs):
        # All but the prompt's last token is cached, so the first row already carries a draft.
        begin(engine, sequence, prompt, 3, replace(UNTRUNCATED, temperature=temperature, seed=seed, ignore_eos=True))
        finish(engine, sequence)
        seen[tuple(reply(sequence)[:2])] += 1

    cells = [tuple(cell) for cell in np.argwhere(joint * runs >= 5).tolist()]
    observed, expected = [seen[cell] for cell in cells], [joint[cell] * runs for cell in cells]
    observed, expected = np.array([*observed, runs - sum(observed)]), np.array([*expected, runs - sum(expected)])
    statistic, freedom = ((observed - expected) ** 2 / expected).sum(), len(cells)
    assert freedom > 20
    assert statistic < freedom + 4 * math.sqrt(2 * freedom)
    rate = engine.totals.tokens.accepted["fixed"] / engine.totals.tokens.drafted["fixed"]
    assert rate > 0.4 if good else rate < 0.05
