"""A saved state loads whether or not flash attention is on, and into a cache of any float type."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speculative import Work
from speculative.llama.state import convert_state
from tests.support.drafters import Recorder, model_drafter, record_drafts
from tests.support.engines import finish, load, random_prompt
from tests.support.models.caches import CACHES

PROMPT = random_prompt(90)
CHECKPOINT = 50


@pytest.fixture(scope="module")
def engine_of(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    for name, write in CACHES.items():
        write(folder / f"{name}.gguf")

    @functools.cache
    def engine(name, flash, kind, draft=None, spec_type="none", parallel=-1):
        types = dict.fromkeys(("cache_type_k", "cache_type_v", "spec_draft_type_k", "spec_draft_type_v"), kind)
        drafts = {"spec_type": spec_type, "spec_policy": "fixed", "spec_draft_model": draft and models / draft}
        path = (folder if name in CACHES else models) / f"{name}.gguf"
        return load(path, ctx_size=512, flash_attn=flash, parallel=parallel, **types, **drafts)

    return engine


def saved(engine):
    """The prompt's state, with a checkpoint, from a sequence that is not the first."""
    unused, sequence = engine.open(), engine.open()
    engine.begin(sequence, PROMPT, Recorder(engine, 1))
    engine.step([Work(sequence, CHECKPOINT)])
    engine.checkpoint(sequence)
    finish(engine, sequence)
    snapshot = engine.save(sequence)
    engine.release(sequence)
    engine.release(unused)
    return snapshot


def continued(engine, snapshot, kept):
    """The logits of a forced reply to the prompt's first `kept` tokens and one more, none of which is read again."""
    sequence, decoder = engine.open(), Recorder(engine, 12, tokens=random_prompt(12, 1))
    assert engine.restore(sequence, snapshot)
    assert engine.begin(sequence, [*PROMPT[:kept], 10], decoder) >= kept - 1
    finish(engine, sequence)
    engine.release(sequence)
    return np.array(decoder.rows)


@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma3", *CACHES])
@pytest.mark.parametrize(
    ("source", "destination", "tolerance"),
    [
        (("off", "f16"), ("on", "f16"), 0.01),
        (("on", "f16"), ("off", "f16"), 0.01),
        (("off", "bf16"), ("on", "f16"), 0.05),
        (("on", "f16"), ("off", "bf16"), 0.05),
        (("off", "f32"), ("off", "f16"), 0.01),
        (("on", "bf16"), ("on", "f32"), 0.05),
    ],
)
def test_a_state_and_its_checkpoints_give_the_same_logits_in_another_layout(
    engine_of, name, source, destination, tolerance
):
    writer, reader = engine_of(name, *source), engine_of(name, *destination)
    foreign, own = saved(writer), saved(reader)
    for kept in (len(PROMPT), CHECKPOINT):
        np.testing.assert_allclose(continued(reader, foreign, kept), continued(reader, own, kept), atol=tolerance)


@pytest.mark.parametrize("name", ["qwen35", "gemma4", "compressed", "indexed"])
@pytest.mark.parametrize("parallel", [-1, 3])
def test_a_state_comes_back_from_another_layout_with_every_bit(engine_of, name, parallel):
    home, away = engine_of(name, "off", "f16", parallel=parallel), engine_of(name, "on", "f32", parallel=parallel)
    snapshot = original = saved(home)
    for engine in (away, home):
        unused, sequence = engine.open(), engine.open()
        assert engine.restore(sequence, snapshot)
        snapshot = engine.save(sequence)
        assert (snapshot.state == original.state) == (engine is home)
        engine.release(sequence)
        engine.release(unused)


def test_a_drafters_state_is_converted_with_the_targets(engine_of):
    writer, reader = (engine_of("qwen35", *layout, None, "draft-mtp") for layout in (("off", "bf16"), ("on", "f16")))
    rounds, drafts = record_drafts(model_drafter(reader)), []
    for snapshot in (saved(writer), saved(reader)):
        assert len(snapshot.drafters["draft-mtp"]) > 64 * CHECKPOINT
        rounds.clear()
        continued(reader, snapshot, len(PROMPT))
        drafts.append(list(rounds))

    assert drafts[0] == drafts[1] != []
    assert not reader.totals.drafter_faults


def test_a_quantised_cache_takes_no_other_type_and_gives_to_none(engine_of):
    for writer, reader in (("q8_0", "f16"), ("f16", "q8_0")):
        engine = engine_of("llama", "on", reader)
        sequence = engine.open()
        assert not engine.restore(sequence, saved(engine_of("llama", "on", writer)))
        engine.release(sequence)


def test_a_value_that_f16_cannot_hold_stays_finite(engine_of):
    state = bytes(saved(engine_of("llama", "on", "f32")).state)
    converted = convert_state(state[:-4] + np.float32(-1e9).tobytes(), engine_of("llama", "on", "f16")._target._layout)
    assert np.frombuffer(converted[-2:], np.float16) == -65504


def test_no_damage_to_a_state_makes_the_conversion_raise_or_swell(engine_of):
    state = bytes(saved(engine_of("gemma3", "off", "bf16")).checkpoints[0].state)
    layout = engine_of("gemma3", "on", "f16")._target._layout
    words = st.sampled_from([0, 1, 2, 3, 30, 33, 2**31, 2**32 - 1])

    @given(st.integers(0, 60) | st.integers(310, 320), words, st.integers(0, len(state)) | st.just(len(state)))
    def check(at, word, length):
        damaged = (state[: 4 * at] + word.to_bytes(4, "little") + state[4 * at + 4 :])[:length]
        assert len(convert_state(damaged, layout) or b"") <= length

    check()
