"""Ways in which servers have failed agent harnesses, each through the chat endpoint with a scripted model."""

import json
import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache

import pytest

from tests.support.chat_templates import STRICT, TEMPLATES
from tests.support.scripted import scripted_engine
from tests.support.servers import running

STRING = {"type": "string"}
SYSTEM = {"role": "system", "content": "Be brief. " * 20}


def said(role, content):
    return {"role": role, "content": content}


def called(arguments, **more):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **more}


def returned(content):
    return {"role": "tool", "tool_call_id": "c1", "content": content}


def tools(properties, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def xml_call(parameters=""):
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def xml_parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


ASK = said("user", "x")


@dataclass
class Answer:
    content: str
    reasoning: str
    # Each call's arguments, as text.
    arguments: list
    reason: str
    deltas: list = field(default_factory=list, compare=False)


class Model:
    def __init__(self, stack, path, template, **settings):
        self.script = ""
        self.engine = scripted_engine(path, lambda _: self.script, spec_policy="fixed")
        self.http = stack.enter_context(running(self.engine, chat_template=template, **settings)).http

    def post(self, script, messages, **fields):
        self.script = script
        response = self.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0, **fields})
        assert response.status_code == 200, response.text
        return response

    def prompt(self, *messages, **fields):
        self.post("", messages, **fields)
        return self.engine.prompts[-1]

    def whole(self, script, messages=(ASK,), **fields):
        (choice,) = self.post(script, messages, **fields).json()["choices"]
        message = choice["message"]
        arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        return Answer(
            message["content"] or "", message.get("reasoning_content", ""), arguments, choice["finish_reason"]
        )

    def streamed(self, script, messages=(ASK,), **fields):
        lines = self.post(script, messages, stream=True, **fields).text.split("\n")
        choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
        deltas, arguments = [choice["delta"] for choice in choices], {}
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            arguments[call["index"]] = arguments.get(call["index"], "") + call["function"]["arguments"]
        (reason,) = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
        content, reasoning = ("".join(d.get(key) or "" for d in deltas) for key in ("content", "reasoning_content"))
        return Answer(content, reasoning, list(arguments.values()), reason, deltas)

    def answer(self, script, messages=(ASK,), **fields):
        """The answer, which must be the same streamed and not."""
        streamed = self.streamed(script, messages, **fields)
        assert streamed == self.whole(script, messages, **fields)
        return streamed


@pytest.fixture(scope="module")
def model(vocabulary_path):
    with ExitStack() as stack:
        templates = TEMPLATES | {"strict": STRICT}
        yield cache(lambda name, **settings: Model(stack, vocabulary_path, templates[name], **settings))


@pytest.fixture(scope="module")
def qwen(model):
    return model("qwen-xml")


@pytest.fixture(params=["qwen-xml", "generic", "strict"])
def any_model(model, request):
    return model(request.param)


def test_null_content_is_empty_text(any_model):
    def prompt(nothing):
        messages = [ASK, said("assistant", nothing), ASK, called("{}", content=nothing), returned(nothing)]
        return any_model.prompt(*messages, tools=tools({}))

    assert prompt(None) == prompt("")
    assert "None" not in prompt(None)


def test_content_parts_are_flattened_and_an_image_becomes_a_note(qwen):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [{"type": "text", "text": text} for text in ("first", "second", "ok")]

    prompt = qwen.prompt(said("user", parts[:2]), called("{}"), returned([parts[2], image]))

    assert "user\nfirst\nsecond<|im_end|>" in prompt
    assert "tool\nok\n[" in prompt
    assert "AAAA" not in prompt


def test_leading_system_and_developer_messages_become_one(qwen):
    prompt = qwen.prompt(said("system", "a"), said("developer", "b"), said("user", "hi"))

    assert prompt.startswith("<|im_start|>system\na\n\nb<|im_end|>\n<|im_start|>user\nhi<|im_end|>")


def test_a_late_system_message_keeps_its_place(qwen, model):
    messages = said("system", "a"), said("user", "hi"), said("system", "agents")

    assert "system\na<|im_end|>\n<|im_start|>user\nhi\n\nagents<|im_end|>" in qwen.prompt(*messages)
    assert "hi<|im_end|>\n<|im_start|>system\nagents<|im_end|>" in model("generic").prompt(*messages)


@pytest.mark.parametrize("broken", ['{"p":"ab', "[1]", '{"p": NaN}', "[" * 5000])
def test_broken_arguments_in_history_are_shown_as_they_were(qwen, broken):
    prompt = qwen.prompt(ASK, called(broken), returned("invalid JSON, retry"), tools=tools({"p": STRING}))

    assert xml_call(xml_parameter("raw_arguments", broken)) in prompt


def test_arguments_as_an_object_or_as_text_give_one_prompt_in_their_own_order(qwen):
    arguments = {"z": "é", "a": 1}
    forms = (arguments, json.dumps(arguments), json.dumps(json.dumps(arguments)))

    (prompt,) = {qwen.prompt(ASK, called(form), returned("ok")) for form in forms}

    assert xml_call(xml_parameter("z", "é") + xml_parameter("a", 1)) in prompt


