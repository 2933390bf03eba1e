"""No field is ignored in silence: it is honoured, or refused by its name, or cannot change the reply."""

import json

import anthropic.types.beta.message_create_params as messages_params
import openai.types.chat.completion_create_params as chat_params
import openai.types.completion_create_params as text_params
import openai.types.responses.response_create_params as responses_params
import pytest

from server.api.anthropic.schema import MessagesBody
from server.api.openai.chat_body import ChatBody
from server.api.openai.completions import CompletionBody
from server.api.responses.schema import ResponsesBody
from tests.support.agents import anthropic_sdk, call, thought
from tests.support.exchanges import CHAT, chat, chat_body, ok, refusal, scripted_server, sdk, text_of, user

RESPONSES, MESSAGES, TEXT = "/v1/responses", "/v1/messages", "/v1/completions"
BODIES = {CHAT: chat_body(), TEXT: {"prompt": "x"}, RESPONSES: {"input": "x"}, MESSAGES: chat_body()}
BODIES["/completion"] = BODIES[TEXT]
# About accounts, billing, caching, transport, or the hosted tools and images that are never there.
CHANGE_NOTHING = """access_programs background_options betas billing_policy cache_control diagnostics
fallback_credit_token fallbacks image inference_geo max_tool_calls metadata prompt_cache_key prompt_cache_retention
safety_identifier server_timeout_minutes service_tier speed storage_routing store stream_options user user_profile_id
workspace_id"""


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def compaction_at(tokens):
    return {"edits": [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": tokens}}]}


def prompt_of(server, path, **body):
    ok(server.http.post(path, json=body))
    return server.prompts[-1]


@pytest.mark.parametrize(
    ("params", "body"),
    [
        (chat_params.CompletionCreateParamsBase, ChatBody),
        (text_params.CompletionCreateParamsBase, CompletionBody),
        (responses_params.ResponseCreateParamsBase, ResponsesBody),
        (messages_params.MessageCreateParamsBase, MessagesBody),
    ],
)
def test_each_field_of_the_sdks_is_read_or_refused_or_changes_nothing(params, body):
    assert set(params.__annotations__) - {*body.model_fields, *body.refused, *CHANGE_NOTHING.split()} == set()


@pytest.mark.parametrize(
    ("path", "name", "refused", "harmless"),
    [
        *((path, "min_tokens", 5, 0) for path in BODIES),
        ("/v1/responses", "t_max_predict_ms", 50, -1),
        ("/completion", "grammar_lazy", True, False),
        (CHAT, "modalities", ["text", "audio"], ["text"]),
        (CHAT, "samplers", ["top_k", "top_q"], ["top_k", "tfs_z"]),
        (CHAT, "format", "yaml", ""),
        (CHAT, "min_tokens", 5, 0),
        (TEXT, "best_of", 3, 1),
        (RESPONSES, "grammar", 'root ::= "a"', None),
        (MESSAGES, "n", 2, 1),
        (MESSAGES, "context_management", compaction_at(4000), compaction_at(5000)),
        (CHAT, "dry_sequence_breakers", list(map(str, range(65))), ["a"] * 65),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name_unless_it_asks_for_nothing(
    server, path, name, refused, harmless
):
    assert name in refusal(server.http.post(path, json=BODIES[path] | {name: refused}))["message"]
    ok(server.http.post(path, json=BODIES[path] | {name: harmless}))


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"guided_json": {"const": 7}}, "7"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"structured_outputs": {"json": {"const": 7}}}, "7"),
        ({"format": {"const": 7}}, "7"),
        ({"response_format": {"json_schema": {"schema": {"const": 7}}, "schema": {"const": 8}}}, "7"),
        ({"guided_choice": ['"é\\\n']}, '"é\\\n'),
        ({"structured_outputs": {"choice": ["Help", "No"]}}, "Help"),
    ],
)
def test_other_servers_ways_to_ask_for_a_format_are_honoured(server, fields, answer):
    assert text_of(chat(server, temperature=0, **fields)).strip(" ") == answer


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        (CHAT, {"type": "tool", "name": "f", "input_schema": {}}),
        (RESPONSES, {"type": "Function", "name": "f", "parameters": {}}),
        (MESSAGES, {"type": "function", "function": {"name": "f"}}),
    ],
)
def test_a_clients_tool_under_a_wrong_type_is_not_skipped_as_a_hosted_one(server, path, tool):
    assert "a type that" in refusal(server.http.post(path, json=BODIES[path] | {"tools": [tool]}))["message"]


