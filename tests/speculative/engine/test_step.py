"""What a step promises at the edges: endings, full memory, faults and bad arguments."""

import numpy as np
import pytest

from speculative import DraftHints, InputError, SamplingDecoder, Sequence, Work
from speculative.drafters.base import Drafter, Guess
from speculative.engine.passes import Lane, into_passes
from speculative.target import Rows, Traits
from tests.support.drafters import Oracle, Recorder, erratic_oracle, with_drafters
from tests.support.engines import GREEDY, begin, complete, finish, load, random_prompt, reply

PROMPT = random_prompt(40)


def perfect(path, prompt, count, length=8, **settings):
    """An engine whose drafts are always right, and the plain run's reply."""
    expected = complete(load(path, spec_type="none", **settings), prompt, count)
    return with_drafters(path, Oracle([prompt + expected], lambda _: length, lambda _: length), **settings), expected


class StopAfter(SamplingDecoder):
    """Stops without warning, as at a stop string."""

    def __init__(self, engine, count):
        super().__init__(engine.vocabulary, GREEDY)
        self.left = count

    def accept(self, token):
        self.left -= 1
        return None if self.left else "stop"


def test_a_right_draft_gives_all_its_tokens_and_one_more_in_one_pass(models):
    engine, expected = perfect(models / "llama.gguf", PROMPT, 19)
    sequence = engine.open()
    begin(engine, sequence, PROMPT, 19)

    outcomes = finish(engine, sequence)

    assert [list(outcome.tokens) for outcome in outcomes] == [expected[:1], expected[1:10], expected[10:]]
    assert outcomes[1].sources == ("oracle",) * 8 + ("sampled",)
    assert [outcome.finish for outcome in outcomes] == [None, None, "length"]
    assert sequence.counts.drafted == sequence.counts.accepted == {"oracle": 16}


def test_a_prompt_is_read_in_chunks_of_the_row_budget(models):
    engine = load(models / "llama.gguf", spec_type="none")
    sequence = engine.open()
    begin(engine, sequence, PROMPT, 1)

    outcomes = finish(engine, sequence, max_rows=16)

    assert [(outcome.prompt_rows, len(outcome.tokens)) for outcome in outcomes] == [(16, 0), (16, 0), (8, 1)]


def test_a_replay_carries_no_draft_and_is_not_counted_as_one(models):
    path = models / "qwen35.gguf"
    expected = complete(load(path, spec_type="none"), PROMPT, 9)
    engine = with_drafters(path, Oracle([PROMPT + expected], lambda _: 3, lambda _: 2), n_rs_seq=0)
    sequence = engine.open()
    begin(engine, sequence, PROMPT, 9)

    outcomes = finish(engine, sequence)

    assert [len(outcome.tokens) for outcome in outcomes] == [1, 3, 1, 3, 1]
    assert (sequence.counts.drafted, sequence.counts.accepted) == ({"oracle": 6}, {"oracle": 4})
    assert (engine.totals.replayed, engine.totals.rollbacks) == (6, {"checkpoint": 2})


def test_every_round_commits_a_token_even_if_logits_vary_from_pass_to_pass(models):
    class Noisy:
        def __init__(self, target):
            self.target, self.rng = target, np.random.default_rng(0)

        def __getattr__(self, name):
            return getattr(self.target, name)

        def evaluate(self, spans):
            return [Rows(r.logits + self.rng.normal(0, 3, r.logits.shape)) for r in self.target.evaluate(spans)]

    class Constant(Drafter):
        name = "constant"

        def propose(self, sequence, limit):
            return [Guess(97, "any", 0.5)] * 4

    engine = with_drafters(models / "qwen35.gguf", Constant(), wrap_target=Noisy, n_rs_seq=0)
    sequence, decoder = engine.open(), Recorder(engine, 60)
    engine.begin(sequence, PROMPT, decoder)

    outcomes = finish(engine, sequence)

    assert all(outcome.tokens for outcome in outcomes)
    assert [token for outcome in outcomes for token in outcome.tokens] == reply(sequence)
    assert len(decoder.rows) == 60


@pytest.mark.parametrize(("target", "depth"), [("llama", 0), ("qwen35", 0), ("qwen35", 8), ("gemma3", 0)])
@pytest.mark.parametrize("count", [11, 14, 18, 19])
def test_after_a_stop_inside_a_draft_the_next_turn_reuses_what_was_emitted(models, target, depth, count):
    path = models / f"{target}.gguf"
    engine, expected = perfect(path, PROMPT, 40, n_rs_seq=depth)
    sequence = engine.open()
    engine.begin(sequence, PROMPT, StopAfter(engine, count))
    finish(engine, sequence)
    assert reply(sequence) == expected[:count]
    next_turn = PROMPT + expected[:count] + random_prompt(10, seed=1)

    reused = begin(engine, sequence, next_turn, 30)
    finish(engine, sequence)

    replayed = 8 if (target, depth) == ("qwen35", 0) else 1
    assert len(PROMPT) + count - replayed <= reused <= len(PROMPT) + count
    assert reply(sequence) == complete(load(path, spec_type="none"), next_turn, 30)


def test_an_end_token_inside_a_draft_ends_the_reply(models):
    engine, expected = perfect(models / "qwen35-eos.gguf", PROMPT, 400, n_rs_seq=8)
    sequence = engine.open()
    begin(engine, sequence, PROMPT, 400)

    assert finish(engine, sequence)[-1].finish == "stop"
    assert reply(sequence) == expected
    assert expected[-1] == engine.vocabulary.eos
    assert sequence.evaluated <= len(sequence.tokens)


