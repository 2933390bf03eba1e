"""What holds for every dialect."""

from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server.chat.dialects import BY_NAME
from server.chat.reply.splitter import Splitter
from server.events import CallStart
from server.request import Tool
from tests.support.chat import (
    STRING,
    RefusedError,
    babble,
    calling,
    gather,
    play,
    request,
    tokens_of,
    tool,
    written_reply,
)
from tests.support.chat_calls import calls_and_tools, chunkings

every_dialect = pytest.mark.parametrize("name", BY_NAME)
every_syntax = pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm", "gemma4", "deepseek-v4"])

RICH = Tool(
    "edit",
    "",
    {
        "type": "object",
        "properties": {
            "path": {"type": "string", "pattern": "^[a-z]{1,4}$"},
            "mode": {"enum": ["add", "none", 3]},
            "count": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
            "force": {"type": "boolean"},
            "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}, "minItems": 1, "maxItems": 2},
            "note": {"type": "string", "minLength": 2, "maxLength": 5},
        },
        "required": ["edits", "path", "mode"],
        "$defs": {"Edit": {"type": "object", "properties": {"old": STRING, "new": STRING}, "required": ["old"]}},
    },
)


def answering(chat, name, tools, **fields):
    return chat(name).prepare(request(tools=tools, thinking=False, **fields))


def split(shape, chunks):
    splitter = Splitter(shape)
    return gather([part for chunk in chunks for part in splitter.feed(chunk)] + splitter.finish(cut=False))


@every_dialect
def test_the_dialect_is_found_from_the_template(chat, name):
    assert chat(name).dialect_name == name


@every_dialect
@settings(max_examples=15)
@given(data=st.data())
def test_any_call_comes_back_the_same_in_any_chunking(chat, name, data):
    calls, tools = data.draw(calls_and_tools(3 if BY_NAME[name].separator else 1))
    text = written_reply(chat(name), tools, calling(*calls))
    prepared = answering(chat, name, tools)

    for stream_arguments in (False, True):
        shape = replace(prepared.setup.shape, stream_arguments=stream_arguments)
        for chunks in ([text], list(text), data.draw(chunkings(text))):
            reply = split(shape, chunks)
            assert (reply.calls, reply.text) == (calls, "")


@every_dialect
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_lets_the_model_write_a_call_as_its_template_does(chat, name, choice):
    arguments = {"mode": "none", "count": None, "force": True, "edits": [{"old": '  "a"\n</b>\\'}], "path": "ab"}
    calls = [("edit", arguments), ("f", {})][: 2 if BY_NAME[name].separator else 1]
    tools = [RICH, tool({})]

    reply = play(answering(chat, name, tools, tool_choice=choice), written_reply(chat(name), tools, calling(*calls)))

    assert (reply.calls, reply.text, reply.finished.reason) == (calls, "", "tool_calls")


@every_dialect
def test_a_model_that_babbles_still_makes_valid_calls(chat, name):
    prepared = answering(chat, name, [RICH], tool_choice="required", parallel_tool_calls=False, reasoning_budget=3)
    replies = [babble(prepared, seed) for seed in range(6)]

    assert sum(len(reply.calls) for reply in replies) >= 4
    for reply in replies:
        assert reply.text == ""
        assert reply.finished.reason == ("tool_calls" if reply.calls else "length")
        for _, arguments in reply.calls:
            jsonschema.validate(arguments, RICH.parameters)


@every_dialect
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_anywhere_is_never_sent(chat, name, choice):
    tools = [tool({"p": STRING})]
    prepared, text = answering(chat, name, tools, tool_choice=choice), BY_NAME[name].write([("f", {"p": "ab"})])
    whole = len(tokens_of(prepared, text.removesuffix(BY_NAME[name].end.text)))

    for max_tokens in range(1, whole - 1):
        reply = play(prepared, text, max_tokens)
        assert reply.finished.reason == "length"
        assert not any(isinstance(event, CallStart) for event in reply.events)
        # With `auto`, what is not yet known to be a call is text.
        shown = reply.text.rstrip("\ufffd")
        assert shown == "" or (choice == "auto" and "ab" not in shown and text.startswith(shown))


