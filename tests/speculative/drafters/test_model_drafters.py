"""A model drafter's bug leaves the output right, so these tests look at its drafts and positions."""

from unittest.mock import patch

import numpy as np
import pytest

from speculative import LoadError, Work
from speculative.drafters.model_guess import CANDIDATES, unlikely_tokens
from speculative.drafters.mtp import MtpDrafter
from speculative.llama.context import Context
from speculative.target import Span
from tests.support.drafters import Recorder, model_drafter, record_drafts
from tests.support.engines import begin, complete, finish, load, random_prompt, reply
from tests.support.models.architectures import chained_heads

LONG = random_prompt(1150, seed=5)
PAIRS = [
    ("qwen35", "draft-mtp", None),
    ("gemma4", "draft-mtp", "gemma4-assistant"),
    ("qwen35", "draft-simple", "llama"),
    ("llama", "draft-simple", "qwen35"),
    ("qwen35", "draft-simple", "gemma3"),
]


@pytest.fixture
def pair(models):
    def make(target="qwen35", drafter="draft-mtp", draft_model=None, **settings):
        draft = draft_model and models / f"{draft_model}.gguf"
        fixed = {"spec_type": drafter, "spec_policy": "fixed", "spec_draft_model": draft, "n_rs_seq": 3}
        # A small model then sees the whole of every text here, as a fresh context does.
        fixed["spec_draft_window"] = 1024
        return load(models / f"{target}.gguf", **{**fixed, **settings})

    return make


def fresh_draft(engine, history):
    """What a context that has seen nothing else drafts after this history."""
    sequence = engine.open()
    engine.begin(sequence, history[:-1], Recorder(engine, 10, history[-1:]))
    while not sequence.generating:
        engine.step([Work(sequence, sequence.backlog)])
    draft = [guess.token for guess in model_drafter(engine).propose_all({sequence: 3})[sequence]]
    engine.release(sequence)
    return draft


def stale_rounds(rounds, fresh):
    full = [(history, draft) for history, draft in rounds if len(draft) == 3]
    assert len(full) >= 10
    return sum(draft != fresh_draft(fresh, history) for history, draft in full)


@pytest.mark.parametrize("names", PAIRS)
def test_after_a_long_prompt_the_drafts_are_those_of_a_fresh_context(pair, names):
    engine = pair(*names, batch_size=256, ubatch_size=64)
    rounds = record_drafts(model_drafter(engine))

    # MTP's known faults need a prompt of many micro-batches.
    complete(engine, LONG if names[1] == "draft-mtp" else LONG[:300], 45)

    assert stale_rounds(rounds[:12], pair(*names)) == 0
    assert not engine.totals.drafter_faults


@pytest.mark.parametrize("names", PAIRS[:2])
def test_acceptance_has_a_floor_and_does_not_depend_on_the_micro_batch(pair, names):
    counts = []
    for size in (16, 256, 512):
        engine = pair(*names, batch_size=size, ubatch_size=size)
        complete(engine, LONG, 300)
        counts.append((engine.totals.tokens.drafted["draft-mtp"], engine.totals.tokens.accepted["draft-mtp"]))

    assert counts[0] == counts[1] == counts[2]
    drafted, accepted = counts[0]
    assert accepted / drafted > (0.48 if names[0] == "qwen35" else 0.33)


def test_the_head_pairs_each_token_with_the_hidden_row_before_it(pair, monkeypatch):
    """Held against the target's own rows, so a fault that a fresh context would share shows too."""
    engine, fresh, prompt = pair(batch_size=16, ubatch_size=16), pair(), random_prompt(50)
    fed, evaluate = {}, Context.evaluate

    def watched(context, spans, hidden=None, *others):
        if hidden is not None and not spans[0].outputs:
            fed.update(enumerate(zip(spans[0].tokens, hidden.copy(), strict=True), spans[0].start))
        return evaluate(context, spans, hidden, *others)

    monkeypatch.setattr(Context, "evaluate", watched)
    tokens = prompt + complete(engine, prompt, 40)
    (rows,) = fresh._target.evaluate([Span(0, 0, tokens, 0)])

    # The last round's tokens wait for a draft that is never asked for.
    assert [token for _, (token, _) in sorted(fed.items())] == tokens[: len(fed)]
    assert len(fed) >= len(tokens) - 6
    expected = np.concatenate([np.zeros_like(rows.hidden[:1]), rows.hidden[: len(fed) - 1]])
    np.testing.assert_allclose([row for _, (_, row) in sorted(fed.items())], expected, atol=0.003)


