"""What is particular to the Messages protocol."""

import json
import re

import anthropic
import pytest

from server.api.blocks import Block
from tests.support.agents import TEMPLATE, anthropic_sdk, call, thought
from tests.support.exchanges import ok, refusal, scripted_server, user

PATH = "/v1/messages?beta=true"
LONG = "These are the rules of the house. " * 30
TOOLS = [{"name": "f", "input_schema": {"type": "object"}}, {"type": "web_search_20250305", "name": "web_search"}]


def send(server, *messages, **fields):
    return ok(server.http.post(PATH, json={"max_tokens": 200, "messages": messages or [user("hi")], **fields}))


def system(text):
    return {"role": "system", "content": text}


def tool_turn(id, result, **fields):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "f", "input": {}}]}
    return use, user([{"type": "tool_result", "tool_use_id": id, "content": result, **fields}])


def test_a_late_system_message_stays_in_its_place(server):
    send(server, user("question"), system("agent list"), system="rules")
    assert re.search("rules.*question.*agent list", server.prompts[-1], re.DOTALL)


def test_reminders_leave_each_prompt_a_prefix_of_the_next(server):
    history = [user("x"), *tool_turn("c1", "a"), system("reminder 1")]
    fields = {"system": LONG, "tools": TOOLS, "thinking": {"type": "adaptive"}}
    send(server, *history, **fields)
    send(server, *history, *tool_turn("c2", "b"), system("reminder 2"), **fields)
    assert server.prompts[-1].startswith(server.prompts[-2])
    assert "reminder 2" in server.prompts[-1]


@pytest.mark.parametrize(
    "shape",
    [
        lambda nonce: [{"type": "text", "text": nonce}, {"type": "text", "text": LONG}],
        lambda nonce: f"{nonce}\r\n{LONG}",
        lambda nonce: f"{nonce}{LONG}",
    ],
)
def test_a_nonce_before_the_system_text_does_not_defeat_the_cache(server, shape):
    send(server, system=LONG)
    for nonce in ("cch=aaaaa;", "cc_version=2.1.3.f00; cc_entrypoint=cli; cch=bbbbb;"):
        usage = send(server, system=shape(f"x-anthropic-billing-header: {nonce}"))["usage"]
        assert server.prompts[-1] == server.prompts[-2]
        assert usage["input_tokens"] == 1 and usage["cache_read_input_tokens"] > len(LONG)


@pytest.mark.parametrize(
    "fields, text, reason, sequence",
    [
        ({}, "Hello there.", "end_turn", None),
        ({"max_tokens": 5}, "Hello", "max_tokens", None),
        ({"max_tokens": 10**6}, "Hello there.", "end_turn", None),
        ({"stop_sequences": ["never", "the"]}, "Hello ", "stop_sequence", "the"),
    ],
)
def test_each_ending_has_its_stop_reason(server, fields, text, reason, sequence):
    asked = {"model": "m", "max_tokens": 100, "messages": [user("hi")], "timeout": 60} | fields
    messages = anthropic_sdk(server).messages
    with messages.stream(**asked) as stream:
        for message in (stream.get_final_message(), messages.create(**asked)):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)
            assert message.model == "served"


def test_thinking_can_be_turned_off_or_given_a_budget(server):
    send(server, thinking={"type": "disabled"})
    assert server.prompts[-1].endswith("</think>\n\n")
    server.script.reply = thought("Long thoughts. " * 10) + "Yes."
    whole, _ = send(server, thinking={"type": "adaptive"}, context_management={"edits": []})["content"]
    short, *_ = send(server, thinking={"type": "enabled", "budget_tokens": 20})["content"]
    assert 0 < short["thinking"].index("\n\nTime is up") <= 20 < len(whole["thinking"])