def test_many_choices_cannot_each_have_many_breakers(server):
    body = chat_body(n=17, dry_sequence_breakers=list(map(str, range(64))))
    assert refusal(server.http.post(CHAT, json=body))["code"] == "limit_exceeded"


def test_ollamas_format_json_asks_for_an_object():
    assert ChatBody(**chat_body(format="json")).output_format().schema == {"type": "object"}


def test_vllms_repetition_penalty_is_the_repeat_penalty(server):
    assert (
        chat(server, repetition_penalty=1.5, verbose=True)["__verbose"]["generation_settings"]["repeat_penalty"] == 1.5
    )


def test_verbosity_and_the_reach_of_reasoning_get_to_the_prompt(server):
    assert "brief" in prompt_of(server, CHAT, **chat_body(verbosity="low"))
    assert "in detail" in prompt_of(server, RESPONSES, input="x", text={"verbosity": "high"})
    history = [user("a"), {"type": "reasoning", "content": "Old thought"}, assistant("b"), user("c")]
    for context, kept in (("all_turns", True), ("current_turn", False)):
        assert ("Old thought" in prompt_of(server, RESPONSES, input=history, reasoning={"context": context})) == kept


def test_a_custom_tool_is_called_and_replayed_in_a_chat(server):
    tools, server.script.reply = [{"type": "custom", "custom": {"name": "sh"}}], call("sh", input='ls "é"')
    message = sdk(server).chat.completions.create(**chat_body(tools=tools)).choices[0].message
    (made,) = message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "sh", 'ls "é"')
    lines = server.http.post(CHAT, json=chat_body(tools=tools, stream=True)).text
    assert lines.count('"tool_calls":[') == lines.count(r'"custom":{"name":"sh","input":"ls \"é\""}') == 1

    history = [user("hi"), message.to_dict(), {"role": "tool", "tool_call_id": made.id, "content": "a.txt"}]
    assert server.script.reply in prompt_of(server, CHAT, messages=history, tools=tools)


def test_the_older_functions_get_the_older_reply(server):
    body = chat_body(functions=[{"name": "f"}, {"name": "g"}], function_call={"name": "g"})
    server.script.reply = call("g")
    (whole,) = sdk(server).chat.completions.create(**body).choices
    assert (whole.finish_reason, whole.message.tool_calls) == ("function_call", None)
    assert whole.message.function_call.to_dict() == {"name": "g", "arguments": "{}"}
    choices = [chunk.choices[0] for chunk in sdk(server).chat.completions.create(**body, stream=True)]
    pieces = [choice.delta.function_call for choice in choices if choice.delta.function_call]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("g", "{}")
    assert choices[-1].finish_reason == "function_call"


def test_a_compaction_block_stands_for_all_before_it_and_a_failed_one_for_nothing(server):
    def prompt(summary):
        turn = assistant({"type": "compaction", "content": summary}, {"type": "text", "text": "Then"})
        return prompt_of(server, MESSAGES, system="Rules", messages=[user("Long ago"), turn, user("Now")])

    assert "Long ago" not in prompt("In short")
    assert all(words in prompt("In short") for words in ("Rules", "In short", "Then", "Now"))
    turns = [user("Long ago"), assistant({"type": "text", "text": "Then"}), user("Now")]
    assert prompt(None) == prompt_of(server, MESSAGES, system="Rules", messages=turns)


def test_a_deferred_tool_is_shown_once_a_search_has_found_it(server):
    tools = [{"name": "search"}, {"name": "rare", "description": "Seldom used", "defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "rare"}]}
    history = [user("hi"), assistant({"type": "tool_use", "id": "a", "name": "search"}), user([found])]
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}

    assert "Seldom" not in prompt_of(server, MESSAGES, tools=tools, messages=history[:1])
    assert "Seldom" in prompt_of(server, MESSAGES, tools=tools, messages=history)
    assert "Seldom" in prompt_of(server, MESSAGES, tools=[hosted, *tools], messages=history[:1])


def test_the_clients_own_tool_search_loads_deferred_tools_in_responses(server):
    rare = {"type": "function", "name": "rare", "description": "Seldom used", "defer_loading": True}
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}, rare]
    server.script.reply = call("tool_search")
    with sdk(server).responses.stream(model="m", input="hi", tools=tools) as stream:
        response = stream.get_final_response()
    (search,) = response.output
    assert (search.type, search.arguments, "Seldom" in server.prompts[-1]) == ("tool_search_call", {}, False)

    output = {"type": "tool_search_output", "call_id": search.call_id, "tools": [rare]}
    assert "Seldom" in prompt_of(server, RESPONSES, tools=tools, previous_response_id=response.id, input=[output])
    assert "Seldom" in prompt_of(server, RESPONSES, tools=[{"type": "tool_search"}, rare], input="hi")


