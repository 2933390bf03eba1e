"""A success is valid: an answer under a format, and a call to a strict tool, fit the whole of their schema."""

import json
import random

import jsonschema
import numpy as np
import psutil
import pytest

from tests.support.agents import TEMPLATE, call, thought
from tests.support.exchanges import CHAT, chat_body, ok, refusal, scripted_server, streamed, text_of, user
from tests.support.schemas import draw_case, is_valid, keywords_of
from tests.support.servers import running

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
UNIQUE = {"type": "array", "items": INTEGER, "uniqueItems": True}
UUID = "123e4567-e89b-{}2d3-a456-426614174000"
PATHS = {"chat": CHAT, "responses": "/v1/responses", "messages": "/v1/messages"}


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False}


def formatted(schema, protocol="chat", **fields):
    form = {"type": "json_schema", "name": "n", "schema": schema}
    if protocol == "responses":
        return {"input": "hi", "text": {"format": form}, **fields}
    if protocol == "messages":
        return chat_body(output_config={"format": form}, max_tokens=200, thinking={"type": "adaptive"}, **fields)
    return chat_body(response_format={"type": "json_schema", "json_schema": form}, **fields)


def with_tool(schema, protocol="chat", strict=True, **fields):
    function = {"name": "f", "parameters": schema, "strict": strict}
    if protocol == "responses":
        return {"input": "hi", "tools": [{"type": "function", **function}], **fields}
    if protocol == "messages":
        return chat_body(tools=[{"name": "f", "input_schema": schema, "strict": strict}], max_tokens=200, **fields)
    return chat_body(tools=[{"type": "function", "function": function}], **fields)


def value_of(choice):
    """The arguments of the one call, or else the answer."""
    [made] = choice["message"].get("tool_calls") or [None]
    return json.loads(made["function"]["arguments"] if made else choice["message"]["content"])


@pytest.fixture
def in_turn(server, monkeypatch):
    """Gives each try the next of some replies."""

    def script(*replies):
        waiting = iter(replies)
        monkeypatch.setattr(server.service.engine, "script", lambda prompt: next(waiting))

    return script


