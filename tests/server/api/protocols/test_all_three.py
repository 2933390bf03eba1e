"""Chat, Responses and Messages are translations of one request and one event stream."""

import json

import pytest

from server.errors import RequestError
from tests.support.agents import TEMPLATE, anthropic_sdk, call, thought
from tests.support.exchanges import CHAT, ok, scripted_server, sdk, streamed, unread_request, user, wait_for_load
from tests.support.servers import running

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Read a file"}
A, B = '{"path":"a.py"}', '{"path":"b.py"}'

CHAT_BODY = {
    "tools": [{"type": "function", "function": READ | {"parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        user([{"type": "text", "text": "Compare"}, {"type": "text", "text": "these 🦊"}]),
        {
            "role": "assistant",
            "content": "Reading.",
            "reasoning_content": "I need both.",
            "tool_calls": [
                {"id": "c1", "type": "function", "function": {"name": "read", "arguments": A}},
                {"id": "c2", "type": "function", "function": {"name": "read", "arguments": B}},
            ],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "one"},
        {"role": "tool", "tool_call_id": "c2", "content": "two"},
        user("Well?"),
    ],
}
RESPONSES_BODY = {
    "tools": [{"type": "function", **READ, "parameters": SCHEMA}],
    "instructions": "Be brief.",
    "input": [
        user([{"type": "input_text", "text": "Compare"}, {"type": "input_text", "text": "these 🦊"}]),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "I need both."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Reading."}]},
        {"type": "function_call", "call_id": "c1", "name": "read", "arguments": A},
        {"type": "function_call", "call_id": "c2", "name": "read", "arguments": B},
        {"type": "function_call_output", "call_id": "c1", "output": "one"},
        {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "two"}]},
        user("Well?"),
    ],
}
MESSAGES_BODY = {
    "thinking": {"type": "adaptive"},
    "tools": [READ | {"input_schema": SCHEMA}],
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        user([{"type": "text", "text": "Compare"}, {"type": "text", "text": "these 🦊"}]),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I need both.", "signature": "any"},
                {"type": "text", "text": "Reading."},
                {"type": "tool_use", "id": "c1", "name": "read", "input": json.loads(A)},
                {"type": "tool_use", "id": "c2", "name": "read", "input": json.loads(B)},
            ],
        },
        user(
            [
                {"type": "tool_result", "tool_use_id": "c1", "content": "one"},
                {"type": "tool_result", "tool_use_id": "c2", "content": [{"type": "text", "text": "two"}]},
                {"type": "text", "text": "Well?"},
            ]
        ),
    ],
}
BODIES = {CHAT: CHAT_BODY, RESPONSES: RESPONSES_BODY, MESSAGES: MESSAGES_BODY}
REPLY = thought("Two more, é.") + "On it.\n" + call("read", path="c 🦊.py") + "\n" + call("read", path='"d".py')
ASSEMBLED = ("Two more, é.", "On it.", [("read", {"path": "c 🦊.py"}), ("read", {"path": '"d".py'})])


def test_one_conversation_gives_one_prompt(server):
    for path, body in BODIES.items():
        ok(server.http.post(path, json=body))
    [prompt] = set(server.prompts[-3:])
    for text in ("Read a file", "Be brief.", "these 🦊", "I need both.", "Reading.", "b.py", "two", "Well?"):
        assert text in prompt


def test_one_conversation_gives_one_text_and_one_count_on_a_real_engine(models):
    limits = {"max_tokens": 24, "max_output_tokens": 24, "temperature": 0, "ignore_eos": True}
    with running(model=models / "qwen35.gguf", ctx_size=2048, chat_template=TEMPLATE) as server:
        chat, response, message = (ok(server.http.post(path, json=body | limits)) for path, body in BODIES.items())
        counts = [
            ok(server.http.post(f"{RESPONSES}/input_tokens", json=RESPONSES_BODY))["input_tokens"],
            ok(server.http.post(f"{MESSAGES}/count_tokens", json=MESSAGES_BODY))["input_tokens"],
        ]
    text = chat["choices"][0]["message"]["content"]
    assert text and text == response["output"][0]["content"][0]["text"] == message["content"][0]["text"]
    size, cached = chat["usage"]["prompt_tokens"], message["usage"]["cache_read_input_tokens"]
    assert counts == [size, size] == [response["usage"]["input_tokens"], message["usage"]["input_tokens"] + cached]
    assert cached == response["usage"]["input_tokens_details"]["cached_tokens"] > 0.9 * size