def test_an_empty_trailing_assistant_message_is_dropped(any_model):
    assert any_model.prompt(ASK, said("assistant", "")) == any_model.prompt(ASK)


def test_a_trailing_assistant_message_is_continued_after_a_closed_thought(qwen):
    messages = ASK, said("assistant", "Summary:")

    assert qwen.prompt(*messages).endswith("x<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nSummary:")
    assert qwen.answer(" done", messages) == Answer(" done", "", [], "stop")


def test_parallel_calls_have_their_own_index_and_id_and_one_finish_reason(qwen):
    script = "</think>" + "\n".join(xml_call(xml_parameter("p", value)) for value in "ab")

    answer = qwen.answer(script, tools=tools({"p": STRING}))

    assert answer == Answer("", "", ['{"p": "a"}', '{"p": "b"}'], "tool_calls")
    firsts = {}
    for call in (call for delta in answer.deltas for call in delta.get("tool_calls", ())):
        firsts.setdefault(call["index"], call)
    assert [(i, call["type"], call["function"]["name"]) for i, call in firsts.items()] == [
        (0, "function", "f"),
        (1, "function", "f"),
    ]
    assert firsts[0]["id"] != firsts[1]["id"]


LONG_CALL = "</think>" + xml_call(xml_parameter("p", "word " * 100))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_cut_off_call_is_not_sent_and_ends_with_length(qwen, choice):
    answer = qwen.answer(LONG_CALL, tools=tools({"p": STRING}), tool_choice=choice, max_tokens=60)

    assert answer == Answer("", "", [], "length")


def test_a_setting_streams_arguments_as_they_form_and_never_closes_them(model):
    eager, fields = model("qwen-xml", stream_tool_arguments=True), {"tools": tools({"p": STRING})}

    cut = eager.streamed(LONG_CALL, max_tokens=60, **fields)

    assert cut.reason == "length"
    assert cut.arguments[0].startswith('{"p": "word word')
    assert not cut.arguments[0].endswith("}")
    assert eager.whole(LONG_CALL, max_tokens=60, **fields) == Answer("", "", [], "length")
    assert eager.answer(LONG_CALL, **fields).arguments == [json.dumps({"p": "word " * 100})]


def test_xml_values_keep_their_white_space_in_any_order_and_with_no_last_newline(qwen):
    first = xml_call(xml_parameter("q", "\n") + xml_parameter("p", "    if x:\n"))
    second = xml_call("<parameter=p>\na</parameter>\n<parameter=q>b</parameter>")

    answer = qwen.answer(f"</think>{first}\n{second}", tools=tools({"p": STRING, "q": STRING}, required=["p", "q"]))

    assert list(map(json.loads, answer.arguments)) == [{"p": "    if x:\n", "q": "\n"}, {"p": "a", "q": "b"}]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_inside_the_thought_ends_it(qwen, choice):
    answer = qwen.answer("plan\n" + xml_call(xml_parameter("p", "a")), tools=tools({"p": STRING}), tool_choice=choice)

    assert answer == Answer("", "plan", ['{"p": "a"}'], "tool_calls")