@pytest.mark.parametrize(
    ("schema", "good", "bad", "cause"),
    [
        (UNIQUE, "[1, 2]", "[1, 1]", "$.v breaks `uniqueItems`"),
        ({"propertyNames": {"maxLength": 1}}, '{"a": 1}', '{"ab": 1}', "$.v breaks `maxLength`"),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 2}}, "6", "7", "$.v breaks `multipleOf`"),
        ({"oneOf": [INTEGER, {"minimum": 5}]}, "1", "7", "$.v breaks `oneOf`"),
        ({"items": {"pattern": "^(?!a)"}}, '["b"]', '["b", "a"]', "$.v[1] breaks `pattern`"),
        ({"pattern": r"^(?!a)[\w-.]+$"}, '"b-."', '"b\\n"', "$.v breaks `pattern`"),
        ({"format": "uuid4"}, f'"{UUID.format(4)}"', f'"{UUID.format(1)}"', "$.v breaks `format`"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"', "$.v breaks `format`"),
        ({"minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}', "the key 'a' more than once"),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, "2", "1", "$.v breaks `exclusiveMinimum`"),
        ({**UNIQUE, "nullable": True, "description": None}, "null", "[1, 1]", "$.v breaks `uniqueItems`"),
        ({"items": [UNIQUE]}, "[[1], [1, 1]]", "[[1, 1]]", "$.v[0] breaks `uniqueItems`"),
        ({"type": "number"}, "1e300", "1e999", "too large"),
    ],
)
def test_what_a_grammar_lets_through_is_no_success_unless_it_is_valid(server, schema, good, bad, cause):
    for body, frame in (
        (formatted(holding(schema)), '{"v": %s}'),
        (with_tool(holding(schema)), call("f", v="%s").replace('"%s"', "%s")),
    ):
        server.script.reply = frame % good
        [choice] = ok(server.http.post(CHAT, json=body))["choices"]
        assert value_of(choice) == {"v": json.loads(good)}

        server.script.reply = frame % bad
        response = server.http.post(CHAT, json=body | {"max_tokens": len(frame % bad) + 1})
        if response.status_code == 200:
            # The grammar itself has turned the model away.
            [choice] = response.json()["choices"]
            assert choice["finish_reason"] == "length" or value_of(choice) != {"v": json.loads(bad)}
        else:
            assert cause in refusal(response, 422)["message"]


def test_a_reply_that_was_not_sent_is_tried_again_from_the_cache(server, in_turn):
    in_turn('{"v": [1, 1]}', '{"v": [2, 2]}', '{"v": [1, 2]}')

    reply = ok(server.http.post(CHAT, json=formatted(holding(UNIQUE), messages=[user("Never asked before.")])))

    assert text_of(reply) == '{"v": [1, 2]}'
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= reply["usage"]["prompt_tokens"] - 1


def test_only_the_invalid_choice_is_tried_again(server, in_turn):
    in_turn('{"v": [1]}', '{"v": [2, 2]}', '{"v": [3]}')

    choices = ok(server.http.post(CHAT, json=formatted(holding(UNIQUE), n=2)))["choices"]

    assert [choice["message"]["content"] for choice in choices] == ['{"v": [1]}', '{"v": [3]}']


def test_a_streamed_call_is_tried_again_before_any_of_it_is_sent(server, in_turn):
    in_turn(call("f", v=[7, 7]), call("f", v=[1, 2]))

    sent = json.dumps(streamed(server, with_tool(holding(UNIQUE))))

    assert "[1, 2]" in sent
    assert "[7, 7]" not in sent


def test_a_greedy_request_is_not_given_the_same_try_again(models):
    schema = {"enum": ["a", "b"], "not": {"pattern": "a"}}
    biases = {"a": 99.1, "b": 99, "\\": False}
    with running(model=models / "llama.gguf") as server:
        body = formatted(schema, temperature=0, logit_bias=biases)
        first = text_of(ok(server.http.post(CHAT, json=body | formatted({"enum": ["a", "b"]}))))
        schema["not"]["pattern"] = json.loads(first)
        responses = [server.http.post(CHAT, json=body | {"seed": seed}) for seed in range(4)]

    assert {text_of(r.json()) for r in responses if r.status_code == 200} == {'"a"', '"b"'} - {first}


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("asking", [formatted, with_tool])
def test_the_error_has_each_protocols_own_form(server, protocol, asking):
    server.script.reply = thought("Hm.") + ('{"v": [7, 7]}' if asking is formatted else call("f", v=[7, 7]))
    body, asked = asking(holding(UNIQUE), protocol), len(server.prompts)

    whole = server.http.post(PATHS[protocol], json=body)
    assert "$.v breaks `uniqueItems`" in refusal(whole, 422)["message"]
    assert whole.json().get("type") == ("error" if protocol == "messages" else None)
    assert len(server.prompts) - asked == 3

    *earlier, last = streamed(server, body, PATHS[protocol])
    assert last.get("type") == {"chat": None, "responses": "response.failed", "messages": "error"}[protocol]
    assert "$.v breaks `uniqueItems`" in last.get("response", last)["error"]["message"]
    assert asking is formatted or "7, 7" not in json.dumps([earlier, last])


def test_a_call_to_a_tool_that_is_not_strict_goes_out_as_it_was_written(server):
    server.script.reply = call("f", v=[7, 7])

    [choice] = ok(server.http.post(CHAT, json=with_tool(holding(UNIQUE), strict=False)))["choices"]

    assert value_of(choice) == {"v": [7, 7]}


def test_an_answer_that_is_cut_off_says_so(server):
    server.script.reply = '{"v": "a END b"}'
    body = formatted(holding(STRING))

    assert ok(server.http.post(CHAT, json=body | {"max_tokens": 4}))["choices"][0]["finish_reason"] == "length"
    assert "`stop` string" in refusal(server.http.post(CHAT, json=body | {"stop": "END"}), 422)["message"]


def test_an_answer_is_checked_with_its_prefill_and_without_its_thought(models):
    with scripted_server(models, chat_template=TEMPLATE, reasoning_format="none") as server:

        def status(reply, *prefill):
            server.script.reply = reply
            messages = [user("hi"), *({"role": "assistant", "content": text} for text in prefill)]
            return server.http.post(CHAT, json=formatted(UNIQUE, messages=messages)).status_code

        assert [status(" 2]", "[1,"), status(" 1]", "[1,"), status("[1]", "Here it is:")] == [200, 422, 200]
        assert [status(thought("Hm.") + "[1]"), status(thought("Hm.") + "[1, 1]")] == [200, 422]


@pytest.mark.parametrize("asking", [formatted, with_tool])
def test_a_schema_that_cannot_be_checked_is_refused_before_any_token(server, asking, tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    asked = len(server.prompts)

    for schema, cause in (({"$ref": other.as_uri()}, "other.json"), ({"pattern": "("}, "$.properties.v.pattern")):
        assert cause in refusal(server.http.post(CHAT, json=asking(holding(schema), stream=True)))["message"]
    assert len(server.prompts) == asked


def test_a_check_that_would_never_end_is_stopped_and_leaves_no_process(models):
    body = formatted({"pattern": r"^(?![\w-.]x)(?=(a|aa)+$)"})
    before = psutil.Process().children()
    with scripted_server(models, json.dumps("a" * 99 + "b"), max_check_seconds=0.2) as server:
        assert "--max-check-seconds" in refusal(server.http.post(CHAT, json=body))["message"]
        server.script.reply = '"aa"'
        assert text_of(ok(server.http.post(CHAT, json=body))) == '"aa"'
    assert set(psutil.Process().children()) <= set(before)


def test_a_model_that_writes_at_random_gets_no_success_that_is_invalid(server, monkeypatch):
    cases, used = [], set()
    for schema, _ in (draw_case(random.Random(seed)) for seed in range(200)):
        if len(cases) < 20 or not keywords_of(schema) <= used:
            cases.append(schema)
            used |= keywords_of(schema)
    assert used >= {*jsonschema.Draft202012Validator.VALIDATORS, "then", "else", "minContains", "maxContains"}
    vocabulary, target, chance = (
        server.service.engine.vocabulary,
        server.service.engine.target,
        np.random.default_rng(0),
    )
    # Chance alone would seldom end a string or a number, and would spend its tokens on white space and escapes.
    likings = {b'"': 6, b",": 3, b"}": 5, b"]": 5, b":": 3, b"\\": -9} | dict.fromkeys([b" ", b"\t", b"\n", b"\r"], -9)
    liked = np.array([likings.get(vocabulary.piece(token)[:1], 0) for token in range(vocabulary.size)])
    evaluate = target.evaluate

    def at_random(spans):
        results = evaluate(spans)
        for rows in results:
            rows.logits[:] = liked + chance.gumbel(size=rows.logits.shape)
        return results

    monkeypatch.setattr(target, "evaluate", at_random)
    options = {"temperature": 0, "max_tokens": 300, "speculative": False, "reasoning_effort": "none"}
    valid = refused = 0
    for number, schema in enumerate(cases):
        calling = with_tool(schema, tool_choice="required", parallel_tool_calls=False)
        response = server.http.post(CHAT, json=(formatted(schema) if number % 4 else calling) | options)
        if response.status_code == 422:
            refused += 1
        elif (choice := ok(response)["choices"][0])["finish_reason"] != "length":
            assert is_valid(schema, value_of(choice)), (schema, choice)
            valid += 1
    # Each ending must have been seen: about half of such replies are valid.
    assert min(valid, refused) >= 4


def test_a_second_try_is_not_refused_for_a_full_queue(models):
    replies = iter(['{"v": [7, 7]}', '{"v": [1]}', '{"v": [2]}'])
    slow = {"parallel": 1, "seconds_per_pass": 0.02, "spec_type": "none"}
    with scripted_server(models, engine=slow, max_queue=0) as server:
        server.service.engine.script = lambda _: next(replies)
        reply = ok(server.http.post(CHAT, json=formatted(holding(UNIQUE), n=2)))
    assert sorted(value_of(choice)["v"] for choice in reply["choices"]) == [[1], [2]]


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_only_a_strict_format_keeps_the_order_of_its_keys(server, protocol):
    server.script.reply = '{"verdict": true, "reason": false}'
    schema = {
        "properties": {"reason": {"type": "boolean"}, "verdict": {"type": "boolean"}},
        "required": ["verdict", "reason"],
    }

    def keys(strict):
        body = formatted(
            schema | {"type": "object"}, protocol, temperature=0, logit_bias={" ": -5, "\n": -9, "\t": -9, "\r": -9}
        )
        (body["text"]["format"] if "text" in body else body["response_format"]["json_schema"])["strict"] = strict
        reply = ok(server.http.post(PATHS[protocol], json=body))
        return list(json.loads(text_of(reply) if protocol == "chat" else reply["output"][-1]["content"][0]["text"]))

    assert (keys(False), keys(True)) == (["verdict", "reason"], ["reason", "verdict"])


@pytest.mark.parametrize(("protocol", "field"), [("chat", "timings"), ("responses", "usage"), ("messages", "usage")])
def test_a_later_try_says_that_it_is_one(server, in_turn, protocol, field):
    in_turn('{"v": [7, 7]}', '{"v": [1]}', '{"v": [2]}')
    replies = [ok(server.http.post(PATHS[protocol], json=formatted(holding(UNIQUE), protocol))) for _ in range(2)]

    assert [reply[field].get("tries", 1) for reply in replies] == [2, 1]
