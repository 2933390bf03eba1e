"""After an image, logits are those of a run by llama.cpp's own helper, whatever the engine did on the way."""

import functools
import threading

import numpy as np
import pytest

from speculative import InputError, LoadError, Work, generate
from speculative.internal import is_stand_in
from tests.support.drafters import Recorder, model_drafter, record_drafts
from tests.support.engines import GREEDY, begin, complete, finish, load, random_prompt, reply
from tests.support.images import helpers_run, noise, read_prompt, seeing


def text(length, seed):
    return bytes(random_prompt(length, seed)).decode()


WIDE, TALL = noise(96, 32), noise(40, 64, seed=1)
PARTS = (text(120, 1), WIDE, text(9, 2), TALL, text(20, 3))
COUNT = 40
SHORT_NGRAMS = {"spec_ngram_mod_n_match": 1, "spec_ngram_mod_n_min": 1, "spec_ngram_mod_n_max": 6}
# A stale cell moves a logit by 0.04, and a wrong position by 2.
TOLERANCE = 0.004
KINDS = [("qwen35", "draft-mtp"), ("qwen35", "none"), ("llama", "none"), ("gemma3", "none")]


@pytest.fixture(scope="module")
def expected(models):
    return functools.cache(lambda target, parts=PARTS: helpers_run(models, target, parts, COUNT))


def start(engine, sequence, parts=PARTS):
    prompt, images = read_prompt(engine, parts)
    decoder = Recorder(engine, COUNT)
    return decoder, engine.begin(sequence, prompt, decoder, images=images)


def read_to(engine, sequence, length):
    while sequence.evaluated < length:
        engine.step([Work(sequence, length - sequence.evaluated)])


def assert_right(engine, sequence, decoder, wanted, max_rows=512):
    finish(engine, sequence, max_rows=max_rows)
    assert reply(sequence) == wanted[0]
    np.testing.assert_allclose(decoder.rows, wanted[1], atol=TOLERANCE)
    assert not engine.totals.drafter_faults


@pytest.mark.parametrize(
    ("target", "drafter", "draft_model", "depth", "rollback"),
    [
        ("qwen35", "draft-mtp", None, 3, "snapshot"),
        ("qwen35", "draft-mtp", None, 0, "checkpoint"),
        ("qwen35", "ngram-mod", None, 7, "snapshot"),
        ("qwen35", "lookup", None, 0, "checkpoint"),
        ("qwen35", "draft-simple", "llama", 3, "snapshot"),
        ("qwen35", "draft-simple", "gemma3", 0, "checkpoint"),
        ("llama", "draft-simple", "qwen35", 0, "trim"),
        ("gemma3", "ngram-mod", None, 0, "trim"),
        ("gemma4", "draft-mtp", "gemma4-assistant", 0, "trim"),
    ],
)
def test_drafts_and_rollbacks_after_an_image_change_no_logit(
    models, expected, target, drafter, draft_model, depth, rollback
):
    drafts = {"spec_type": drafter, "spec_draft_model": draft_model and models / f"{draft_model}.gguf", **SHORT_NGRAMS}
    engine = seeing(models, target, spec_policy="fixed", n_rs_seq=depth, **drafts)
    sequence = engine.open()

    # So few rows cut each tile into several passes, where the model allows that.
    assert_right(engine, sequence, start(engine, sequence)[0], expected(target), max_rows=7)

    assert engine.totals.rollbacks[rollback]


@pytest.mark.parametrize("unified", [True, False])
def test_sequences_with_and_without_images_share_steps(models, expected, unified):
    engine = seeing(models, "qwen35", spec_policy="fixed", parallel=3, kv_unified=unified, ctx_size=3072)
    prompts = [PARTS, (text(150, 4),), ("a", TALL, "b")]
    sequences = [engine.open() for _ in prompts]
    decoders = [start(engine, sequence, parts)[0] for sequence, parts in zip(sequences, prompts, strict=True)]

    finish(engine, *sequences, max_rows=16)

    for sequence, decoder, parts in zip(sequences, decoders, prompts, strict=True):
        assert_right(engine, sequence, decoder, expected("qwen35", parts))


