"""Input is read or refused. Only media in older turns and tool results becomes a note."""

import base64

import anthropic
import openai
import pytest

from tests.support.agents import anthropic_sdk
from tests.support.exchanges import CHAT, chat, chat_body, refusal, sdk, text_of, user

PROTOCOLS = ["chat", "responses", "messages"]
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)
SCHEMA = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
ANSWERED = {"role": "assistant", "content": "I see."}


def send(server, protocol, *messages):
    """Returns the prompt."""
    if protocol == "chat":
        sdk(server).chat.completions.create(model="m", messages=messages)
    elif protocol == "responses":
        sdk(server).responses.create(model="m", input=messages)
    else:
        anthropic_sdk(server).messages.create(model="m", max_tokens=50, messages=messages)
    return server.prompts[-1]


def attached(protocol, content, media_type="text/plain"):
    data = base64.b64encode(content).decode()
    file = {"filename": "é.txt", "file_data": f"data:{media_type};base64,{data}" if media_type else data}
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {
        "chat": {"type": "file", "file": file},
        "responses": {"type": "input_file", **file},
        "messages": {"type": "document", "title": "é.txt", "source": source},
    }[protocol]


def image(protocol):
    url = "data:image/png;base64,AAAA"
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    }[protocol]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_text_file_is_read_with_its_name(server, protocol):
    for encoding, media_type in (("utf-8", "text/plain"), ("utf-8-sig", ""), ("utf-16", "application/octet-stream")):
        prompt = send(server, protocol, user([attached(protocol, "The code is 🦊.".encode(encoding), media_type)]))
        assert "é.txt" in prompt
        assert "\nThe code is 🦊.<|im_end|>" in prompt


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_cannot_be_read_is_refused_in_the_newest_message_and_noted_in_older_ones(server, protocol):
    files = [(b"%PDF-1.4", ""), (b"text", "application/pdf"), (b"caf\xe9", "text/plain"), (b"PK\3\4\0\0", "")]
    others = [{"type": "file", "file": {"file_id": "f"}}, {"type": "text", "content": "Hi"}, {"type": "novel"}]
    for part in (image(protocol), *(attached(protocol, *file) for file in files), *others):
        for prefill in ([], [ANSWERED]):
            with pytest.raises(REFUSED, match="newest user message holds content that cannot be read"):
                send(server, protocol, user([part]), *prefill)
        assert " omitted: " in send(server, protocol, user([part]), ANSWERED, user("And?"))


def test_media_that_a_harness_sends_after_a_tool_result_is_noted(server):
    calling = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "c", "content": "See the image."}
    assert "image omitted" in send(server, "chat", user("Look."), calling, result, user([image("chat")]))


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"type": "compaction", "encrypted_content": "x"}, "another provider compacted"),
        ({"type": "input_text", "text": "x"}, "bare content part"),
        ({"role": "developer", "content": [image("responses")]}, "A system message"),
    ],
)
def test_a_responses_item_that_would_be_lost_is_refused(server, item, cause):
    with pytest.raises(REFUSED, match=cause):
        send(server, "responses", item, user("Go on."))


def test_older_spellings_of_history_are_read(server):
    calling = {"role": "assistant", "function_call": {"name": "look", "arguments": "{}"}}
    assert '"look"' in send(server, "chat", user("Hi"), calling, {"role": "function", "content": "x"})
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "The summary"}]}
    assert "The summary" in send(server, "messages", user("Hi"), compacted, user("Go on."))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "json_schema.schema: "),
        ({"response_format": {"type": "json_object", "json_schema": SCHEMA}}, "json_schema.schema: "),
        ({"response_format": {"type": "json_schema"}}, "needs its schema"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "takes no schema"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}, "json_schema": {}}, "two different"),
        ({"functions": [{"name": "f"}], "tools": [{"function": {"name": "g"}}]}, "not both"),
        ({"tools": [{"type": "custom", "name": "f"}]}, "custom: Field required"),
        ({"messages": [{**user("Look."), "images": ["AAAA"]}]}, "(image)"),
    ],
)
def test_a_field_that_would_be_lost_is_refused(server, fields, cause):
    assert cause in refusal(server.http.post(CHAT, json=chat_body(**fields)))["message"]


def test_a_schema_holds_when_its_format_has_no_type(server):
    server.script.reply = '{"ok":false}'
    assert "true" in text_of(chat(server, response_format={"json_schema": {"schema": SCHEMA}}))
    assert (
        "true" in sdk(server).responses.create(model="m", input="Hi", text={"format": {"schema": SCHEMA}}).output_text
    )