@every_syntax
@pytest.mark.parametrize(
    "arguments",
    [
        {"path": "ab", "mode": "add"},
        {"path": "AB", "mode": "add", "edits": [{"old": ""}]},
        {"path": "ab", "mode": "other", "edits": [{"old": ""}]},
        {"path": "ab", "mode": "add", "edits": []},
        {"path": "ab", "mode": "add", "edits": [{"new": ""}]},
        {"path": "ab", "mode": "add", "edits": [{"old": ""}], "count": 10},
        {"path": "ab", "mode": "add", "edits": [{"old": ""}], "note": "too long"},
        {"path": "ab", "mode": "add", "edits": [{"old": ""}], "invented": 1},
    ],
)
def test_arguments_that_break_the_schema_cannot_be_written(chat, name, arguments):
    with pytest.raises(RefusedError):
        play(answering(chat, name, [RICH]), BY_NAME[name].write([("edit", arguments)]))


@every_syntax
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"type": "object"}, {"k": [1, {"j": None}], "s": "text"}),
        ({"properties": {"a": STRING}, "additionalProperties": {"type": "integer"}}, {"a": "1", "b": 2}),
        ({"$ref": "#/definitions/A", "definitions": {"A": {"properties": {"n": {"type": "number"}}}}}, {"n": 1}),
        ({"properties": {"child": {"$ref": "#"}, "s": STRING}}, {"child": {"child": {"s": "5"}}}),
        ({"allOf": [{"properties": {"a": STRING}}, {"properties": {"b": {"type": "integer"}}}]}, {"a": "1", "b": 2}),
        ({"oneOf": [{"properties": {"a": STRING}}, {"properties": {"b": {"type": "integer"}}}]}, {"b": 2}),
        ({"properties": {"a": {"type": ["string", "null"]}, "b": {"type": ["string", "null"]}}}, {"a": None, "b": "5"}),
        ({"properties": {f"p{index}": STRING for index in range(70)}}, {"p69": "z", "p0": "a"}),
        ({"properties": {"a": {"type": "text"}, "b": {"$ref": "#/nowhere"}}}, {"a": "x", "b": 1}),
        ({"properties": {"n": {"type": "integer", "minimum": 5, "maximum": 1}}, "required": ["n"]}, {"n": 3}),
        ({"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"$ref": "#/$defs/A"}}}, {}),
    ],
)
def test_unusual_schemas_still_allow_their_calls(chat, name, parameters, arguments):
    prepared = answering(chat, name, [Tool("f", "", parameters)], tool_choice="required")

    assert play(prepared, BY_NAME[name].write([("f", arguments)])).calls == [("f", arguments)]


@every_dialect
def test_parallel_tool_calls_false_ends_the_reply_after_one(chat, name):
    prepared = answering(chat, name, [tool({})], parallel_tool_calls=False)

    assert play(prepared, BY_NAME[name].write([("f", {})])).calls == [("f", {})]
    with pytest.raises(RefusedError):
        play(prepared, BY_NAME[name].write([("f", {})] * 2))


@every_dialect
def test_talk_of_the_opening_tag_stays_text(chat, name):
    text = f"Calls start with {BY_NAME[name].tag} here.\n\n"

    reply = play(answering(chat, name, [tool({})]), text)

    assert (reply.text, reply.calls, reply.finished.reason) == (text, [], "stop")


def test_a_json_answer_is_not_a_llama_call(chat):
    text = '{"name": "Fred", "parameters": {}}'

    assert play(answering(chat, "llama3", [tool({})]), text).text == text


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|channel|>final<|message|>Hi to=functions.f", "Hi to=functions.f", []),
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", "", [("f", {})]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.f<|message|>{}",
            "Wait.",
            [("f", {})],
        ),
    ],
)
def test_gpt_oss_messages_are_routed_by_their_headers(chat, text, content, calls):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

    reply = play(answering(chat, "gpt-oss", [tool({})]), thought + text)

    assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", content, calls)


@every_syntax
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {"a": {"type": "array", "items": STRING, "enum": ["x"]}}}, {"a": ["x"]}),
        ({"properties": {"a": {"type": "integer", "enum": ["1", "2"]}}}, {"a": 1}),
        ({"anyOf": [{"properties": {"a": STRING}, "required": ["a"]}], "additionalProperties": False}, {"a": "x"}),
        ({"type": "OBJECT", "properties": {"a": {"type": "STRING"}}}, {"a": "123"}),
    ],
)
def test_a_slip_in_a_tools_schema_does_not_cost_an_argument(chat, name, parameters, arguments):
    prepared = answering(chat, name, [Tool("f", "", parameters)])

    assert play(prepared, BY_NAME[name].write([("f", arguments)])).calls == [("f", arguments)]