@pytest.mark.parametrize(("target", "drafter"), KINDS)
@pytest.mark.parametrize("copy", ["restore", "fork"])
@pytest.mark.parametrize("past_the_tile", [0, 5])
def test_a_copy_goes_on_after_the_image_and_encodes_nothing(models, expected, target, drafter, copy, past_the_tile):
    engine = seeing(models, target, spec_type=drafter, spec_policy="fixed")
    source, other = engine.open(), engine.open()
    start(engine, source)
    length = source.tiles[-1].cells.stop + past_the_tile
    read_to(engine, source, length)

    assert engine.fork(source, other) if copy == "fork" else engine.restore(other, engine.save(source))
    decoder, reused = start(engine, other)

    assert_right(engine, other, decoder, expected(target))
    assert (reused, engine.vision.tiles_encoded) == (length, 2)


@pytest.mark.parametrize(("target", "drafter"), KINDS)
@pytest.mark.parametrize("changed", ["question", "image"])
def test_a_new_prompt_keeps_the_images_that_it_shares_and_no_other(models, expected, target, drafter, changed):
    engine = seeing(models, target, spec_type=drafter, spec_policy="fixed")
    sequence = engine.open()
    start(engine, sequence)
    tiles = [tile.cells for tile in sequence.tiles]
    for cells in tiles:
        read_to(engine, sequence, cells.stop)
        engine.checkpoint(sequence)
    finish(engine, sequence)
    parts = (*PARTS[:4], "why?") if changed == "question" else (*PARTS[:3], noise(40, 64, seed=2), PARTS[4])

    decoder, reused = start(engine, sequence, parts)

    assert_right(engine, sequence, decoder, expected(target, parts))
    assert engine.vision.tiles_encoded == (2 if changed == "question" else 3)
    assert reused >= tiles[1].stop if changed == "question" else tiles[0].stop <= reused <= tiles[1].start


@pytest.mark.parametrize(("target", "drafter"), KINDS[:3])
def test_a_sequence_that_was_saved_inside_an_image_reads_it_again(models, expected, target, drafter):
    engine = seeing(models, target, spec_type=drafter, spec_policy="fixed")
    sequence = engine.open()
    start(engine, sequence)
    cells = sequence.tiles[-1].cells
    read_to(engine, sequence, cells.start)
    engine.checkpoint(sequence)
    read_to(engine, sequence, cells.start + 11)
    engine.checkpoint(sequence)

    assert engine.restore(sequence, engine.save(sequence))
    decoder, reused = start(engine, sequence)

    assert reused == cells.start
    assert_right(engine, sequence, decoder, expected(target))


def test_mtp_is_accepted_as_often_after_an_image_as_after_text(models):
    engine = seeing(models, "qwen35", spec_type="draft-mtp", spec_policy="fixed", spec_draft_n_max=1)
    sequence = engine.open()

    def acceptance(middle):
        drafted = accepted = 0
        for seed in range(8):
            prompt, images = read_prompt(engine, (text(150, seed), middle, "?"))
            begin(engine, sequence, prompt, 80, images=images)
            finish(engine, sequence)
            drafted += sequence.counts.drafted.total()
            accepted += sequence.counts.accepted.total()
        return accepted / drafted

    # The head reads tokens up to 109 positions back: across the image, for all of these replies.
    after_image, after_text = acceptance(WIDE), acceptance(text(48, 9))
    print(f"after an image {after_image:.3f}, after text {after_text:.3f}")
    assert after_text > 0.6
    assert after_image > after_text - 0.08


def test_a_draft_model_drafts_as_if_the_images_were_not_there(models):
    drafts = {"spec_type": "draft-simple", "spec_draft_model": models / "llama.gguf", "spec_draft_p_min": 0}
    engine = seeing(models, "qwen35", spec_policy="fixed", **drafts)
    rounds, sequence = record_drafts(model_drafter(engine)), engine.open()
    start(engine, sequence)
    read_to(engine, sequence, sequence.tiles[-1].cells.stop)
    assert engine.restore(sequence, engine.save(sequence))
    start(engine, sequence)
    finish(engine, sequence)

    alone = load(models / "llama.gguf", spec_type="none")
    assert len(rounds) > 10
    for history, draft in rounds:
        assert draft == complete(alone, [token for token in history if not is_stand_in(token)], len(draft))


def test_a_copy_from_the_prompt_ends_at_an_image(models):
    engine = seeing(models, "llama", spec_type="lookup", spec_policy="fixed")
    prompt, images = read_prompt(engine, (text(40, 1), WIDE, "and"))
    sequence, before = engine.open(), prompt[: next(at for at, token in enumerate(prompt) if is_stand_in(token))]

    engine.begin(sequence, prompt, Recorder(engine, len(before) + 5, [*before, *b"other"]), images=images)
    finish(engine, sequence)

    assert sequence.counts.accepted["lookup"] > 20
    assert not engine.totals.drafter_faults


