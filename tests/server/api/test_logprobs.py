"""Log probabilities match the text that they come with, and cover the prompt when asked."""

import math

import numpy as np
import pytest

from tests.support.drafters import Recorder
from tests.support.engines import finish, load, random_prompt
from tests.support.exchanges import chat, chat_body, ok, refusal, scripted_server, sdk, streamed
from tests.support.servers import running

TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def scripted(models):
    with scripted_server(models) as server:
        yield server


@pytest.fixture(scope="module")
def real(models):
    with running(model=models / "qwen35.gguf", ctx_size=512, spec_policy="fixed", max_json_values=20_000) as server:
        yield server


def lists_of(server, **body):
    """The same whether streamed or not."""
    whole = ok(server.http.post(TEXT, json=body))["choices"][0]["logprobs"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in streamed(server, body, TEXT)]
    assert {name: [item for part in parts if part for item in part[name]] for name in whole} == whole
    return whole


def direct_scores(path, prompt):
    engine = load(path, spec_type="none")
    sequence, decoder = engine.open(), Recorder(engine, len(prompt) - 1, tokens=prompt[1:])
    engine.begin(sequence, prompt[:1], decoder)
    finish(engine, sequence)
    rows = np.array(decoder.rows, np.float64)
    return rows[np.arange(len(rows)), prompt[1:]] - np.log(np.exp(rows).sum(axis=1))


def test_a_batch_of_prompts_is_scored_as_a_direct_run_scores_it(models, real):
    # The first four do not fit in the context together, and the rest were cached by them.
    prompts = [random_prompt(200, seed) for seed in range(4)] + [random_prompt(length) for length in range(1, 29)]
    reply = ok(real.http.post(TEXT, json={"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1}))

    assert len(reply["choices"]) == 32
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        lists = choice["logprobs"]
        assert "".join(lists["tokens"]) == choice["text"]
        assert lists["text_offset"] == list(range(len(prompt) + 1))
        assert (lists["token_logprobs"][0], lists["top_logprobs"][0]) == (None, None)
    for at in (3, 31):
        scores = reply["choices"][at]["logprobs"]["token_logprobs"][1:-1]
        np.testing.assert_allclose(scores, direct_scores(models / "qwen35.gguf", prompts[at]), atol=0.01)


def test_scores_past_the_limit_are_refused_before_any_is_computed(real):
    passes = real.service.engine.totals.passes
    response = real.http.post(TEXT, json={"prompt": "a" * 500, "echo": True, "logprobs": 20})
    assert "--max-json-values" in refusal(response)["message"]
    assert real.service.engine.totals.passes == passes


@pytest.mark.parametrize(("limit", "last"), [(1, ["<|im_end|>"]), (0, [])])
def test_a_scored_prompt_is_followed_by_one_entry_for_each_token_even_an_end_token(scripted, limit, last):
    scripted.script.reply = ""
    lists = lists_of(scripted, prompt="aéb", echo=True, logprobs=1, max_tokens=limit)
    assert lists["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "b", *last]
    assert lists["text_offset"] == [0, 1, 1, 2, 3][: 4 + limit]


def test_offsets_count_characters_and_parts_of_characters_keep_their_own_scores(scripted):
    scripted.script.reply = "a🦉b c"
    lists = lists_of(scripted, prompt="x", logprobs=20)
    assert lists["text_offset"] == [0, 1, 1, 1, 1, 2, 3, 4]
    for token, score, top in zip(lists["tokens"], lists["token_logprobs"], lists["top_logprobs"], strict=True):
        assert (len(top), top[token]) == (20, score)


def test_the_sampled_token_is_among_the_alternatives_even_if_it_is_unlikely(scripted):
    scripted.script.reply = "a"
    lists = lists_of(scripted, prompt="x", logprobs=1, max_tokens=1, logit_bias={"122": 100})
    assert lists["top_logprobs"] == [{"a": pytest.approx(0), "z": pytest.approx(-80)}]


@pytest.mark.parametrize(
    ("reply", "stop", "listed"),
    [("ab STOP cd", "STOP", "ab "), ("xxxy", "xxy", "x"), ("aSTO", "STOP", "aSTO"), ("aéèb", "è", "aé")],
)
def test_the_tokens_of_a_stop_string_are_not_listed(scripted, reply, stop, listed):
    scripted.script.reply = reply
    whole = chat(scripted, stop=stop, logprobs=True)["choices"][0]["logprobs"]["content"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in streamed(scripted, chat_body(stop=stop, logprobs=True))]
    assert [entry for part in parts if part for entry in part["content"]] == whole
    assert bytes(byte for entry in whole for byte in entry["bytes"]).decode() == listed


def test_post_sampling_probabilities_are_those_that_the_draw_had(real):
    body = {"prompt": "Some text", "n_predict": 1, "n_probs": 3, "seed": 1, "samplers": "kt"}
    body |= {"top_k": 2, "temperature": 4}
    (before,) = ok(real.http.post("/completion", json=body))["completion_probabilities"]
    (after,) = ok(real.http.post("/completion", json=body | {"post_sampling_probs": True}))["completion_probabilities"]

    weights = {each["id"]: math.exp(each["logprob"] / 4) for each in before["top_logprobs"][:2]}
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert {each["id"]: each["prob"] for each in after["top_probs"]} == pytest.approx(expected, abs=1e-3)
    assert after["prob"] == pytest.approx(expected[after["id"]], abs=1e-3)


def test_responses_include_log_probabilities_on_request(scripted):
    scripted.script.reply = "Yes"
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    with sdk(scripted).responses.stream(model="m", input="hi", **asked) as stream:
        sent = [entry for event in stream if event.type == "response.output_text.delta" for entry in event.logprobs]
        (part,) = stream.get_final_response().output[0].content
    for entries in (sent, part.logprobs):
        assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [("Y", 2), ("e", 2), ("s", 2)]
