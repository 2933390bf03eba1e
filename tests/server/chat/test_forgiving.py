"""The reader forgives what real models write, takes quoted text for no call, and never depends on the tokens."""

import random
from dataclasses import replace

import pytest

from server.chat.dialects import BY_NAME
from server.chat.reply.splitter import Splitter
from server.chat.syntax.stops import StopFilter
from server.events import Text
from server.request import Message, OutputFormat
from tests.support.chat import STRING, RefusedError, gather, play, request, tool, user

INLINE = [name for name, dialect in BY_NAME.items() if dialect.inline]
TAGGED = ["qwen-xml", "seed", "glm", "minimax-m2", "deepseek-v4"]
TOOLS = [tool({"a": STRING, "b": STRING}, required=["a", "b"]), tool({}, "g")]
CALL = ("f", {"a": "x", "b": "y"})
JSON_CALL = '{"name": "f", "arguments": {"a": "x", "b": "y"}}'


def read(shape, chunks, *, cut=False):
    splitter = Splitter(shape)
    return gather([part for chunk in chunks for part in splitter.feed(chunk)] + splitter.finish(cut=cut))


@pytest.fixture
def reply(chat):
    """The reasoning, text and calls of a script: under the grammars, and the same whole and by characters."""

    def play_all_ways(name, script, *messages, **fields):
        prepared = chat(name).prepare(request(*messages, **{"tools": TOOLS, "thinking": False, **fields}))
        streaming = replace(prepared.setup.shape, stream_arguments=True)
        first, *others = (
            (each.reasoning, each.text, each.calls)
            for each in (play(prepared, script), read(prepared.setup.shape, [script]), read(streaming, script))
        )
        assert others == [first, first]
        return first

    return play_all_ways


@pytest.mark.parametrize("name", INLINE)
@pytest.mark.parametrize(
    "quoting",
    [
        "Like this:\n\n```xml\n{}\n```\n",
        "Like this: ```\n\n{}\n```",
        "~~~\n{}\n~~~",
        "````md\n```\nx\n```\n{}\n````",
        "```md\n```sh\nls\n```\n{}\n```",
        "Write `{}`",
        "Write ``a ` and {}`` here.",
        'Write "{}" here.',
    ],
)
def test_a_quoted_call_stays_text_and_a_real_one_can_follow(reply, name, quoting):
    text = quoting.format(BY_NAME[name].write([CALL]))

    assert reply(name, text) == ("", text, [])
    assert reply(name, f"{text}\n{BY_NAME[name].write([('g', {})])}") == ("", text.rstrip("\n"), [("g", {})])


@pytest.mark.parametrize("name", INLINE)
@pytest.mark.parametrize("text", ["A stray ` mark.", "```sh\nls", "```sh\nls```", 'A 5" disk.'])
def test_a_quotation_that_is_never_closed_does_not_cost_the_call(reply, name, text):
    assert reply(name, text + BY_NAME[name].write([CALL])) == ("", text, [CALL])


def test_half_an_example_does_not_take_in_the_call_after_it(reply):
    text = "Start with `<tool_call><function=f><parameter=a>` as I do."

    assert reply("qwen-xml", f"{text}\n{BY_NAME['qwen-xml'].write([CALL])}") == ("", text, [CALL])


def test_a_quoted_call_stays_text_in_a_thought_after_a_prefill_and_when_cut_off(reply, chat):
    call = BY_NAME["qwen-xml"].write([CALL])
    shape = chat("qwen-xml").prepare(request(tools=TOOLS, thinking=False)).setup.shape

    assert reply("qwen-xml", f"`{call}`</think>So.", thinking=True) == (f"`{call}`", "So.", [])
    assert reply("qwen-xml", f"{call}\n```", user(), Message("assistant", "```\n")) == ("", f"{call}\n```", [])
    assert read(shape, [f"```\n{call}"], cut=True).text == f"```\n{call}"


@pytest.mark.parametrize(
    "name", ["qwen-xml", "seed", "minimax-m2", "deepseek", "deepseek-r1", "deepseek-v4", "kimi-k2"]
)
@pytest.mark.parametrize("closed", [False, True])
def test_a_call_with_no_outer_tag_is_a_call(reply, name, closed):
    dialect = BY_NAME[name]
    first, second = (dialect.bare.write([call]) for call in (CALL, ("g", {})))

    assert reply(name, f"Now.{first}{second}" + f"\n{dialect.closing_tag}" * closed) == ("", "Now.", [CALL, ("g", {})])


