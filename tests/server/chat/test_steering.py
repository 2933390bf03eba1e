"""A constraint settles the form of a reply, and never makes a decision for the model."""

import logging

import pytest

from server.chat.dialects import BY_NAME
from server.events import Usage
from server.request import OutputFormat
from speculative import LoadError
from tests.support.chat import GREEDY, STRING, calling, favouring, gather, play, request, result, tokens_of, tool, user
from tests.support.chat_templates import telling

TOOLS = [tool({"city": STRING}, "get_weather", required=["city"])]
CALL = ("get_weather", {"city": "Oslo"})
INLINE = [name for name, dialect in BY_NAME.items() if dialect.inline]


def wanting(prepared, script, then="x"):
    """The reply of a model that wants each token of the script, whatever it was given before; and its decoder."""
    vocabulary, decoder, events = prepared.setup.vocabulary, prepared.decoder(GREEDY, 400), []
    waiting, reason = tokens_of(prepared, script), None
    while reason is None:
        logits = favouring(vocabulary, waiting.pop(0) if waiting else vocabulary.eos)
        logits[tokens_of(prepared, then)[0]] += 10
        reason = decoder.accept(decoder.pick(logits))
        events += decoder.drain(["sampled"])
    return gather(events + decoder.finish(reason, Usage())), decoder


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_rehearsed_in_a_thought_stays_in_the_thought(chat, choice):
    written = BY_NAME["hermes"].write([CALL])
    thought = f"I would write\n{written}\nand that is all. Or <tool_call>, then."

    reply = play(chat("hermes").prepare(request(tools=TOOLS, tool_choice=choice)), f"<think>{thought}</think>{written}")

    assert (reply.reasoning, reply.text, reply.calls) == (thought, "", [CALL])


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_a_call_with_which_the_turn_ends_inside_a_thought_is_a_call(chat, name):
    script = "<think>" * (name == "hermes") + "Hm.\n" + BY_NAME[name].write([CALL, CALL])

    reply = play(chat(name).prepare(request(tools=TOOLS)), script)

    assert (reply.reasoning, reply.calls, reply.finished.reason) == ("Hm.", [CALL, CALL], "tool_calls")


@pytest.mark.parametrize("name", INLINE)
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("after", [".", "\nThat should do it."])
def test_a_model_that_is_done_calling_is_not_driven_into_another_call(chat, name, choice, after):
    prepared = chat(name).prepare(request(tools=TOOLS, tool_choice=choice, thinking=False))

    reply, _ = wanting(prepared, BY_NAME[name].write([CALL]) + after, then="<")

    assert (reply.text, reply.calls, reply.finished.reason) == ("", [CALL], "tool_calls")


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("made_up", ["calculate", "get_time", "get_weather_now"])
def test_a_tool_that_the_model_makes_up_never_becomes_another(chat, name, made_up):
    prepared = chat(name).prepare(request(tools=TOOLS, thinking=False))
    first, second = (BY_NAME[name].write([*calls, (made_up, CALL[1])]) for calls in ([], [CALL]))

    assert wanting(prepared, first)[0].calls == []
    if BY_NAME[name].separator:
        assert wanting(prepared, second)[0].calls == [CALL]


@pytest.mark.parametrize("name", ["hermes", "generic", "qwen-xml"])
def test_a_model_that_tries_a_refused_call_again_makes_it_once(chat, name):
    prepared = chat(name).prepare(request(tools=[tool({"mode": {"enum": ["a", "b"]}})], thinking=False))

    refused, allowed = (wanting(prepared, BY_NAME[name].write([("f", {"mode": m})] * 3), then="a")[0] for m in "ca")

    assert (refused.calls, refused.finished.reason) == ([("f", {"mode": "a"})], "tool_calls")
    assert allowed.calls == refused.calls * 3


def test_a_refused_key_does_not_lengthen_the_string_before_it(chat):
    script = BY_NAME["hermes"].write([("get_weather", {"city": "Oslo"})]).replace('"}', '",}')

    assert wanting(chat("hermes").prepare(request(tools=TOOLS)), script)[0].calls == [CALL]


def test_a_token_that_opens_a_turn_ends_this_one_unless_nothing_has_been_said(chat):
    prepared = chat("hermes").prepare(request(thinking=False))

    late, early = (wanting(prepared, script)[0] for script in ("56.<|im_start|>user\nMore", "<|im_start|>56."))

    assert (late.text, late.finished.reason, early.text) == ("56.", "stop", "x56.")


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"reasoning_budget": 2}, "aa\n\nTime is up, so I will give the answer now."),
        ({"reasoning_budget": 2, "reasoning_budget_message": ""}, "aa"),
        ({"reasoning_budget": 0}, ""),
    ],
)
def test_a_thought_that_is_cut_off_says_so_by_default(chat, fields, reasoning):
    assert wanting(chat("qwen-xml").prepare(request(**fields)), "a" * 80)[0].reasoning == reasoning


def test_no_tool_choice_keeps_the_prefix_tells_the_model_and_bans_both_tags(chat):
    free, prepared = (chat("hermes").prepare(request(tools=TOOLS, tool_choice=each)) for each in ("auto", "none"))

    assert prepared.text.startswith(free.text.partition("user\nx")[0] + "user\nx")
    assert "without calling any" in prepared.text.partition("user\nx")[2]
    assert wanting(prepared, "<tool_call>a</tool_call>")[0].text == "xax"


def test_only_a_choice_that_the_model_was_sure_of_counts_as_overruled(chat, vocabulary):
    prepared = chat().prepare(request(output_format=OutputFormat(grammar='root ::= "abc"')))
    torn = prepared.decoder(GREEDY, None)
    torn.pick(favouring(vocabulary, ord("x")) + favouring(vocabulary, ord("y")) + favouring(vocabulary, ord("z")))

    assert [wanting(prepared, script)[1].overruled for script in ("abc", "axc", "xyz")] == [0, 1, 3]
    assert torn.overruled == 0


def test_a_template_that_only_asks_for_a_format_keeps_its_own_words_and_gets_the_rest(chat):
    chat = chat(
        chat_template=telling('Write <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call> to use: ')
    )

    text = chat.render(request(user(), calling(CALL), result("Rain"), tools=TOOLS)).text

    assert (chat.dialect_name, chat.capabilities["supports_tools"]) == ("hermes", True)
    assert text.count("Does it.") == 1 and "You have access" not in text
    assert BY_NAME["hermes"].write([CALL]) in text


def test_a_result_that_the_template_would_show_as_the_users_words_is_marked(chat):
    source = "{% for m in messages %}<|im_start|>{{ m.role | replace('tool', 'user') }}\n{{ m.content }}<|im_end|>"
    source += "{% endfor %}<|im_start|>assistant\n"

    text = chat(chat_template=source).render(request(user(), calling(CALL), result("Rain"), tools=TOOLS)).text

    assert "user\n<tool_response>\nRain\n</tool_response>" in text


def test_a_flag_names_the_dialect_that_the_log_could_not_find(chat, caplog):
    source = telling("Ask for any of these in your own way: ")
    with caplog.at_level(logging.WARNING):
        named = chat(chat_template=source, tool_dialect="qwen-xml")
        assert not caplog.text
        found = chat(chat_template=source)

    assert (found.dialect_name, named.dialect_name, "--tool-dialect" in caplog.text) == ("generic", "qwen-xml", True)
    assert play(named.prepare(request(tools=TOOLS)), BY_NAME["qwen-xml"].write([CALL])).calls == [CALL]
    with pytest.raises(LoadError, match=r"--tool-dialect is 'hermse'.*hermes"):
        chat(tool_dialect="hermse")