def test_an_omitted_thought_is_not_shown_and_still_comes_back_in_the_next_prompt(server):
    server.script.reply = thought("A secret plan") + "Done"
    body = {"model": "m", "max_tokens": 99, "thinking": {"type": "adaptive", "display": "omitted"}}
    with anthropic_sdk(server).messages.stream(**body, messages=[user("hi")]) as stream:
        reply = stream.get_final_message().to_dict()
    assert "secret" not in json.dumps(reply)

    history = [user("hi"), assistant(*reply["content"]), user("a"), assistant(*reply["content"]), user("b")]
    assert prompt_of(server, MESSAGES, messages=history).count("A secret plan") == 2
    clearing = {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}]}
    assert prompt_of(server, MESSAGES, messages=history, context_management=clearing).count("A secret plan") == 1


def test_a_message_that_fills_the_context_says_so(server):
    create = anthropic_sdk(server).messages.create
    reasons = [create(model="m", max_tokens=limit, messages=[user("x" * 4051)]).stop_reason for limit in (2, 99)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_anthropics_sdk_lists_the_model(server):
    assert [(model.id, model.max_input_tokens) for model in anthropic_sdk(server).models.list()] == [("served", 4096)]


def test_auto_truncation_drops_the_oldest_turns_and_only_when_it_must(server):
    turns = [each for n in range(10) for each in (user(f"<q{n}>" + "x" * 500), assistant(f"<a{n}>"))]
    body = {"instructions": "Rules", "max_output_tokens": 1000}
    assert refusal(server.http.post(RESPONSES, json=body | {"input": turns[:-1]}))["code"] == "context_length_exceeded"

    body["truncation"] = "auto"
    prompt = prompt_of(server, RESPONSES, **body, input=turns[:-1])
    assert ("Rules" in prompt, [n for n in range(10) if f"<q{n}>" in prompt]) == (True, [5, 6, 7, 8, 9])
    assert "<q0>" in prompt_of(server, RESPONSES, **body, input=turns[:13])
    assert refusal(server.http.post(RESPONSES, json=body | {"input": "x" * 5000}))["code"] == "context_length_exceeded"


def test_prewarm_fills_the_cache_and_writes_nothing(server):
    body = {"model": "m", "input": "Keep this warm. " * 10}
    warmed = sdk(server).responses.create(**body, prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    assert sdk(server).responses.create(**body).usage.input_tokens_details.cached_tokens > 160
    assert refusal(server.http.get(f"{RESPONSES}/{warmed.id}?stream=true"))["param"] == "stream"


def test_a_response_says_that_it_is_stored_only_if_it_is(models, server):
    assert ok(server.http.post(RESPONSES, json={"input": "x"}))["store"] is True
    with scripted_server(models, responses_store=0) as forgetful:
        assert ok(forgetful.http.post(RESPONSES, json={"input": "x"}))["store"] is False


@pytest.mark.parametrize(
    "part", [{"type": "input_text", "text": "Look."}, {"type": "encrypted_content", "encrypted_content": "Look."}]
)
def test_what_one_agent_sends_another_reaches_the_model(server, part):
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": [part]}
    ok(server.http.post("/v1/responses", json={"input": [item]}))
    assert "user\nMessage from /root:\nLook." in server.prompts[-1]


def test_a_configuration_update_changes_the_effort_or_is_refused(server):
    def post(**update):
        items = [user("x"), {"type": "configuration_update", **update}]
        return server.http.post("/v1/responses", json={"input": items, "reasoning": {"effort": "high"}})

    ok(post(reasoning={"effort": "none"}))
    assert server.prompts[-1].endswith("x<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert "configuration_update" in refusal(post(tools={"remove": [{"name": "f"}]}))["message"]


def test_responses_takes_a_reasoning_budget(server):
    server.script.reply = thought("Long thoughts. " * 10) + "Yes."
    reply = ok(server.http.post("/v1/responses", json={"input": "x", "reasoning_budget_tokens": 20}))
    assert 0 < reply["output"][0]["content"][0]["text"].index("\n\nTime is up") <= 20


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_more_than_64_choices_can_have_log_probabilities(models, path):
    asked = {"prompt": "x", "logprobs": 1} if path != CHAT else chat_body(logprobs=True)
    with scripted_server(models, max_choices=100) as server:
        assert len(ok(server.http.post(path, json=asked | {"n": 65, "max_tokens": 1}))["choices"]) == 65