@pytest.mark.parametrize(
    "text", ["<function=other>\n</function>", "Use <function=f> for it.", "<function>x</function>"]
)
def test_an_inner_tag_that_starts_no_declared_call_stays_text(reply, text):
    assert reply("qwen-xml", text) == ("", text, [])


def test_a_call_with_no_outer_tag_is_held_to_its_schema_and_to_one_call(chat):
    prepared = chat("qwen-xml").prepare(request(tools=TOOLS, thinking=False, parallel_tool_calls=False))
    call = "<function=g>\n</function>\n</tool_call>"

    assert play(prepared, call).calls == [("g", {})]
    for script in (call.replace("=g>", "=f>\n<parameter=a>\nx\n</parameter>"), call + call):
        with pytest.raises(RefusedError):
            play(prepared, script)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("value", ['print("{0}")', "<p>1{0}\n  <p>2{0}\n", "ends with {0}", "{1}other{2}"])
def test_a_raw_value_can_hold_its_own_tags(reply, name, value):
    syntax = BY_NAME[name].arguments
    text = value.format(syntax.close, syntax.before_key.text, syntax.after_key.text)
    call = ("f", {"a": text, "b": text})

    assert reply(name, BY_NAME[name].write([call])) == ("", "", [call])


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("value", ["x", ""])
def test_a_value_with_no_closing_tag_ends_at_the_next_argument(reply, name, choice, value):
    syntax, call = BY_NAME[name].arguments, ("f", {"a": value, "b": "y"})
    script = BY_NAME[name].write([("g", {}), call]).replace("\n" * syntax.padded + syntax.close, "", 1)

    assert reply(name, script, tool_choice=choice) == ("", "", [("g", {}), call])


def test_a_last_value_with_no_closing_tag_ends_with_the_call(reply):
    script = "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\ny\n</function>\n</tool_call>"

    assert reply("qwen-xml", script) == ("", "", [CALL])


@pytest.mark.parametrize("name", BY_NAME)
def test_an_answer_that_is_only_a_calls_json_is_the_call(reply, name):
    assert reply(name, f"\n{JSON_CALL}") == ("", "", [CALL])
    assert reply(name, f"[{JSON_CALL}, {JSON_CALL}]\n") == ("", "", [CALL, CALL])


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (JSON_CALL.replace('"f"', '"other"'), {}),
        (JSON_CALL + " is what I would send.", {}),
        (f"I would send {JSON_CALL}", {}),
        (f"```json\n{JSON_CALL}\n```", {}),
        (JSON_CALL[:-1] + ', "more": 1}', {}),
        (JSON_CALL, {"output_format": OutputFormat(schema={"type": "object"})}),
        (JSON_CALL, {"tool_choice": "none"}),
    ],
)
def test_other_json_stays_text(reply, text, fields):
    assert reply("hermes", text, **fields) == ("", text, [])


NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    "script",
    [
        f"<|channel|>analysis <|message|>Hm.{NEXT}<|channel|> final <|message|>Yes",
        f"<|channel|>musing<|message|>Hm.{NEXT}{FINAL}Yes",
        f"<|channel|>??<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary?<|message|>Yes",
        f"<|channel|>Hm.{NEXT}{FINAL}Yes",
        f"<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>{FINAL}Yes<|end|>",
        f"analysis<|message|>Hm.<|start|>assistant{FINAL}Y<|message|>es",
        f"<|channel|>analysis<|message|>Hm.{FINAL}Yes",
        f"<|channel|>commentary to=browser.open<|message|>Hm.{NEXT}<|message|>Yes",
        f"{FINAL}Yes{NEXT}<|channel|>analysis<|message|>Hm.<|end|>",
    ],
)
def test_an_odd_gpt_oss_header_is_read(reply, script):
    assert reply("gpt-oss", script) == reply("gpt-oss", script, tools=()) == ("Hm.", "Yes", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary <|constrain|>json to=functions.g",
        "<|channel|>commentary<|constrain|>json<|channel|>commentary to=functions.g ",
        "<|channel|>analysis to=functions.g code",
        "<|channel|>comment to=functions.g <|constrain|>json",
        " to=functions.g <|constrain|>json<|channel|>commentary",
    ],
)
def test_a_gpt_oss_recipient_makes_a_call_wherever_it_stands(reply, header):
    assert reply("gpt-oss", f"<|channel|>analysis<|message|>Hm.{NEXT}{header}<|message|>{{}}") == (
        "Hm.",
        "",
        [("g", {})],
    )


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("name", "script", "reasoning", "text"),
    [
        ("gemma4", "<channel|>Yes", "", "Yes"),
        ("gemma4", "Yes <channel|>and no.<channel|>", "", "Yes and no."),
        ("gemma4", "<|channel>thought\nA<channel|>Yes<|channel>thought\nB<channel|>, so.", "AB", "Yes, so."),
        ("gemma4", "<|channel>thought\n<|channel>thought\nA<channel|><|channel>\nB<channel|>Yes", "AB", "Yes"),
        ("gemma4", "Yes<tool_call|>", "", "Yes"),
        ("gemma4", "It ends with `<channel|>`.", "", "It ends with `<channel|>`."),
        ("qwen-xml", "<think>\nA\n</think>\n\n</think>\n\nYes", "A", "Yes"),
        ("hermes", "Yes.</think></tool_call>", "", "Yes."),
        ("hermes", "The <think> and </think> tags.", "", "The <think> and </think> tags."),
        ("hermes", "So <tool_call>x</tool_call>", "", "So <tool_call>x</tool_call>"),
        ("mistral", "Yes.[THINK]A[/THINK]", "A", "Yes."),
        ("generic", "<a><think>A</think></a>", "", "<a><think>A</think></a>"),
    ],
)
def test_a_marker_out_of_place_is_left_out_and_talk_of_one_is_not(reply, thinking, name, script, reasoning, text):
    assert reply(name, script, thinking=thinking) == (reasoning, text, [])


@pytest.mark.parametrize("name", BY_NAME)
def test_any_way_of_cutting_a_reply_into_tokens_gives_the_same_result(chat, name):
    chance, shape = random.Random(name), chat(name).prepare(request(tools=TOOLS, thinking=False)).setup.shape
    dialect, thinking = shape.dialect, shape.thinking
    calls = [form.write([call]) for form in (dialect, dialect.bare or dialect) for call in (CALL, ("g", {}))]
    words = [*calls, JSON_CALL, thinking.open, *sorted(thinking.markers | dialect.markers), "final", " to=", "abc"]
    words += ["`", "```", '"', "\n", "\n\n", " ", "ab", "🦊"]

    def word():
        whole = chance.choice(words)
        start, end = sorted(chance.choices(range(len(whole) + 1), k=2))
        return chance.choice([whole, whole, whole, whole[:end], whole[start:], whole[:start] + whole[end:]])

    def result(chunks, cut, stream_arguments):
        reply = read(replace(shape, stream_arguments=stream_arguments), chunks, cut=cut)
        stopper = StopFilter(["abc", "b`", "b", "<think>ab"], ["<think>"])
        passed = "".join(stopper.feed(event.text) for event in reply.events if isinstance(event, Text))
        return reply, passed + stopper.flush(), stopper.matched

    with_calls = 0
    for _ in range(150):
        text = "".join(word() for _ in range(chance.randint(1, 7)))
        cuts = sorted(chance.choices(range(len(text) + 1), k=6))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        how = chance.random() < 0.3, chance.random() < 0.5
        whole = result([text], *how)
        assert result(text, *how) == whole == result(pieces, *how), text
        with_calls += bool(whole[0].calls)
    assert with_calls > 2


@pytest.mark.parametrize("name", BY_NAME)
def test_no_character_of_a_reply_with_no_marker_is_dropped(chat, name):
    chance, shape = random.Random(name), chat(name).prepare(request(tools=TOOLS, thinking=False)).setup.shape
    words = ["<", "<|", "[", "{", '{"name": "f"', "<func", "</", "`", "```", '"', "\n", " ", "a", "🦊"]

    for _ in range(40):
        text = "".join(chance.choices(words, k=chance.randint(1, 6)))
        assert read(shape, text).text == text