@pytest.fixture(params=["held", "as they form"])
def caller(request, models):
    forming = request.param != "held"
    with scripted_server(models, REPLY, chat_template=TEMPLATE, stream_tool_arguments=forming) as server:
        yield server


def parts_of_response(response):
    reasoning, message, *calls = response.output
    assert len({item.call_id for item in calls}) == len(calls)
    calls = [(item.name, json.loads(item.arguments)) for item in calls]
    return reasoning.content[0].text, message.content[0].text, calls


def test_openais_stream_helper_assembles_reasoning_text_and_calls(caller):
    responses = sdk(caller).responses
    with responses.stream(model="m", **RESPONSES_BODY) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert parts_of_response(final) == ASSEMBLED == parts_of_response(responses.create(model="m", **RESPONSES_BODY))
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def joined(name):
        return "".join(event.delta for event in events if event.type == f"response.{name}.delta")

    assert (joined("reasoning_text"), joined("output_text")) == ASSEMBLED[:2]
    assert joined("function_call_arguments") == "".join(item.arguments for item in final.output[2:])
    assert final.usage.output_tokens > final.usage.output_tokens_details.reasoning_tokens > 0


def test_anthropics_stream_helper_assembles_reasoning_text_and_calls(caller):
    messages = anthropic_sdk(caller).messages
    with messages.stream(model="m", max_tokens=500, **MESSAGES_BODY) as stream:
        final = stream.get_final_message()
    for message in (final, messages.create(model="m", max_tokens=500, **MESSAGES_BODY)):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, [(block.name, block.input) for block in calls]) == ASSEMBLED
        assert thinking.signature and message.stop_reason == "tool_use"
        assert message.usage.output_tokens >= len(REPLY.encode())


def test_a_call_that_is_cut_off_is_never_reported_as_a_call(caller):
    limit = len(REPLY.encode()) - 20
    events = streamed(caller, RESPONSES_BODY | {"max_output_tokens": limit}, RESPONSES)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["type"] for item in done] == ["reasoning", "message", "function_call"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.incomplete", done)

    message = ok(caller.http.post(MESSAGES, json=MESSAGES_BODY | {"max_tokens": limit}))
    assert [block["type"] for block in message["content"]] == ["thinking", "text", "tool_use"]
    assert message["stop_reason"] == "max_tokens"
    events = streamed(caller, MESSAGES_BODY | {"max_tokens": limit}, MESSAGES)
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2]


@pytest.fixture(scope="module")
def slow(models):
    engine = {"seconds_per_pass": 0.2, "spec_type": "none"}
    with scripted_server(
        models, "word " * 500, engine=engine, chat_template=TEMPLATE, sse_ping_interval=0.02
    ) as server:
        yield server


@pytest.mark.parametrize("path, alive", [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")])
def test_named_data_events_keep_a_silent_stream_alive(slow, path, alive):
    text = slow.http.post(path, json=BODIES[path] | {"stream": True, "max_tokens": 2, "max_output_tokens": 2}).text
    events = [event.split("\n") for event in text.strip().split("\n\n")]
    names = [name.removeprefix("event: ") for name, _ in events]
    assert names == [json.loads(data.removeprefix("data: "))["type"] for _, data in events]
    first_text = next(index for index, name in enumerate(names) if name.endswith("delta"))
    assert names[:first_text].count(alive) >= 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_client_that_leaves_frees_its_slot(slow, path, stream):
    with unread_request(slow, BODIES[path] | {"stream": stream}, path):
        wait_for_load(slow, 1)
    wait_for_load(slow, 0)


def test_a_failure_ends_each_stream_with_its_protocols_event(server, monkeypatch):
    error = RequestError("The pass failed.", status=500)
    monkeypatch.setattr(server.service.slots, "submit", lambda jobs: jobs[0].listener.failed(error))
    *_, failed = sdk(server).responses.create(model="m", input="hi", stream=True)
    assert (failed.type, failed.response.status) == ("response.failed", "failed")
    assert (failed.response.error.code, failed.response.error.message) == ("server_error", "The pass failed.")
    last = streamed(server, MESSAGES_BODY, MESSAGES)[-1]
    assert last == {"type": "error", "error": {"type": "api_error", "message": "The pass failed."}}