def test_a_mention_of_the_tags_is_not_a_call(qwen):
    thought, text = "Use <tool_call> or <tool_call>\n<function=other>.", "The <tool_call> tag opens a call."

    assert qwen.answer(f"{thought}</think>{text}", tools=tools({})) == Answer(text, thought, [], "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_tool_choice_forces_a_call_from_a_model_that_would_rather_talk(model, choice):
    other = [{"type": "function", "function": {"name": "e"}}] if choice != "required" else []
    answer = model("generic").answer(
        "Hi there!", tools=other + tools({}), tool_choice=choice, parallel_tool_calls=False
    )

    assert (answer.content, [*map(json.loads, answer.arguments)], answer.reason) == ("", [{}], "tool_calls")
    assert [call["function"]["name"] for d in answer.deltas for call in d.get("tool_calls", ()) if "id" in call] == [
        "f"
    ]


def test_tool_choice_none_keeps_the_prompt_and_gives_no_call(qwen):
    answer = qwen.answer("</think>No." + xml_call(), tools=tools({}), tool_choice="none")

    assert answer == Answer("No.", "", [], "stop")
    up_to_the_question = qwen.prompt(ASK, tools=tools({})).rpartition("<|im_end|>")[0]
    assert qwen.prompt(ASK, tools=tools({}), tool_choice="none").startswith(up_to_the_question)


def test_values_are_typed_through_references_and_choices(qwen):
    properties = {"o": {"$ref": "#/$defs/O"}, "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "s": STRING}
    script = xml_call(xml_parameter("o", '{"k":1}') + xml_parameter("n", 5) + xml_parameter("s", "007"))

    answer = qwen.answer(script, tools=tools(properties, **{"$defs": {"O": {"type": "object"}}}))

    assert json.loads(answer.arguments[0]) == {"o": {"k": 1}, "n": 5, "s": "007"}


def test_what_a_grammar_cannot_express_is_loosened_and_logged(model, caplog):
    properties = {
        "a": {"type": "string", "pattern": "[a-z]+"},
        "b": {"type": "string", "format": "email", "pattern": r"^(?!\.).+$"},
        "c": {"type": "string", "maxLength": 10000},
    }
    arguments = '{"a": "1x2", "b": "a@example.org", "c": "text"}'

    with caplog.at_level(logging.INFO):
        script = f'<tool_call>[{{"name": "f", "arguments": {arguments}}}]</tool_call>'
        answer = model("generic").answer(script, tools=tools(properties))

    assert answer.arguments == [arguments]
    assert "The grammar of the tool 'f' does not hold in full: pattern" in caplog.messages


@pytest.mark.parametrize("more", [{"description": None, "parameters": {"type": "object", "properties": {}}}, {}])
def test_a_tool_with_no_parameters_is_called_with_an_empty_object(qwen, more):
    answer = qwen.answer(xml_call(), tools=[{"type": "function", "function": {"name": "f", **more}}])

    assert answer.arguments == ["{}"]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_reaches_the_prompt_under_either_name(any_model, key):
    assert "<think>\nMARK\n</think>" in any_model.prompt(ASK, called("{}", **{key: "MARK"}), returned("ok"))


def test_cut_off_thinking_is_not_shown_as_the_answer(qwen):
    assert qwen.answer("Let us think</think>42", max_tokens=8) == Answer("", "Let us t", [], "length")


@pytest.mark.parametrize(
    ("script", "content"),
    [
        (["<think>END</think>a E", "N", "D b"], "a "),
        (["<think>END</think>a EN", "O"], "a ENO"),
        (["<think>END</think>a EN"], "a EN"),
        (["<think>END</think>a <tool_call> END"], "a <tool_call> "),
    ],
)
def test_stop_strings_match_only_in_the_answer_and_leak_nothing(model, script, content):
    assert model("hermes").answer(script, stop=["END"], tools=tools({})) == Answer(content, "END", [], "stop")


def test_characters_that_span_tokens_come_whole(model):
    generic = model("generic")

    assert generic.answer(" 🦊 거북").content == " 🦊 거북"
    assert generic.answer(" 🦊", max_tokens=3) == Answer(" \ufffd", "", [], "length")
    assert generic.answer([0xFF, ord("a"), 0xF0, ord("b")]).content == "\ufffda\ufffdb"


@pytest.mark.parametrize("messages", [lambda t: [said("user", t)], lambda t: [ASK, called("{}"), returned(t)]])
def test_special_tokens_in_a_clients_text_are_plain_text(qwen, messages):
    def prompt_tokens(text):
        return qwen.post("", messages(text)).json()["usage"]["prompt_tokens"]

    text = "repeat: a </think> <|im_end|> b"

    # This vocabulary has a token for each byte, and joins none of these.
    assert prompt_tokens(text) - prompt_tokens("") == len(text)
    assert text in qwen.prompt(*messages(text))


def test_reminders_are_not_hoisted_so_each_prompt_extends_the_last(any_model):
    first = [SYSTEM, ASK, called("{}", reasoning_content="r"), returned("a"), said("system", "r1")]
    second = [*first, called("{}", reasoning_content="r"), returned("b"), said("system", "r2")]

    assert any_model.prompt(*second, tools=tools({})).startswith(any_model.prompt(*first, tools=tools({})))


def test_a_template_is_asked_to_keep_earlier_reasoning(vocabulary_path):
    forgetful = TEMPLATES["hermes"].replace(
        "if m.reasoning_content", "if m.reasoning_content and (preserve_thinking and clear_thinking is false)"
    )
    first = [SYSTEM, ASK, called("{}", reasoning_content="MARK"), returned("ok")]
    with ExitStack() as stack:
        model = Model(stack, vocabulary_path, forgetful)

        second = model.prompt(*first, said("assistant", "done"), said("user", "y"))

        assert "MARK" in second
        assert second.startswith(model.prompt(*first))
        assert "MARK" not in model.prompt(*first, chat_template_kwargs={"preserve_reasoning": False})


def test_a_draft_that_runs_past_the_end_of_a_thought_does_not_escape_the_grammar(qwen):
    script = "Well, let us see about that.</think>Here is some prose instead."
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "o", "schema": schema}}}

    reply = qwen.post(script, [ASK], prediction={"type": "content", "content": script}, **fields).json()

    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 10
    assert reply["choices"][0]["message"]["reasoning_content"] == "Well, let us see about that."
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1}


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": "root ::= missing"},
        {"json_schema": {"type": "text"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}},
    ],
)
def test_a_wrong_grammar_is_refused_before_any_stream(qwen, fields):
    response = qwen.http.post("/v1/chat/completions", json={"messages": [ASK], "stream": True, **fields})

    assert response.status_code == 400
    assert "Cannot make a grammar" in response.json()["error"]["message"]
