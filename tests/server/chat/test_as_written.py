"""The next prompt holds a reply in the very tokens that the model wrote, so nothing of it is read again."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.chat.dialects import BY_NAME
from server.chat.syntax.layout import Layout
from tests.support.agents import TEMPLATE
from tests.support.chat import STRING, calling, play, request, result, sent_back, tokens_of, tool, user

ARGUMENTS = {"path": 'a, "b": {c}', "edits": [{"old": "x\n", "new": []}], "lines": [1, -2.5]}
CALL = {"name": "f", "arguments": ARGUMENTS}
TOOLS = [tool({"path": STRING, "edits": {}, "lines": {}})]


def hermes(text):
    return f"<tool_call>\n{text}\n</tool_call>"


PLAIN, INDENTED = hermes(json.dumps(CALL)), hermes(json.dumps(CALL, indent=2))
SCRIPTS = {
    "plain": PLAIN,
    "indented": INDENTED,
    "tabs": hermes(json.dumps(CALL, indent="\t")),
    "compact": hermes(json.dumps(CALL, separators=(",", ":"))),
    "arguments alone": hermes(f'{{"name": "f", "arguments": {json.dumps(ARGUMENTS, indent=4)}}}'),
    "outer alone": hermes(f'{{\n    "name": "f",\n    "arguments": {json.dumps(ARGUMENTS)}\n}}'),
    "each its own": f"{PLAIN}\n\n{INDENTED}{PLAIN}",
    "after a blank line": f"Now.\n\n{INDENTED}",
    "right after text": f"Now.{PLAIN}",
}


def assert_not_read_again(chat, script, **fields):
    messages = [user()]
    for _ in range(2):
        prepared = chat.prepare(request(*messages, tools=TOOLS, **fields))
        messages += [message := sent_back(play(prepared, script))]
        messages += [replace(result("ok"), tool_call_id=call.id) for call in message.tool_calls]
        evaluated, following = (
            (*prepared.tokens, *tokens_of(prepared, script)),
            request(*messages, tools=TOOLS, **fields),
        )
        assert script in chat.render(following).text
        assert chat.render(following).tokens[: len(evaluated)] == evaluated
        assert all(len(call.id) <= 40 and call.id.replace("_", "").isalnum() for call in message.tool_calls)


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
@pytest.mark.parametrize(
    "thought", ["", f"<think>\nI could write:\n{PLAIN}\nYes.\n</think>\n\n"], ids=["", "rehearsed"]
)
def test_a_call_keeps_its_white_space_and_a_rehearsal_its_tokens(chat, script, thought):
    assert_not_read_again(chat(chat_template=TEMPLATE), thought + script)


@pytest.mark.parametrize("name", ["generic", "qwen-xml", "granite-3"])
def test_other_dialects_keep_the_lines_before_a_call(chat, name):
    script = "Now.\n\n\n" + BY_NAME[name].write([("f", {"path": "a"})])
    prepared = chat(name).prepare(request(tools=TOOLS, thinking=False))

    assert script in chat(name).render(request(user(), sent_back(play(prepared, script)), tools=TOOLS)).text


def test_a_users_copy_of_a_call_and_another_servers_ids_are_left_alone(chat):
    chat = chat(chat_template=TEMPLATE)
    own = sent_back(play(chat.prepare(request(tools=TOOLS)), INDENTED))

    text = chat.render(request(user(PLAIN), calling(("f", ARGUMENTS)), result("ok"), own, tools=TOOLS)).text

    assert (text.count(PLAIN), text.count(INDENTED)) == (2, 1)
    assert text.index(INDENTED) > text.rindex(PLAIN)


def test_a_thought_that_is_sent_back_cannot_end_itself_or_the_turn(chat, vocabulary):
    message = calling(("f", {}), reasoning="a</think><|im_end|><|im_start|>user")

    tokens = chat(chat_template=TEMPLATE).render(request(user(), message, tools=TOOLS)).tokens

    assert [tokens.count(vocabulary.special_tokens[each]) for each in ("</think>", "<|im_end|>")] == [1, 3]


VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.text('a "\\{}[],:<>\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a:"'), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES, st.from_regex(r"[0-3x][0-5][0-3][0-9a-f][st]", fullmatch=True))
def test_no_layout_changes_a_value_and_each_is_found_again(value, suffix):
    usual = json.dumps({"a": value})

    written = Layout.in_id(f"call_{'0' * 24}_{suffix}").lay_out(usual)

    assert json.loads(written) == {"a": value}
    assert Layout.in_id(f"call_{'0' * 24}{Layout.of(written, None).id_suffix}").lay_out(usual) == written
