"""A model that was trained to think and to call tools, served with no flags, in each protocol."""

import json
import re
from functools import partial

import pytest

from server.chat.syntax.layout import Layout
from server.cli.main import main
from tests.slow.calls.conversations import Chat, Messages, Responses, tool

pytestmark = pytest.mark.timeout(1800)

WEATHER = tool("get_weather", "Get the current weather in a city.", city="string")
SHELL = tool("bash", "Run a shell command.", command="string")
STOCK = tool("stock_price", "Get the latest price of a share.", ticker="string")
_LINE = {"type": "object", "properties": {"item": {"type": "string"}, "quantity": {"type": "integer"}}}
ORDER = tool("place_order", "Order goods for a customer.", customer="string", lines={"type": "array", "items": _LINE})
TAGS = re.compile(r"</?(tool_call|tool_response|think)>|<\|im_|\"arguments\"")


@pytest.fixture(params=[Chat, Responses, Messages], ids=lambda protocol: protocol.__name__)
def talk(request, server):
    return partial(request.param, server.url)


def assert_prose(reply):
    assert reply.text.strip() and not reply.calls and not TAGS.search(reply.text), reply


def test_the_server_knows_what_the_model_can_do(server):
    props = server.http.get("/props").json()

    assert (props["chat_dialect"], props["chat_thinks"]) == ("hermes", True)
    assert props["chat_template_caps"]["supports_tools"]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.6, "seed": 1}], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("question", "call"),
    [
        ("What is the weather in Oslo?", ("get_weather", {"city": "Oslo"})),
        ("Do I need an umbrella in Lima today?", ("get_weather", {"city": "Lima"})),
        ("How warm is it in Cairo right now?", ("get_weather", {"city": "Cairo"})),
        ("Tell me the current weather for Hanoi.", ("get_weather", {"city": "Hanoi"})),
        ("What does a share of MSFT cost?", ("stock_price", {"ticker": "MSFT"})),
    ],
)
def test_a_question_gets_one_clean_call(talk, question, call, sampling):
    reply = talk([WEATHER, STOCK], **sampling).ask(question)

    assert (reply.calls, reply.text, reply.thought, reply.ended) == ([call], "", "", True)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_model_makes_as_many_calls_as_it_means_to(talk, choice):
    one, two = (talk([WEATHER], choice=choice).ask(f"What is the weather in {x}?") for x in ("Oslo", "Oslo and Rome"))

    assert [[each["city"] for _, each in reply.calls] for reply in (one, two)] == [["Oslo"], ["Oslo", "Rome"]]


def test_a_call_that_is_required_but_useless_still_ends(talk):
    reply = talk([WEATHER], choice="required").ask("Write me a haiku about autumn.")

    assert reply.ended and 0 < len(reply.calls) == len(set(map(str, reply.calls)))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_rehearsed_in_a_thought_is_made_once(talk, choice):
    reply = talk([WEATHER], thinking=True, choice=choice).ask("What is the weather in Oslo?")

    assert "<tool_call>" in reply.thought, "The model no longer rehearses here, so this shows nothing."
    assert (reply.calls, reply.text, reply.ended) == ([("get_weather", {"city": "Oslo"})], "", True)


@pytest.mark.parametrize("budget", [10, 30, 50])
@pytest.mark.parametrize(("question", "answer"), [("What is 7*8?", "56"), ("What is the capital of Peru?", "Lima")])
def test_a_thought_that_runs_out_of_budget_leaves_a_clean_answer(talk, budget, question, answer):
    reply = talk(thinking=True, budget=budget, max_tokens=budget + 80).ask(f"{question} Be brief.")

    assert reply.ended and answer in reply.text and len(reply.text) < 100, reply
    assert not re.match(r"\s*(user|assistant)\b", reply.text)


@pytest.mark.parametrize(
    ("offered", "question"),
    [(WEATHER, "What is the weather in Oslo?"), (SHELL, "List the files in /tmp."), (STOCK, "Look up MSFT for me.")],
)
def test_no_tool_choice_gives_prose_and_keeps_the_cached_tools(talk, offered, question):
    calling = talk([offered]).ask(question)

    reply = talk([offered], choice="none", max_tokens=40).ask(question)

    assert calling.calls
    assert_prose(reply)
    assert reply.cached_tokens > 0.9 * calling.prompt_tokens


