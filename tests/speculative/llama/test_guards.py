"""Arguments on which llama.cpp would abort the process, or answer wrongly without a word."""

import pytest

from speculative import InputError, LoadError, Snapshot, Vocabulary
from speculative.errors import EvaluationError
from speculative.target import Span
from tests.support.drafters import model_drafter
from tests.support.engines import begin, complete, finish, load, random_prompt, reply


@pytest.mark.parametrize(
    "spans",
    [
        [],
        [Span(0, 0, [], 0)],
        [Span(0, 0, [1] * 513, 1)],
        [Span(0, 0, [1] * 300, 300)],
        [Span(0, 0, [1], 2)],
        [Span(0, 0, [260], 1)],
        [Span(4, 0, [1], 1)],
        [Span(-1, 0, [1], 1)],
        [Span(0, 0, [1], 1)] * 2,
    ],
)
def test_a_bad_pass_is_refused_and_the_next_one_works(models, spans):
    target = load(models / "qwen35.gguf", batch_size=512, spec_type="none")._target
    with pytest.raises(InputError):
        target.evaluate(spans)
    assert target.evaluate([Span(0, 0, [1, 2], 1)])[0].logits.shape == (1, 260)


def test_a_gap_in_positions_is_refused(models):
    with pytest.raises(EvaluationError, match="stands at 0, not 5"):
        load(models / "qwen35.gguf")._target.evaluate([Span(0, 5, [1], 1)])


def test_a_head_needs_hidden_rows(models):
    with pytest.raises(InputError, match="hidden row"):
        model_drafter(load(models / "qwen35.gguf"))._head.evaluate([Span(0, 0, [1], 1)])


def test_a_closed_engine_refuses_work(models):
    with load(models / "llama.gguf") as engine:
        pass
    with pytest.raises(InputError, match="closed"):
        complete(engine, [1], 1)


@pytest.mark.parametrize("target", ["llama", "qwen35", "gemma3"])
@pytest.mark.parametrize("damage", [lambda s: s[: len(s) // 2], lambda s: b"xxxx" + s[4:], lambda s: b""])
def test_a_damaged_snapshot_leaves_an_empty_sequence_that_works(models, target, damage):
    engine, prompt = load(models / f"{target}.gguf"), random_prompt(40)
    sequence = engine.open()
    begin(engine, sequence, prompt, 10)
    finish(engine, sequence)
    expected, good = reply(sequence), engine.save(sequence)

    assert not engine.restore(sequence, Snapshot(good.tokens, damage(bytes(good.state)), good.drafters))
    assert not engine.restore(sequence, Snapshot(good.tokens[:-1], good.state, good.drafters))
    assert begin(engine, sequence, prompt, 10) == 0
    finish(engine, sequence)
    assert reply(sequence) == expected


def test_a_missing_or_damaged_model_is_one_line(models, tmp_path):
    (tmp_path / "cut.gguf").write_bytes((models / "llama.gguf").read_bytes()[:3000])
    (tmp_path / "text.gguf").write_text("not a model")
    for name in ("absent.gguf", "cut.gguf", "text.gguf"):
        with pytest.raises(LoadError, match=name) as raised:
            Vocabulary.load(tmp_path / name)
        assert "\n" not in str(raised.value)


def test_any_text_is_tokenised(smollm):
    vocabulary = Vocabulary.load(smollm)
    for text in ("", "a\0b", "🦊 거북\r\n", "\U0010ffff", " " * 100_000, "a" * 100_000, "7" * 100_000, "=" * 100_000):
        assert vocabulary.detokenize(vocabulary.tokenize(text)) == text
    assert vocabulary.detokenize(vocabulary.tokenize("a\ud800b\ud83e\udd8a")) == "a\ufffdb🦊"


def test_a_control_token_is_text_unless_it_is_asked_for(models):
    vocabulary = Vocabulary.load(models / "llama.gguf")

    assert vocabulary.tokenize("<|im_end|>") == list(b"<|im_end|>")
    assert vocabulary.tokenize("<|im_end|>", parse_special=True) == [vocabulary.special_tokens["<|im_end|>"]] == [258]
    with pytest.raises(InputError, match="260"):
        vocabulary.piece(260)