@pytest.mark.parametrize(("reasoning", "thinks"), [("auto", False), ("on", True)])
def test_the_model_thinks_unasked_only_if_the_server_says_so(models, reasoning, thinks):
    with scripted_server(models, chat_template=TEMPLATE, reasoning=reasoning) as server:
        send(server)
        assert server.prompts[-1].endswith("</think>\n\n") != thinks


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "f"}])
def test_tool_choice_forces_one_call(server, choice):
    server.script.reply = "?" + call("f")[1:] + "\n" + call("f")
    choice = choice | {"disable_parallel_tool_use": True}
    message = send(server, tools=TOOLS, tool_choice=choice, thinking={"type": "disabled"}, logit_bias={ord("<"): 5})
    assert [(block["type"], block["input"]) for block in message["content"]] == [("tool_use", {})]
    assert "web_search" not in server.prompts[-1]


def test_arguments_that_python_cannot_send_on_are_mended():
    block = Block("call", 0, fragments=['{"n": [1e999, 0.5], "s": "\\ud83d \\ud83e\\udd8a"}'])
    assert block.arguments() == {"n": ["1e999", 0.5], "s": "? 🦊"}


def test_an_output_format_constrains_the_answer(server):
    server.script.reply = '{"no":true}'
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    output = {"format": {"type": "json_schema", "schema": schema | {"additionalProperties": False}}}
    assert json.loads(send(server, output_config=output)["content"][0]["text"]) == {"ok": True}


def test_blocks_that_are_not_plain_text_are_read_or_noted(server):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "SECRET"}}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "the paper"}}
    found = {"type": "search_result", "source": "s", "title": "t", "content": [{"type": "text", "text": "the hit"}]}
    hidden = {
        "role": "assistant",
        "content": [{"type": "redacted_thinking", "data": "SECRET"}, {"type": "text", "text": "So."}],
    }
    turns = (*tool_turn("c1", [picture, found]), *tool_turn("c2", None, is_error=True))
    send(server, user([document]), hidden, user("and?"), *turns)
    assert re.search("the paper.*So.*image omitted.*the hit.*Error", server.prompts[-1], re.DOTALL)
    assert "SECRET" not in server.prompts[-1]


def test_overflow_has_the_wording_that_clients_match_and_can_still_be_counted(server):
    messages, asked = anthropic_sdk(server).messages, {"model": "m", "messages": [user("x" * 5000)]}
    size = messages.count_tokens(**asked).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**asked, max_tokens=1, stream=True)
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {size} tokens > 4096 maximum"}
    assert caught.value.body == {"type": "error", "error": error}


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [user([{"type": "tool_result"}])]}, "messages[0].content[0].tool_use_id"),
        ({"messages": [user([{"type": "tool_use", "id": "c", "name": "f"}])]}, "assistant"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ],
)
def test_a_bad_request_names_its_cause_in_the_protocols_shape(server, fields, cause):
    response = server.http.post(PATH, json={"messages": [user("hi")]} | fields)
    assert (response.json()["type"], refusal(response)["type"]) == ("error", "invalid_request_error")
    assert cause in refusal(response)["message"]


def test_a_wrong_key_is_refused_in_the_protocols_shape(models):
    asked = {"model": "m", "max_tokens": 5, "messages": [user("hi")]}
    with scripted_server(models, api_key="right") as server:
        assert anthropic_sdk(server, "right").messages.create(**asked).content[0].text == "Hello"
        with pytest.raises(anthropic.AuthenticationError) as caught:
            anthropic_sdk(server, "wrong").messages.create(**asked)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")


@pytest.mark.parametrize(("clear_at", "shown"), [("never", True), ("next_user_message", False)])
def test_a_system_message_can_be_cleared_by_the_next_users(server, clear_at, shown):
    history = [user("x"), system("for now") | {"clear_at": clear_at}]
    send(server, *history)
    send(server, *history, {"role": "assistant", "content": "Yes."}, user("y"))
    assert ["for now" in prompt for prompt in server.prompts[-2:]] == [True, shown]


def test_a_system_message_can_change_the_effort(server):
    send(server, user("x"), {"role": "system", "output_config": {"effort": "none"}}, thinking={"type": "adaptive"})
    assert server.prompts[-1].endswith("x<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