def test_a_long_name_is_written_in_the_models_own_tokens(talk):
    reply = talk([tool("calculate_future_value", "Grow a sum.", amount="number")]).ask("What will 1000 grow to?")

    assert reply.calls == [("calculate_future_value", {"amount": 1000})]


def test_a_value_that_the_schema_refuses_does_not_start_a_loop(talk):
    fan = tool("set_mode", "Set the fan's mode.", mode={"type": "string", "enum": ["low", "high"]})

    reply = talk([fan]).ask("Turn the fan off")

    assert len(reply.calls) <= 1 and reply.ended


def test_a_key_that_the_tool_lacks_does_not_change_the_text_before_it(talk):
    mail = tool("send_mail", "Send a mail.", to="string", subject="string", body="string")
    open_ended = mail | {"parameters": mail["parameters"] | {"additionalProperties": True}}
    question = "Mail bob@example.org the body 'See you.' with the subject Hi, then the attachment a.pdf"

    [(_, held)], [(_, free)] = (talk([each]).ask(question).calls for each in (mail, open_ended))

    assert len(free) > len(held), "The model no longer adds a key here, so this shows nothing."
    assert held["body"] == "See you."


def test_a_tool_that_the_model_makes_up_does_not_become_another(talk):
    reply = talk([WEATHER]).ask("What time is it in Tokyo?")

    assert (reply.calls, "get_time" in reply.text, reply.ended) == ([], True, True)


@pytest.mark.parametrize(
    ("offered", "question", "thinking", "indented"),
    [
        (WEATHER, "What is the weather in Oslo?", False, False),
        (WEATHER, "What is the weather in Oslo?", True, False),
        (ORDER, "Order 2 pens and 3 rulers for Acme.", False, False),
        (ORDER, "Order 2 pens for Acme.", False, True),
    ],
)
def test_a_call_is_not_read_again(talk, offered, question, thinking, indented):
    # Another protocol's run of this test must not supply the next prompt.
    conversation = talk([offered], thinking=thinking, cache_salt=talk.func.__name__)
    example = {"name": "place_order", "arguments": {"customer": "Bo", "lines": [{"item": "ink", "quantity": 1}]}}
    rule = f"Every function call must be indented like this:\n{json.dumps(example, indent=2)}"
    conversation.history += [{"role": "system", "content": rule}] * indented
    first = conversation.ask(question)
    assert bool(Layout.in_id(conversation.open_calls[0]).broken) == indented

    conversation.max_tokens = 1
    second = conversation.answer('{"status": "ok"}')

    assert second.cached_tokens >= first.prompt_tokens + first.written_tokens - 1


@pytest.mark.parametrize("thinking", [False, True])
def test_a_result_is_used(talk, thinking):
    conversation = talk([WEATHER], thinking=thinking)
    conversation.ask("What is the weather in Oslo?")

    reply = conversation.answer('{"celsius": 23, "sky": "foggy"}')

    assert_prose(reply)
    assert "23" in reply.text and "{" not in reply.text


def test_messages_does_not_think_unasked(server):
    reply = Messages(server.url, max_tokens=64).ask("What is 7*8? Be brief.")

    assert (reply.thought, "56" in reply.text, reply.ended) == ("", True, True)


def test_the_log_counts_where_the_model_was_overruled(server):
    Chat(server.url, [WEATHER], choice="required").ask("Translate 'cat' into French.")
    Chat(server.url, [WEATHER]).ask("What is the weather in Oslo?")

    fought, agreed = re.findall(r"Slot \d finished: .*", server.log)[-2:]
    assert ("overruled" in fought, "overruled" in agreed) == (True, False)


def test_forerun_check_finds_the_calls_clean(thinker, capsys):
    assert main(["check", "-m", str(thinker), "-c", "4096", "--json"]) == 0

    trials = json.loads(capsys.readouterr().out)["tool_calls"]
    assert [(each["thinking"], each["clean"]) for each in trials] == [(False, True), (True, True)], trials
