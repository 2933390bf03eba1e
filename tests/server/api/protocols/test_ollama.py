"""Ollama's protocol on one model, through its own client. tests/server/router/test_ollama.py has several models."""

import base64
import json
import math

import numpy as np
import ollama
import pytest

from server.api.ollama.schema import Addressed
from tests.server.editors.reference import MINILM, imported
from tests.support.agents import TEMPLATE, call, thought
from tests.support.exchanges import CHAT, chat_body, ok, scripted_server, user
from tests.support.images import data_url, noise, picture
from tests.support.models.variants import INFILL_TOKENS, variant
from tests.support.servers import running

HI = [user("hi")]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {"v": {}}}}}
    for name in "fg"
]


def client_of(server, **options):
    return ollama.Client(server.url, trust_env=False, **options)


@pytest.fixture
def client(server):
    return client_of(server)


def test_a_chat_streams_by_default_and_ends_with_its_figures(server):
    server.script.reply = thought("Hm.") + "Hello\u2028there."
    reply = server.http.post("/api/chat", content=json.dumps({"model": "any", "messages": HI}))
    *pieces, last = map(json.loads, reply.text.splitlines())

    assert reply.headers["content-type"] == "application/x-ndjson"
    assert "".join(each["message"].get("thinking", "") for each in pieces) == "Hm."
    assert "".join(each["message"]["content"] for each in pieces) == "Hello\u2028there."
    assert ({each["done"] for each in pieces}, last["done"], last["done_reason"]) == ({False}, True, "stop")
    assert (last["model"], last["eval_count"] > 10, last["prompt_eval_count"] > 10) == ("any", True, True)
    assert last["total_duration"] >= last["prompt_eval_duration"] > 1000


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_whole_and_results_find_their_calls_by_name(server, client, stream):
    server.script.reply = call("f", v=[1, "ü"]) + "\n" + call("g", v=2)
    replies = client.chat("m", HI, tools=TOOLS, stream=stream, think=False)
    calls = [each for reply in (replies if stream else [replies]) for each in reply.message.tool_calls or ()]
    assert [(each.function.name, each.function.arguments) for each in calls] == [
        ("f", {"v": [1, "ü"]}),
        ("g", {"v": 2}),
    ]

    server.script.reply = "Done."
    results = [{"role": "tool", "tool_name": name, "content": f"of {name}"} for name in "gf"]
    client.chat("m", [*HI, ollama.Message(role="assistant", tool_calls=calls), *results], tools=TOOLS)
    assert 0 < server.prompts[-1].index("of f") < server.prompts[-1].index("of g")


@pytest.mark.parametrize("think", [None, True, False, "high"])
def test_a_conversation_makes_the_prompt_that_it_makes_in_openais_protocol(server, client, think):
    messages = [{"role": "system", "content": "Be brief."}, *HI, {"role": "assistant", "content": "Yes?"}, user("So")]
    client.chat("m", messages, think=think)

    same = {"messages": messages, "think": think}
    assert server.prompts[-1] == ok(server.http.post("/apply-template", json=same))["prompt"]


def test_options_and_formats_are_honoured(server, client):
    server.script.reply = "one two three"
    assert client.generate("m", "hi", options={"stop": ["two"], "num_ctx": 4096}).response == "one "
    cut = client.generate("m", "hi", options={"num_predict": 3}, logprobs=True, top_logprobs=2)
    assert (cut.response, cut.done_reason, [len(each.top_logprobs) for each in cut.logprobs]) == (
        "one",
        "length",
        [2] * 3,
    )
    assert client.generate("m", "hi", options={"num_predict": -1}).response == "one two three"
    assert (
        client.chat("m", HI, format={"enum": ["only"]}, options={"temperature": 0}).message.content.strip() == '"only"'
    )
    server.script.reply = '{"a": 1}'
    assert client.chat("m", HI, format="json").message.content == '{"a": 1}'


def test_generate_goes_on_from_its_context_and_raw_text_has_no_template(server, client):
    first = client.generate("m", "Köln?", system="Be brief.")
    *_, last = client.generate("m", "And?", context=first.context, stream=True)
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Köln?"),
        {"role": "assistant", "content": "Hello there."},
    ]

    expected = ok(server.http.post("/apply-template", json={"messages": [*messages, user("And?")]}))["prompt"]
    assert (server.prompts[-1], len(last.context) > len(first.context)) == (expected, True)
    assert (client.generate("m", "plain", raw=True).context, server.prompts[-1]) == (None, "plain")


