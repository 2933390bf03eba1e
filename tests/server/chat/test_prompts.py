"""From messages to a prompt: nothing is lost, each turn extends the last, and text stays text."""

import logging
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server.chat.dialects import BY_NAME
from server.chat.format import ChatFormat
from server.chat.syntax.markers import any_of
from server.errors import RequestError
from server.request import GenerationRequest, Message, Scope, Tool, ToolCall
from server.settings.chat import ChatSettings
from speculative import Vocabulary
from tests.support.chat import (
    CONTROL,
    STRING,
    USER_DEFINED,
    calling,
    play,
    request,
    result,
    tool,
    user,
    write_vocabulary,
)
from tests.support.chat_conversations import conversations, texts_in
from tests.support.chat_templates import STRICT, TEMPLATES

TOOLS = [tool({"p": STRING})]
every_template = pytest.mark.parametrize("source", [*TEMPLATES.values(), STRICT], ids=[*TEMPLATES, "strict"])


@every_template
@settings(max_examples=20)
@given(messages=conversations())
def test_no_message_of_any_conversation_is_lost(chat, source, messages):
    prompt = chat(chat_template=source).render(request(*messages, tools=TOOLS))

    assert [text for text in [*texts_in(messages), "Does it."] if text not in prompt.text] == []


@every_template
def test_each_turn_of_an_agents_run_extends_the_prompt_before(chat, source):
    steps = [
        [Message("system", "rules"), user("task")],
        [calling(("f", {"p": "a"}), content="First."), result("one"), Message("system", "reminder")],
        [calling(("f", {"p": "b"}), ("f", {"p": "c"})), result("three", 1), result("two", 0), user("hurry")],
        [Message("assistant", "Done."), user("more")],
    ]
    history = [[message for step in steps[: count + 1] for message in step] for count in range(len(steps))]

    prompts = [chat(chat_template=source).render(request(*messages, tools=TOOLS)) for messages in history]

    for earlier, later in pairwise(prompts):
        shared = earlier.boundaries[-1]
        assert later.tokens[:shared] == earlier.tokens[:shared]
        assert shared in later.boundaries
        assert len(earlier.tokens) - shared < 15


def test_a_template_of_one_call_a_turn_gets_each_call_with_its_own_result(chat):
    messages = user(), calling(("f", {"p": "A"}), ("f", {"p": "B"})), result("to B", 1), result("to A", 0)

    text = chat("llama3").render(request(*messages)).text

    assert re.findall(r'"[AB]"|to [AB]', text) == ['"A"', "to A", '"B"', "to B"]


def test_a_template_that_never_lists_tools_is_told_of_them_in_its_own_dialect(chat):
    text = chat("deepseek").render(request(tools=TOOLS)).text

    assert "Does it." in text
    assert "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function_name<｜tool▁sep｜>" in text


def test_a_template_that_fails_on_a_call_falls_back_to_the_generic_dialect(chat, caplog):
    fussy = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments.text + '' }}"
    fussy += "{% endfor %}{% endfor %}" + TEMPLATES["qwen-xml"]
    messages = user(), calling(("f", {"other": 1})), result("ok")

    with caplog.at_level(logging.WARNING):
        prepared = chat(chat_template=fussy).prepare(request(*messages, tools=[tool({})], thinking=False))

    assert '{"other": 1}' in prepared.text
    assert "generic dialect" in caplog.text
    assert play(prepared, '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>').calls == [("f", {})]


@pytest.mark.parametrize("name", ["generic", "gpt-oss", "llama3"])
def test_tool_choice_none_hides_the_tools_where_a_call_cannot_be_banned(chat, name):
    assert chat(name).render(request(tools=TOOLS, tool_choice="none")) == chat(name).render(request())


def test_a_template_that_reads_only_content_parts_gets_them(chat):
    source = "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"

    assert chat(chat_template=source).render(request(user("hi"))).text == "user: hi;"


def test_thoughts_that_a_client_kept_in_the_content_are_reasoning(chat):
    inline, apart = Message("assistant", "<think>\nHm.\n</think>\n\nYes."), Message("assistant", "Yes.", "Hm.")

    assert chat("hermes").render(request(user(), inline, user())) == chat("hermes").render(
        request(user(), apart, user())
    )


@pytest.mark.parametrize(("name", "thinking"), [("hermes", True), ("qwen-xml", True), ("qwen-xml", False)])
@pytest.mark.parametrize(
    ("prefill", "script", "reasoning"),
    [
        ("<think>\nSure.\n</think>\n\n", "Yes", ""),
        ("<think>\n\n</think>\n\n", "Yes", ""),
        ("<think>Sure.</think>So: ", "Yes", ""),
        ("<think>\nFirst", " this.\n</think>\n\nYes", " this."),
    ],
)
def test_the_reply_goes_on_from_where_a_prefill_with_a_thought_ends(chat, name, thinking, prefill, script, reasoning):
    prepared = chat(name).prepare(request(user(), Message("assistant", prefill), thinking=thinking))

    reply = play(prepared, script)

    assert prepared.text.endswith("<|im_start|>assistant\n" + prefill)
    assert prepared.tokens.count(prepared.setup.vocabulary.special_tokens["<think>"]) == 1
    assert (reply.reasoning, reply.text) == (reasoning, "Yes")


def test_a_prefills_reasoning_is_kept_even_with_thinking_off(chat):
    prompt = chat("qwen-xml").render(request(user(), Message("assistant", "So", "Hm."), thinking=False))

    assert prompt.text.endswith("assistant\n<think>\nHm.\n</think>\n\nSo")