@pytest.mark.parametrize("target", ["llama", "qwen35"])
def test_the_end_of_the_context_or_the_limit_comes_as_in_a_plain_run(models, target):
    path, settings = models / f"{target}.gguf", {"ctx_size": 256, "parallel": 1, "n_rs_seq": 3}
    without = load(path, spec_type="none", **settings)
    texts = []
    engine = with_drafters(path, Oracle(texts, lambda _: 16, lambda _: 16), **settings)
    sequence = engine.open()
    for distance in range(1, 20):
        for prompt, limit in ((random_prompt(256 - distance), None), (PROMPT, distance)):
            expected = complete(without, prompt, limit)
            texts[:] = [prompt + expected]
            begin(engine, sequence, prompt, limit)

            assert finish(engine, sequence)[-1].finish == "length"
            assert (reply(sequence), len(expected)) == (expected, distance)


@pytest.mark.parametrize(("target", "depth"), [("llama", 0), ("qwen35", 0), ("qwen35", 7)])
def test_a_full_context_shortens_drafts_and_then_starves_without_loss(models, target, depth):
    path, prompts = models / f"{target}.gguf", [random_prompt(100, seed) for seed in (1, 2)]
    expected = [complete(load(path, spec_type="none"), prompt, 80) for prompt in prompts]
    texts = [prompt + tokens for prompt, tokens in zip(prompts, expected, strict=True)]
    engine = with_drafters(path, erratic_oracle(texts, 12), ctx_size=256, n_rs_seq=depth)
    first, second = engine.open(), engine.open()
    begin(engine, first, prompts[0], 80)
    begin(engine, second, prompts[1], 80)

    while not all(outcome.starved for outcome in engine.step([Work(first, 128), Work(second, 128)])):
        pass
    assert engine.free_cells < min(first.backlog, second.backlog)

    parked, tokens, decoder = engine.save(second), list(second.tokens), second.decoder
    engine.clear(second)
    finish(engine, first)
    assert reply(first) == expected[0]
    assert not engine.restore(second, parked)
    engine.clear(first)
    assert engine.restore(second, parked)
    assert engine.begin(second, tokens, decoder) == len(parked.tokens)
    finish(engine, second)
    assert second.tokens == texts[1]


def test_a_failing_decoder_ends_only_its_own_request(models):
    class Failing(Recorder):
        def accept(self, token):
            if len(self.rows) == 5:
                raise RuntimeError("broken grammar")

    engine, expected = perfect(models / "qwen35.gguf", PROMPT, 30, n_rs_seq=8)
    good, bad = engine.open(), engine.open()
    begin(engine, good, PROMPT, 30)
    engine.begin(bad, PROMPT, Failing(engine, 30))

    for _ in range(2):
        outcomes = engine.step([Work(good, 64), Work(bad, 64)])
    finish(engine, good)

    assert (outcomes[0].error, str(outcomes[1].error)) == (None, "broken grammar")
    assert (reply(good), reply(bad), bad.decoder) == (expected, expected[:4], None)
    begin(engine, bad, PROMPT + expected[:6], 24)
    finish(engine, bad)
    assert reply(bad) == expected[6:]


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: [Guess(10**6, "any", 1)], lambda: [Guess(-1, "any", 1)]])
def test_a_failing_drafter_is_turned_off_and_the_request_goes_on(models, fault):
    class Broken(Drafter):
        name = "broken"

        def propose(self, sequence, limit):
            return fault()

    path = models / "llama.gguf"
    engine = with_drafters(path, Broken())

    assert complete(engine, PROMPT, 20) == complete(with_drafters(path), PROMPT, 20)
    assert engine.totals.drafter_faults == {"broken": 1}


def test_a_request_can_turn_drafts_off(models):
    engine, expected = perfect(models / "llama.gguf", PROMPT, 20)

    assert complete(engine, PROMPT, 20, hints=DraftHints(enabled=False)) == expected
    assert engine.totals.drafts == 0


@pytest.mark.parametrize(
    ("prompt", "cause"), [([], "empty"), ([1, 260], "260"), ([-1, 1], "-1"), ([1] * 256, "256 tokens")]
)
def test_a_bad_prompt_is_refused_and_the_sequence_keeps_its_memory(models, prompt, cause):
    engine = load(models / "llama.gguf", ctx_size=256)
    sequence = engine.open()
    begin(engine, sequence, PROMPT, 5)
    finish(engine, sequence)

    with pytest.raises(InputError, match=cause):
        engine.begin(sequence, prompt, Recorder(engine, 5))
    assert engine.reusable(sequence, PROMPT) == len(PROMPT) - 1


def test_misused_sequences_are_refused(models):
    engine = load(models / "llama.gguf", parallel=1)
    sequence = engine.open()
    with pytest.raises(InputError, match="are open"):
        engine.open()
    with pytest.raises(InputError, match="has begun"):
        engine.step([Work(sequence, 1)])
    begin(engine, sequence, PROMPT, 5)
    with pytest.raises(InputError, match="only once"):
        engine.step([Work(sequence, 1)] * 2)
    engine.release(sequence)
    with pytest.raises(InputError, match="not open"):
        engine.save(sequence)


def test_a_target_that_cannot_share_a_pass_gets_one_for_each_sequence():
    lanes = [Lane(Sequence(number, [1]), 1) for number in range(3)]

    counts = [len(into_passes(lanes, Traits(256, 64, 64, n_seq=3, shares_passes=shares))) for shares in (True, False)]

    assert counts == [1, 3]