def test_an_empty_request_only_loads(client):
    assert (client.chat("m").done_reason, client.generate("m", keep_alive="10m").done_reason) == ("load", "load")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (
            "chat",
            {"messages": HI, "options": {"num_ctx": 4097}},
            400,
            "options.num_ctx is not supported: the model has 4096",
        ),
        ("chat", {"messages": HI, "options": {"num_gpu": 0}}, 400, "options.num_gpu"),
        ("chat", {"messages": HI, "options": {"top_p": 7}}, 400, "top_p"),
        ("chat", {"messages": HI, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": HI, "keep_alive": 0}, 400, "--sleep-idle-seconds"),
        ("chat", {"messages": [user("x" * 5000)], "truncate": True}, 400, "maximum context length"),
        ("chat", {"messages": [{**user("x"), "images": ["aGk="]}]}, 400, "no projector"),
        ("chat", {"messages": [{"role": "robot"}]}, 400, "messages[0].role"),
        ("generate", {"prompt": "x", "template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ("generate", {"prompt": "x", "context": [1, 2, -3]}, 400, "context is not from"),
        ("generate", {"prompt": "x", "raw": True, "system": "y"}, 400, "system is not supported"),
        ("generate", {"prompt": "x", "suffix": "y"}, 400, "no tokens for filling in"),
        ("embed", {"input": "x"}, 501, "--embeddings"),
        ("pull", {"model": "../../x"}, 501, "forerun pull"),
        ("delete", {"model": "x"}, 501, "forerun rm"),
        ("create", {"model": "x"}, 501, "--models-preset"),
        ("nothing", {}, 404, "Not Found"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_in_ollamas_shape(server, path, body, status, words):
    reply = server.http.post(f"/api/{path}", json=body)

    assert (reply.status_code, list(reply.json())) == (status, ["error"])
    assert words in reply.json()["error"]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (300, 300),
        ("5m", 300),
        ("1h30m", 5400),
        ("1.5s", 1.5),
        ("250ms", 0.25),
        ("0", 0),
        ("0s", 0),
        ("-1m", math.inf),
        (-1, math.inf),
    ],
)
def test_keep_alive_is_read_as_go_reads_it(given, seconds):
    assert Addressed(keep_alive=given).keep_alive == seconds


def test_a_stream_that_fails_ends_with_an_error_line(server, client):
    server.script.reply = "[1, 1]"
    with pytest.raises(ollama.ResponseError, match="uniqueItems"):
        list(client.chat("m", HI, format={"type": "array", "uniqueItems": True}, stream=True, think=False))


def test_the_listings_describe_the_model(server, client):
    [listed], [loaded], shown = client.list().models, client.ps().models, client.show("served")

    assert (listed.model, loaded.model, len(listed.digest), listed.details.format) == ("served", "served", 64, "gguf")
    assert (loaded.context_length, loaded.size_vram, loaded.expires_at.year > 2200) == (4096, 0, True)
    assert (shown.capabilities, shown.template) == (["completion", "tools", "thinking"], TEMPLATE)
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 4096
    assert listed.size / 4 == pytest.approx(shown.modelinfo["general.parameter_count"], rel=0.05)
    assert ok(server.http.get("/api/version"))["version"].count(".") == 2


def test_keys_origins_and_scopes_hold(models):
    long = [user("some words " * 20)]
    with scripted_server(models, api_key=("one", "two"), webui=False) as server:
        one, two = (client_of(server, headers={"authorization": f"Bearer {key}"}) for key in ("one", "two"))
        with pytest.raises(ollama.ResponseError, match="API key is needed"):
            client_of(server).list()
        foreign = server.http.post("/api/chat", json={}, headers={"origin": "https://a.example", "x-api-key": "one"})
        assert (foreign.status_code, server.http.head("/").status_code) == (403, 200)
        evaluated = []
        for caller in (one, one, two):
            before = server.service.slots.stats.prompt_tokens
            caller.chat("m", long)
            evaluated.append(server.service.slots.stats.prompt_tokens - before)
    assert evaluated[0] == evaluated[2] > 200 > 10 > evaluated[1]


def test_an_image_is_the_one_that_openais_protocol_shows(models):
    files, file = {"model": models / "qwen35.gguf", "mmproj": models / "mmproj-qwen.gguf"}, noise(96, 64)
    with running(**files, ctx_size=1024) as server:
        client, short = client_of(server), {"temperature": 0, "num_predict": 8}
        same = chat_body([picture(data_url(file)), {"type": "text", "text": "What?"}], temperature=0, max_tokens=8)
        expected = ok(server.http.post(CHAT, json=same))

        reply = client.generate("m", "What?", images=[base64.b64encode(file).decode()], options=short)
        assert (reply.response, reply.prompt_eval_count) == (
            expected["choices"][0]["message"]["content"],
            expected["usage"]["prompt_tokens"],
        )
        assert "vision" in client.show("m").capabilities


def test_a_suffix_is_filled_in_as_on_v1_completions(models, tmp_path):
    with running(model=variant(models / "llama.gguf", tmp_path / "m.gguf", control_tokens=INFILL_TOKENS)) as server:
        same = {"prompt": "def f(", "suffix": "):", "temperature": 0, "max_tokens": 8}
        expected = ok(server.http.post("/v1/completions", json=same))["choices"][0]["text"]

        assert (
            client_of(server).generate("m", "def f(", "):", options={"temperature": 0, "num_predict": 8}).response
            == expected
        )
        shown = client_of(server).show("m")
        assert "insert" in shown.capabilities
        assert ".Suffix" in shown.template


def test_embeddings_cut_long_texts_unless_they_are_told_not_to():
    with running(model=imported(MINILM)) as server:
        client, long = client_of(server), "word " * 2000
        both, older = client.embed("m", ["a text", long]), np.array(client.embeddings("m", "a text").embedding)

        np.testing.assert_allclose(np.linalg.norm(both.embeddings, axis=1), 1, atol=1e-5)
        np.testing.assert_allclose(older / np.linalg.norm(older), both.embeddings[0], atol=1e-4)
        assert abs(np.linalg.norm(older) - 1) > 0.1
        assert (len(client.embed("m", "a", dimensions=8).embeddings[0]), client.embed("m", "").embeddings) == (8, [])
        assert (client.show("m").capabilities, client.ps().models[0].size > 0) == (["embedding"], True)
        with pytest.raises(ollama.ResponseError, match="too large"):
            client.embed("m", long, truncate=False)