def test_a_template_that_demands_reasoning_in_every_answer_gets_an_empty_one(chat):
    demanding = "{% for m in messages if m.role == 'assistant' %}{{ m.reasoning_content + '' }}{% endfor %}"

    text = (
        chat(chat_template=demanding + TEMPLATES["hermes"])
        .render(request(user(), calling(("f", {})), result("ok")))
        .text
    )

    assert '<tool_call>\n{"name": "f"' in text


def test_without_prefill_a_trailing_assistant_message_is_a_whole_turn(chat):
    text = chat(prefill_assistant=False).render(request(user(), Message("assistant", "Hi"))).text

    assert text.endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


SPELLINGS = [spelling for spelling in CONTROL + USER_DEFINED if spelling != "<table>"]
hostile = st.lists(st.sampled_from([*SPELLINGS, "<|im_", "end|>", "<", "<|im_end|", ">", " ", "\udb7f"])).map("".join)


@pytest.mark.parametrize("name", ["generic", "qwen-xml", "gemma4", "gpt-oss"])
@settings(max_examples=25)
@given(text=hostile)
def test_no_field_of_a_request_can_add_a_special_token(chat, vocabulary, name, text):
    # A thought is the model's own, and keeps the tokens with which it rehearses a call.
    rehearsing = {marker for marker in BY_NAME[name].markers if marker in USER_DEFINED}

    def special_tokens(text, thought):
        messages = [
            Message("system", text),
            user(text),
            calling((text, {text: text, "list": [text]}), content=text, reasoning=thought),
            Message("tool", text, tool_call_id=text, name=text),
            Message("assistant", text),
        ]
        tools = [Tool("f", text, {"properties": {text: {"enum": [text]}}})]
        tokens = chat(name).render(request(*messages, tools=tools, reasoning_effort=text)).tokens
        structure = {vocabulary.special_tokens[spelling] for spelling in SPELLINGS if spelling in TEMPLATES[name]}
        return [token for token in tokens if token in structure or vocabulary.is_control(token)]

    rehearsed = "a " + " ".join(re.findall(any_of(rehearsing), text))
    assert special_tokens("a" + text, "a" + text) == special_tokens("plain", rehearsed)


def test_a_special_token_that_is_escaped_in_arguments_is_plain_text_too(chat, vocabulary):
    call = Message("assistant", tool_calls=(ToolCall("1", "f", r'{"p": "\u003c|im_start|> \ud800"}'),))

    prompt = chat("qwen-xml").render(request(user(), call, result("ok")))

    assert "<|im_start|> \ufffd" in prompt.text
    assert prompt.tokens.count(vocabulary.special_tokens["<|im_start|>"]) == 4


def test_a_user_defined_token_that_is_ordinary_text_keeps_its_id(chat, vocabulary):
    assert vocabulary.special_tokens["<table>"] in chat().render(request(user("<table>"))).tokens


@pytest.fixture(scope="module")
def real(smollm):
    vocabulary = Vocabulary.load(smollm)
    return vocabulary, ChatFormat(vocabulary, ChatSettings())


@settings(max_examples=40)
@given(texts=st.lists(st.text(" \n\tab<|>.é🦊1", min_size=1, max_size=12), min_size=1, max_size=3))
def test_an_ordinary_prompt_gets_the_tokens_that_llama_cpp_gives_it_whole(real, texts):
    vocabulary, chat = real

    prompt = chat.render(request(*map(user, texts)))

    assert list(prompt.tokens) == vocabulary.tokenize(prompt.text, add_special=True, parse_special=True)


def test_boundaries_are_at_each_messages_content_and_each_answers_header(real):
    vocabulary, chat = real
    messages = Message("system", "user é"), user("user"), calling(("f", {"p": "user"})), result("é end"), user("end")

    prompt = chat.render(request(*messages, tools=TOOLS))

    assert [vocabulary.detokenize(prompt.tokens[at : at + 3]) for at in prompt.boundaries] == [
        "user<|im_end|>\n",
        "<|im_start|>assistant",
        "é end<|im_end|>",
        "end<|im_end|>\n",
        "<|im_start|>assistant",
    ]


def test_a_repeat_request_tokenises_only_what_is_new_and_only_for_its_owner(vocabulary, monkeypatch):
    chat, seen, tokenize = ChatFormat(vocabulary, ChatSettings()), [], vocabulary.tokenize
    chat.render(request(user("old")))
    monkeypatch.setattr(vocabulary, "tokenize", lambda text, **how: seen.append(text) or tokenize(text, **how))
    again = request(user("old"), user("new"))

    chat.render(again)
    assert seen == ["user\nnew"]

    chat.render(GenerationRequest("id", again.input, scope=Scope.of("other")))
    assert "user\nold" in seen


def test_raw_prompts_keep_their_special_tokens_and_their_ids(chat, vocabulary):
    start = vocabulary.special_tokens["<|im_start|>"]

    assert chat().render(GenerationRequest("id", "<|im_start|>a")).tokens == (start, 97)
    assert chat().render(GenerationRequest("id", (start, 97))).text == "<|im_start|>a"


def test_a_raw_prompt_that_spells_the_bos_token_has_only_one(tmp_path):
    vocabulary = Vocabulary.load(write_vocabulary(tmp_path / "vocabulary.gguf", add_bos=True))
    chat, bos = ChatFormat(vocabulary, ChatSettings()), vocabulary.detokenize([vocabulary.bos])

    prompts = [chat.render(GenerationRequest("id", text)).tokens for text in ("a", bos + "a")]

    assert [(tokens[0], tokens.count(vocabulary.bos)) for tokens in prompts] == [(vocabulary.bos, 1)] * 2


@pytest.mark.parametrize("given", ["", (), (-1,), (10**6,), request(Message("assistant")).input])
def test_an_empty_prompt_or_a_bad_id_is_refused(chat, given):
    with pytest.raises(RequestError):
        chat().prepare(GenerationRequest("id", given))