@pytest.mark.parametrize("names", PAIRS)
def test_a_model_drafter_stays_in_step_while_lookup_wins(pair, names):
    target, drafter, draft_model = names
    engine = pair(target, f"lookup,{drafter}", draft_model, spec_lookup_p_min=0.6)
    rounds = record_drafts(model_drafter(engine))

    complete(engine, random_prompt(30), 300)

    assert engine.totals.tokens.accepted["lookup"] > 10
    assert stale_rounds(rounds[-15:], pair(*names)) == 0


@pytest.mark.parametrize("names", PAIRS)
@pytest.mark.parametrize("route", ["slot", "snapshot", "fork"])
def test_drafts_are_the_same_after_a_cache_hit(pair, names, route):
    shared = random_prompt(200)
    first, second = shared + random_prompt(40, seed=1), shared + random_prompt(30, seed=2)
    cold, engine = pair(*names), pair(*names)
    expected = complete(cold, second, 80)
    sequence, other = engine.open(), engine.open()
    begin(engine, sequence, first, 20)
    engine.step([Work(sequence, len(shared))])
    engine.checkpoint(sequence)
    finish(engine, sequence)
    if route != "slot":
        assert engine.fork(sequence, other) if route == "fork" else engine.restore(other, engine.save(sequence))
        sequence = other

    assert begin(engine, sequence, second, 80) == len(shared)
    finish(engine, sequence)

    assert (reply(sequence), sequence.counts) == (expected, cold.totals.tokens)
    assert not engine.totals.drafter_faults


def test_an_assistant_needs_no_token_again_after_a_trim_and_no_hidden_rows_of_a_prompt(pair):
    names, first = PAIRS[1], random_prompt(100)
    second = first[:60] + random_prompt(20, seed=1)
    cold, engine = pair(*names), pair(*names, swa_full=True)
    complete(cold, second, 60)
    sequence = engine.open()
    begin(engine, sequence, first, 5)
    finish(engine, sequence)

    assert engine.reusable(sequence, second) == begin(engine, sequence, second, 60) == 60
    finish(engine, sequence)
    assert sequence.counts == cold.totals.tokens
    assert [len(rows.hidden) for rows in engine._target.evaluate([Span(1, 0, first, 0), Span(2, 0, first, 2)])] == [
        0,
        2,
    ]


@pytest.mark.parametrize("names", PAIRS)
@pytest.mark.parametrize("unified", [True, False])
def test_four_sequences_share_each_pass_of_a_drafter_and_get_the_drafts_that_they_get_alone(pair, names, unified):
    engine = pair(*names, parallel=4, kv_unified=unified)
    drafter, sequences = model_drafter(engine), [engine.open() for _ in range(4)]
    for sequence in sequences:
        begin(engine, sequence, random_prompt(30 + sequence.id, sequence.id), 200)
    rounds = record_drafts(drafter)
    for _ in range(4):
        engine.step([Work(sequence, 64) for sequence in reversed(sequences)])

    with patch.object(Context, "evaluate", autospec=True, side_effect=Context.evaluate) as evaluate:
        engine.step([Work(sequence, 64) for sequence in sequences])

    passes = [call.args[1] for call in evaluate.call_args_list if call.args[0] is not engine._target]
    assert [len(spans) for spans in passes if spans[0].outputs] == [4, 4, 4]
    assert stale_rounds(rounds, pair(*names)) == 0
    assert not engine.totals.drafter_faults


@pytest.mark.parametrize("names", PAIRS[:3])
def test_drafts_are_the_same_when_the_device_picks_the_leading_tokens(pair, names):
    plain, picking = pair(*names), pair(*names)
    drafter = model_drafter(picking)
    context = getattr(drafter, "_head", None) or drafter._context
    context.pick_on_device(CANDIDATES)
    drafts = []
    for engine in (plain, picking):
        sequences = [engine.open() for _ in range(2)]
        drafts.append(record_drafts(model_drafter(engine)))
        for sequence in sequences:
            begin(engine, sequence, random_prompt(30, sequence.id), 40)
        finish(engine, *sequences)
    assert context._picks
    assert drafts[0] == drafts[1] != []


def test_each_head_of_a_chain_drafts_its_own_position(tmp_path):
    chained_heads(tmp_path / "chain.gguf", says=b"xyz")
    engine = load(tmp_path / "chain.gguf", spec_type="draft-mtp", spec_policy="fixed", spec_draft_n_max=5)
    rounds = record_drafts(model_drafter(engine))
    complete(engine, random_prompt(50), 12)
    assert {bytes(draft) for _, draft in rounds[:-3]} == {b"xyz"}
    assert not engine.totals.drafter_faults