def test_other_sequences_go_on_while_a_tile_is_encoded(models):
    engine, gate = seeing(models, "qwen35"), threading.Event()
    engine.vision._encoder.submit(gate.wait)
    waiting = engine.open()
    start(engine, waiting)
    assert engine.encoding(waiting) is None
    read_to(engine, waiting, waiting.tiles[0].cells.start)

    encoding = engine.encoding(waiting)
    try:
        assert len(complete(engine, random_prompt(9), 5)) == 5
        assert not encoding.done()
    finally:
        gate.set()
    encoding.result()
    assert engine.encoding(waiting) is None


def test_stand_ins_tell_images_apart_by_all_that_their_rows_depend_on(models):
    def ids(file, **settings):
        return {token for token in seeing(models, "qwen35", **settings).vision.read(file).tokens if is_stand_in(token)}

    first = ids(WIDE)
    others = [ids(noise(96, 32, seed=1)), ids(noise(32, 96)), ids(WIDE, image_max_tokens=999)]
    others.append(ids(WIDE, mmproj=models / "mmproj-gemma.gguf"))

    assert first == ids(WIDE)
    assert not any(first & other for other in others)


def test_generate_takes_images_and_keeps_them_from_the_penalties(models, expected):
    engine = seeing(models, "qwen35")
    prompt, images = read_prompt(engine, PARTS)
    slight = type(GREEDY)(temperature=0, presence_penalty=1e-4)

    assert [piece.token for piece in generate(engine, prompt, slight, COUNT, images=images)] == expected("qwen35")[0]


def test_a_prompt_with_stand_ins_needs_their_whole_image_and_text_after_it(models):
    engine = seeing(models, "qwen35")
    sequence, image = engine.open(), engine.vision.read(WIDE)
    cells = list(image.tiles[0].ids)
    for prompt, images in [
        ([*cells, 97], []),
        ([*cells[:-1], 97], [image]),
        ([*cells[1:], 97], [image]),
        (cells, [image]),
    ]:
        with pytest.raises(InputError, match="image"):
            begin(engine, sequence, prompt, 1, images=images)


def test_an_image_that_must_fit_one_micro_batch_and_cannot_is_refused(models):
    with pytest.raises(InputError, match="--ubatch-size"):
        seeing(models, "gemma3", ubatch_size=8, parallel=1).vision.read(WIDE)


def test_the_plan_counts_the_projector(models):
    weights = (models / "mmproj-qwen.gguf").stat().st_size / 2**20
    seen, plain = (each.description["memory_mib"] for each in (seeing(models, "llama"), load(models / "llama.gguf")))

    assert seen["projector"] > weights
    assert seen["total"] - plain["total"] == pytest.approx(seen["projector"], abs=0.02)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"mmproj": "llama.gguf"}, "is no projector"), ({"mmproj": "none.gguf"}, "does not exist")],
)
def test_a_wrong_projector_is_named_at_load(models, settings, words):
    with pytest.raises(LoadError, match=words):
        seeing(models, "llama", mmproj=models / settings["mmproj"])


def test_a_projector_for_another_model_is_refused(models, smollm):
    with pytest.raises(LoadError, match=r"Cannot load the projector .*mismatch"):
        load(smollm, mmproj=models / "mmproj-qwen.gguf", spec_type="none")


@pytest.mark.parametrize("size", [(96, 8), (8, 96)])
def test_an_image_that_is_one_cell_high_or_wide_is_read(models, expected, size):
    parts = (text(20, 1), noise(*size), text(20, 2))
    with seeing(models, "qwen35", image_min_tokens=1) as engine:
        sequence = engine.open()
        decoder, _ = start(engine, sequence, parts)
        (tile,) = sequence.tiles
        assert tile.tile.layout.positions == len(tile.cells) == 12
        assert_right(engine, sequence, decoder, expected("qwen35", parts))


def test_a_sequence_that_has_lost_its_place_fails_alone(models):
    with load(models / "llama.gguf", spec_type="none") as engine:
        lost, other = (engine.open() for _ in range(2))
        for sequence in (lost, other):
            begin(engine, sequence, random_prompt(30), 10)
            engine.step([Work(sequence, 30)])
        engine._target.trim(lost.id, 5)

        outcomes = engine.step([Work(lost, 1), Work(other, 1)])

    assert [(bool(each.error), len(each.tokens)) for each in outcomes] == [(True, 0), (False, 1)]
