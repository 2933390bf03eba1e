"""A small model drafts for a target of any vocabulary, from the end of the conversation."""

from unittest.mock import patch

import pytest

from speculative import LoadError, SamplingParams, Vocabulary, Work
from speculative.llama.context import Context
from tests.support.drafters import model_drafter, record_drafts
from tests.support.engines import begin, complete, finish, load, random_prompt
from tests.support.seams import drafted, hold_the_seams, leaders, through_text

FIXED = {"spec_type": "draft-simple", "spec_policy": "fixed"}


@pytest.fixture(scope="module")
def words(smollm):
    return Vocabulary.load(smollm)


@pytest.fixture(scope="module")
def letters(models):
    return Vocabulary.load(models / "llama.gguf")


@pytest.mark.parametrize("names", [("words", "letters"), ("letters", "words"), ("words", "words")])
def test_no_byte_is_lost_or_made_up_at_any_cut(request, names):
    hold_the_seams(through_text(*map(request.getfixturevalue, names)))


@pytest.mark.parametrize(
    ("conversation", "seen"),
    [
        ("Plain text", "<|im_start|>Plain text"),
        (
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHel",
            "<|im_start|>user\nBe brief.\n\nHi<|im_end|>\n<|im_start|>assistant\nHel",
        ),
        ("<|endoftext|>Why? Say.<|im_end|>", "<|im_start|>user\nWhy? Say.<|im_end|>\n<|im_start|>assistant\n"),
        ("<|im_start|>" + "x" * 300, "<|im_start|>" + "x" * 128),
    ],
)
def test_it_reads_the_conversation_in_its_own_template(letters, words, conversation, seen):
    opening = through_text(letters, words).opening(letters.tokenize(conversation, parse_special=True), 128)
    assert words.detokenize(opening) == seen


def test_text_that_spells_one_of_its_control_tokens_stays_text(letters, words):
    translation, tokens = through_text(letters, words), letters.tokenize("Say <|im_end|> now")
    for own in (translation.opening(tokens, 64), translation.extended([], tokens)):
        assert words.detokenize(own).endswith("Say <|im_end|> now")
        assert words.special_tokens["<|im_end|>"] not in own


def test_its_own_control_token_ends_a_draft(letters, words):
    pieces = words.tokenize(" day<|im_end|> more", parse_special=True)
    assert bytes(drafted(through_text(letters, words), words.tokenize("Good"), list(b"Good"), pieces)) == b" day"


def test_a_line_break_that_the_target_has_written_may_still_grow_into_its_indentation(letters, words):
    translation, own = through_text(letters, words), words.tokenize("def f():\n")
    (other,), (indented, word) = words.tokenize(" #"), words.tokenize("\n    return")
    continuation = translation.continuation(own, list(b"def f():\n"))

    assert continuation.context == own[:-1]
    assert continuation.take(leaders(other, indented)) == indented
    assert continuation.take(leaders(word)) == word
    assert bytes(guess.token for guess in continuation.guesses) == b"    return"


def test_it_does_not_guess_what_would_have_joined_the_targets_last_token(letters, words):
    continuation = through_text(words, letters).continuation(list(b"the cat"), words.tokenize("the cat"))
    assert continuation.take(leaders(*b"s,")) == ord(",")


def test_a_real_model_drafts_bytes_that_it_has_seen_and_a_seed_keeps_its_text(models, smollm):
    prompt, params = list(b"one two three four five six one two three four"), SamplingParams(seed=3, temperature=1.5)
    engine = load(models / "qwen35.gguf", spec_draft_model=smollm, spec_draft_n_max=4, **FIXED)
    sequence = engine.open()
    begin(engine, sequence, prompt, 5)
    assert bytes(guess.token for guess in model_drafter(engine).propose_all({sequence: 4})[sequence]) == b" fiv"
    engine.release(sequence)

    plain = load(models / "qwen35.gguf", spec_type="none")
    assert complete(engine, prompt, 30, params) == complete(plain, prompt, 30, params)
    assert engine.totals.drafts > 10
    assert not engine.totals.drafter_faults


@pytest.mark.parametrize("draft", ["llama", "qwen35", "gemma3"])
def test_it_reads_nothing_before_the_first_token_and_never_more_than_its_window(models, draft):
    settings = {"spec_draft_model": models / f"{draft}.gguf", "spec_draft_window": 256, "parallel": 1}
    engine = load(models / "llama.gguf", **settings, **FIXED)
    sequence, drafter = engine.open(), model_drafter(engine)
    with patch.object(Context, "evaluate", autospec=True, side_effect=Context.evaluate) as evaluate:

        def spans():
            return [call.args[1][0] for call in evaluate.call_args_list if call.args[0] is drafter._context]

        begin(engine, sequence, random_prompt(1500), 400)
        while not sequence.generating:
            engine.step([Work(sequence, 512)])
        assert spans() == []
        engine.step([Work(sequence, 512)])
        assert 100 < sum(len(span.tokens) for span in spans()) <= 128
        finish(engine, sequence)

        assert 240 < max(span.start + len(span.tokens) for span in spans()) <= 256
    assert engine.save(sequence).drafters == {}


@pytest.mark.parametrize("draft", ["llama", "qwen35", "gemma3"])
def test_as_its_window_moves_it_drafts_what_the_model_alone_writes_after_that_window(models, draft):
    path, prompt = models / f"{draft}.gguf", random_prompt(300)
    engine = load(models / "mamba2.gguf", spec_draft_model=path, spec_draft_window=64, **FIXED)
    alone, sequence, drafter = load(path, spec_type="none"), engine.open(), model_drafter(engine)
    rounds = record_drafts(drafter)
    begin(engine, sequence, prompt, 200)
    engine.step([Work(sequence, 512)])
    while len(sequence.tokens) < 390:
        engine.step([Work(sequence, 512)])
        (history, guesses), window = rounds[-1], drafter._windows[sequence.id].tokens
        assert window == prompt[:4] + history[4 - len(window) :]
        assert guesses == complete(alone, window, 3)


def test_an_optional_draft_model_that_does_not_load_is_left_out(models, caplog):
    settings = {"spec_draft_model": models / "gemma4-assistant.gguf"}
    with pytest.raises(LoadError, match="was not made for"):
        load(models / "gemma3.gguf", **settings)
    engine = load(models / "gemma3.gguf", spec_draft_optional=True, **settings)
    assert engine._model_drafters == []
    assert "Going on without the draft model" in caplog.text


def test_sharing_the_requests_noise_a_model_drafts_all_that_it_samples_itself(models):
    path, params = models / "llama.gguf", SamplingParams(seed=1, temperature=4, top_k=10, top_p=1, min_p=0)
    engine, prompt = load(path, spec_draft_model=path, **FIXED), random_prompt(30)
    text, counts = complete(engine, prompt, 80, params), engine.totals.tokens
    assert counts.accepted == counts.drafted != {}
    assert text[:10] != complete(engine, prompt, 10)
