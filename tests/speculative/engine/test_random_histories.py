"""Sequences begin, step, are cancelled, rewound, saved and forked at random. Every row must be a fresh context's."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from speculative import Work
from speculative.drafters.base import Follower
from speculative.prefix import common_prefix
from speculative.target import Span
from tests.support.drafters import Recorder
from tests.support.engines import finish, load, random_prompt
from tests.support.models.caches import CACHES

SLOTS = 4
slots = st.integers(0, SLOTS - 1)
DRAFTERS = {"spec_policy": "fixed", "spec_ngram_mod_n_match": 2, "spec_ngram_mod_n_min": 2, "spec_ngram_mod_n_max": 5}


class Histories(RuleBasedStateMachine):
    def __init__(self, engine, fresh):
        super().__init__()
        self.engine, self.fresh = engine, fresh
        self.sequences = [engine.open() for _ in range(SLOTS)]
        self.snapshots = []
        for slot in range(SLOTS):
            self.begin(slot, slot, 0, 20 + slot, slot)

    def teardown(self):
        for sequence in self.sequences:
            self.engine.release(sequence)

    @rule(slot=slots, like=slots, cut=st.integers(0, 40), new=st.integers(1, 30), seed=st.integers(0, 9))
    def begin(self, slot, like, cut, new, seed):
        sequence, history = self.sequences[slot], self.sequences[like].tokens[:300]
        prompt = history[: max(0, len(history) - cut)] + random_prompt(new, seed)
        shared = common_prefix(sequence.tokens, prompt)
        promised = self.engine.reusable(sequence, prompt)

        assert self.engine.begin(sequence, prompt, Recorder(self.engine, 60)) == promised <= shared

    @rule(budgets=st.dictionaries(slots, st.sampled_from([1, 3, 4, 4, 8, 64]), min_size=2), times=st.integers(1, 6))
    def step(self, budgets, times):
        rows = {}
        for _ in range(times):
            work = [Work(self.sequences[slot], most) for slot, most in budgets.items() if self.sequences[slot].decoder]
            rows.update({item.sequence: item.sequence.decoder.rows for item in work})
            assert not any(outcome.error or outcome.starved for outcome in self.engine.step(work))
        for sequence, seen in rows.items():
            if seen:
                (expected,) = self.fresh.evaluate([Span(0, 0, sequence.tokens[:-1], len(seen))])
                np.testing.assert_allclose(seen, expected.logits, atol=0.003)
                self.fresh.trim(0, 0)

    @rule(slot=slots)
    def cancel(self, slot):
        self.engine.end(self.sequences[slot])

    @rule(slot=slots)
    def checkpoint(self, slot):
        self.engine.checkpoint(self.sequences[slot])

    @rule(slot=slots)
    def save(self, slot):
        self.snapshots.append(self.engine.save(self.sequences[slot]))

    @precondition(lambda self: self.snapshots)
    @rule(slot=slots, which=st.integers(0, 9), cut=st.sampled_from([0, 0, 1, 9]))
    def restore(self, slot, which, cut):
        assert self.engine.restore(self.sequences[slot], self.snapshots[which % len(self.snapshots)])
        self.begin(slot, slot, cut, 2, which)

    @rule(source=slots, distance=st.integers(1, SLOTS - 1), cut=st.sampled_from([0, 0, 1, 9]))
    def fork(self, source, distance, cut):
        slot = (source + distance) % SLOTS
        assert self.engine.fork(self.sequences[source], self.sequences[slot])
        self.begin(slot, slot, cut, 1, distance)

    @invariant()
    def every_context_stands_where_it_is_recorded(self):
        for sequence in self.sequences:
            assert self.engine._target.length(sequence.id) == sequence.evaluated <= len(sequence.tokens)
            for drafter in self.engine._model_drafters:
                if isinstance(drafter, Follower):
                    assert drafter.in_step(sequence.id, sequence.evaluated)
                else:
                    assert drafter._context.length(sequence.id) == len(drafter._windows[sequence.id].held)
            assert all(checkpoint.length <= sequence.evaluated for checkpoint in sequence.checkpoints)
        assert not self.engine.totals.drafter_faults


@pytest.mark.parametrize(
    ("target", "drafters", "draft_model", "depth", "unified"),
    [
        ("qwen35", "ngram-mod", None, 7, True),
        ("qwen35", "ngram-mod,draft-mtp", None, 3, True),
        ("qwen35", "ngram-mod,draft-mtp", None, 3, False),
        ("qwen35", "lookup,draft-simple", "llama", 0, True),
        ("llama", "ngram-mod,draft-simple", "qwen35", 0, True),
        ("llama", "lookup", None, 0, True),
        ("gemma3", "ngram-mod", None, 0, False),
        ("gemma4", "ngram-mod,draft-mtp", "gemma4-assistant", 0, True),
        ("mamba2", "ngram-mod", None, 0, True),
    ],
)
def test_any_history_gives_the_logits_of_a_fresh_context(models, target, drafters, draft_model, depth, unified):
    path, draft = models / f"{target}.gguf", draft_model and models / f"{draft_model}.gguf"
    sizes = {"parallel": SLOTS, "kv_unified": unified, "n_rs_seq": depth, "ubatch_size": 32}
    engine = load(path, spec_type=drafters, spec_draft_model=draft, **sizes, **DRAFTERS)
    fresh = load(path, spec_type="none", parallel=1)._target

    run_state_machine_as_test(lambda: Histories(engine, fresh), settings=settings(max_examples=12))

    assert engine.totals.rollbacks


@pytest.mark.parametrize("name", CACHES)
def test_a_fork_has_the_logits_of_its_source_in_every_form_of_cache(tmp_path, name):
    CACHES[name](tmp_path / "model.gguf")
    engine, prompt = load(tmp_path / "model.gguf", spec_type="none", ctx_size=512), random_prompt(150)
    (source, own), (fork, forked) = ((engine.open(), Recorder(engine, 5, prompt)) for _ in range(2))
    engine.begin(source, prompt, own)
    engine.step([Work(source, 140)])

    assert engine.fork(source, fork)
    assert engine.begin(fork, prompt, forked) == 140
    finish(engine, source)
    finish(engine, fork)

    np.testing.assert_allclose(forked.rows, own.rows, atol=0.003)
