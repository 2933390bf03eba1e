"""Chat requests as clients really send them, and the internal request that each becomes."""

import json
import logging

import pytest

from server.api.inputs.body import parse_body
from server.api.openai.chat_body import ChatBody
from server.errors import RequestError
from server.request import Message, OutputFormat, Tool, ToolCall
from server.settings.http import HttpSettings
from tests.support.exchanges import chat, chat_body, scripted_server, text_of, user

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def translate(**fields):
    return parse_body(json.dumps(chat_body(**fields)).encode(), ChatBody, HttpSettings()).translate("id", "owner")


def message(**fields):
    return translate(messages=[fields]).input.messages[0]


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_null_or_absent_content_is_empty_text(role):
    assert message(role=role, content=None) == message(role=role) == Message(role, "")


def test_the_developer_role_is_system():
    assert message(role="developer", content="a") == Message("system", "a")


def test_parts_are_flattened_and_thinking_parts_are_reasoning():
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}, "b", {"text": "c"}]
    assert message(role="assistant", content=parts) == Message("assistant", "a\nb\nc", reasoning="hm")


def test_sound_becomes_a_note_and_a_warning(caplog):
    sound = {"type": "input_audio", "input_audio": {"data": "SECRET", "format": "wav"}}
    with caplog.at_level(logging.WARNING):
        content = message(role="tool", content=[{"type": "text", "text": "see"}, sound]).content
    assert content == "see\n[audio omitted: it cannot be read]"
    assert "audio" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("given", "text"),
    [({"p": "é", "a": 1}, '{"p": "é", "a": 1}'), ('{"p":"a"}', '{"p":"a"}'), ('{"p":"ab', '{"p":"ab'), (None, "{}")],
)
def test_arguments_come_as_an_object_or_as_text_that_may_be_broken(given, text):
    assert message(role="assistant", tool_calls=[call(given)]).tool_calls == (ToolCall("c1", "f", text),)


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_reasoning_has_two_names(name):
    assert message(role="assistant", **{name: "MARK"}).reasoning == "MARK"


def test_lone_surrogates_are_replaced_and_pairs_are_kept():
    assert message(role="user", content="a\ud83d 🦊 \udc00 \\ud83d").content == "a\ufffd 🦊 \ufffd \\ud83d"


def test_a_tool_needs_only_a_name_and_hosted_tools_are_skipped():
    tools = [{"type": "web_search"}, {"type": "function", "function": {"name": "f", "description": None}}]
    assert translate(tools=tools).input.tools == (Tool("f", "", {}),)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ("auto", None, "fg")),
        ("none", ("none", None, "fg")),
        ("required", ("required", None, "fg")),
        (TOOLS[1], ("required", "g", "fg")),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, ("required", None, "g")),
    ],
)
def test_tool_choice(choice, expected):
    given = translate(tools=TOOLS, tool_choice=choice).input
    assert (given.tool_choice, given.named_tool, "".join(tool.name for tool in given.tools)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "text"}, "grammar": ""}, None),
        ({"response_format": {"type": "json_object"}}, OutputFormat({"type": "object"})),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, OutputFormat(SCHEMA)),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, OutputFormat(SCHEMA)),
        ({"json_schema": SCHEMA}, OutputFormat(SCHEMA)),
        ({"json_schema": {}}, OutputFormat({})),
        ({"grammar": 'root ::= "a"'}, OutputFormat(grammar='root ::= "a"')),
    ],
)
def test_output_formats(fields, expected):
    assert translate(**fields).output_format == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, None, None)),
        ({"reasoning_effort": "high"}, (None, "high", None)),
        ({"reasoning_effort": "none"}, (False, None, None)),
        ({"reasoning": {"effort": "low", "max_tokens": 9}}, (None, "low", 9)),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, (True, None, 7)),
        ({"thinking": {"type": "disabled"}}, (False, None, None)),
        ({"enable_thinking": False}, (False, None, None)),
        ({"chat_template_kwargs": {"enable_thinking": False}}, (False, None, None)),
        ({"reasoning_budget_tokens": 0}, (None, None, 0)),
    ],
)
def test_ways_to_ask_for_reasoning(fields, expected):
    given = translate(**fields).input
    assert (given.thinking, given.reasoning_effort, given.reasoning_budget) == expected


@pytest.mark.parametrize(
    ("fields", "drafts"),
    [
        ({}, True),
        ({"speculative": False}, False),
        ({"speculative.n_max": 0}, False),
        ({"speculative": {"n_max": 0}}, False),
        ({"speculative.n_max": 8}, True),
    ],
)
def test_a_request_can_turn_drafts_off(fields, drafts):
    assert translate(**fields).drafts is drafts


def test_sampling_holds_only_what_was_set():
    assert translate(top_p=None, unknown=1).sampling == {}
    assert translate(temperature=0, seed=-1).sampling == {"temperature": 0, "seed": None}
    assert translate(logit_bias={"5": 2}).sampling == {"logit_bias": {5: 2}}
    assert translate(logit_bias=[[5, False]]).sampling == {"logit_bias": {5: float("-inf")}}
    assert 0 <= translate(seed=2**62).sampling["seed"] < 2**32 - 1


@pytest.mark.parametrize("samplers", [["top_k", "tfs_z", "Temp"], "kft"])
@pytest.mark.parametrize("breakers", [["\n", ","], '["\\n", ","]'])
def test_sampler_lists_are_read_as_front_ends_send_them(samplers, breakers):
    sampling = translate(samplers=samplers, dry_sequence_breakers=breakers).sampling
    assert sampling == {"samplers": ("top_k", "temperature"), "dry_sequence_breakers": ("\n", ",")}


def test_a_long_list_inside_a_string_is_refused_unread():
    with pytest.raises(RequestError) as caught:
        translate(dry_sequence_breakers=json.dumps(["a"] * 20_000))
    assert caught.value.param == "dry_sequence_breakers"


def test_the_newer_name_for_the_token_limit_wins():
    assert translate(max_tokens=5, max_completion_tokens=7).max_tokens == 7
    assert translate(max_tokens=-1).max_tokens is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [user("a"), {"role": "SECRET"}]}, "messages[1].role"),
        ({"messages": [{"content": "SECRET"}]}, "messages[0].role"),
        ({"messages": [user(["SECRET", 5])]}, "messages[0].content[1]"),
        ({"temperature": "SECRET"}, "temperature"),
        ({"temperature": "NaN"}, "temperature"),
        ({"n": 0}, "n"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
        ({"grammar": "SECRET", "json_schema": SCHEMA}, "grammar"),
    ],
)
def test_a_wrong_field_is_named_and_never_quoted(fields, param):
    with pytest.raises(RequestError) as caught:
        translate(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert "SECRET" not in caught.value.message


def test_the_servers_system_prompt_and_stop_strings_yield_to_a_requests_own(models):
    with scripted_server(models, "one two three", system_prompt="Arr.", reverse_prompt=("two",)) as server:
        assert (text_of(chat(server)), "Arr." in server.prompts[-1]) == ("one ", True)
        own = chat(server, messages=[{"role": "system", "content": "Mine."}, user("hi")], stop="three")
        assert (text_of(own), "Arr." in server.prompts[-1]) == ("one two ", False)