def test_a_drafter_that_is_out_of_step_is_turned_off_and_the_request_goes_on(pair):
    engine, prompt = pair(), random_prompt(50)
    expected = complete(pair(), prompt, 40)
    sequence = engine.open()
    begin(engine, sequence, prompt, 40)
    engine.step([Work(sequence, 64)])
    model_drafter(engine)._head.trim(sequence.id, sequence.evaluated - 1)

    finish(engine, sequence)

    assert reply(sequence) == expected
    assert (engine.totals.drafter_faults, engine.totals.drafts) == ({"draft-mtp": 1}, 0)
    engine.release(sequence)
    complete(engine, prompt, 40)
    assert engine.totals.drafts > 0


@pytest.mark.parametrize(
    ("names", "method"), [*((names, "propose_all") for names in PAIRS[:4]), *((names, "follow") for names in PAIRS[:2])]
)
def test_a_drafter_that_fails_once_is_back_for_the_next_turn_and_the_cache_is_kept(pair, names, method):
    engine, prompt = pair(*names), random_prompt(30)
    sequence, drafter = engine.open(), model_drafter(engine)
    with patch.object(drafter, method, side_effect=RuntimeError):
        begin(engine, sequence, prompt, 10)
        finish(engine, sequence)
    assert (engine.totals.drafter_faults, engine.totals.drafts) == ({drafter.name: 1}, 0)

    assert begin(engine, sequence, [*sequence.tokens, *random_prompt(10, 1)], 30) == 39
    finish(engine, sequence)

    assert sequence.counts.accepted[drafter.name] > 5
    assert engine.totals.drafter_faults == {drafter.name: 1}


def test_a_lost_carried_row_shows_in_the_drafts(pair, monkeypatch):
    """The comparison with a fresh context can fail."""
    engine, follow = pair(), MtpDrafter.follow
    drafter = model_drafter(engine)

    def forgetful(sequence, start, hidden):
        follow(drafter, sequence, start, hidden)
        drafter._carried[sequence.id] *= 0

    monkeypatch.setattr(drafter, "follow", forgetful)
    rounds = record_drafts(drafter)
    complete(engine, random_prompt(120, seed=5), 100)

    assert stale_rounds(rounds, pair()) > 0


def test_the_flags_bound_a_model_drafters_drafts(pair):
    def lengths(**settings):
        # With its random weights, this draft model is often unsure.
        engine = pair("llama", "draft-simple", "mamba2", spec_draft_n_max=5, **settings)
        rounds = record_drafts(model_drafter(engine))
        complete(engine, random_prompt(30), 80)
        return {len(draft) for _, draft in rounds[:-6]}

    assert lengths() == {5}
    assert lengths(spec_draft_p_min=0.6) >= {0, 1, 2, 3}
    assert {0, 3} <= lengths(spec_draft_p_min=0.6, spec_draft_n_min=3) <= {0, 3, 4, 5}


@pytest.mark.parametrize(
    ("target", "draft_model", "expected"),
    [("qwen35", None, "draft-mtp"), ("gemma4", "gemma4-assistant", "draft-mtp"), ("gemma3", "llama", "draft-simple")],
)
def test_auto_uses_a_head_or_a_draft_model_when_there_is_one(pair, target, draft_model, expected):
    assert model_drafter(pair(target, "auto", draft_model)).name == expected


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("llama", "draft-mtp", None), "needs an MTP head"),
        (("llama", "draft-simple", None), "needs a draft model"),
        (("gemma4", "draft-simple", "gemma4-assistant"), "needs a draft model"),
        (("qwen35", "draft-mtp", "gemma4-assistant"), "was not made for"),
        (("gemma3", "auto", "gemma4-assistant"), "was not made for"),
        (("gemma4-assistant", "auto", None), "cannot generate"),
    ],
)
def test_a_drafter_that_does_not_fit_the_model_is_refused(pair, names, cause):
    with pytest.raises(LoadError, match=cause):
        pair(*names)


@pytest.mark.parametrize(
    ("history", "unlikely"),
    [
        ([*range(100), 50_000, 50_000, 50_000, 90_000, 150_000], range(50_001, 198_976)),
        ([*range(100), *[199_990] * 9], range(25_000, 198_976)),
        ([*range(100), *[150_000] * 3], range(0)),
        ([*[150_000] * 3, *range(128)], range(25_000, 198_976)),
        ([1, 2, 3], range(0)),
    ],
)
def test_a_drafter_leaves_out_the_ids_that_the_text_does_not_reach(history, unlikely):
    assert unlikely_tokens(history, 200_000) == unlikely
