"""Reasoning, stops and log probabilities; and that drafts change none of a reply."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.chat.dialects import DIALECTS
from server.chat.format import ChatFormat
from server.chat.syntax.stops import StopFilter
from server.events import Text, TokenLogprob, Usage
from server.request import GenerationRequest, OutputFormat
from server.settings.chat import ChatSettings
from speculative import Work
from speculative.drafters.grammar import GrammarDrafter
from tests.support.chat import GREEDY, STRING, RefusedError, favouring, gather, play, request, tokens_of, tool, user
from tests.support.chat_calls import chunkings
from tests.support.drafters import erratic_oracle, with_drafters
from tests.support.scripted import scripted_engine

ANY_OBJECT = OutputFormat(schema={"type": "object"})
THOUGHTS = {
    "hermes": "<think>\nHm.\n</think>\n\n",
    "qwen-xml": "Hm.\n</think>\n\n",
    "seed": "<seed:think>Hm.</seed:think>",
    "gemma4": "<|channel>thought\nHm.\n<channel|>",
    "mistral": "[THINK]Hm.[/THINK]",
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
}


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("output_format", [None, ANY_OBJECT])
def test_a_thought_runs_free_and_goes_to_reasoning(chat, name, output_format):
    answer = '{"tag": "</think> <tool_call>"}'

    reply = play(chat(name).prepare(request(output_format=output_format)), THOUGHTS[name] + answer)

    assert (reply.reasoning, reply.text, reply.finished.reason) == ("Hm.", answer, "stop")
    assert reply.finished.reasoning_tokens >= len("Hm.")


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_formatted_reply_can_neither_end_in_its_thought_nor_go_on_in_prose(chat, name):
    prepared = chat(name).prepare(request(output_format=ANY_OBJECT))

    for script in (THOUGHTS[name].partition("Hm.")[0] + "Hm.", THOUGHTS[name] + "Sure!"):
        with pytest.raises(RefusedError):
            play(prepared, script)


def in_turns(prepared, *scripts):
    """The reply of a model that wants to end after each script, and goes on to the next only if it is made to."""
    vocabulary, decoder, events = prepared.setup.vocabulary, prepared.decoder(GREEDY, None), []
    waiting, reason = [token for script in scripts for token in (*tokens_of(prepared, script), vocabulary.eos)], None
    while reason is None:
        reason = decoder.accept(decoder.pick(favouring(vocabulary, waiting.pop(0))))
        events += decoder.drain(["sampled"])
        while reason is None and decoder.allowed(waiting[:1]) == 0:
            reason = decoder.accept(decoder.pick(favouring(vocabulary, decoder.forced()[0])))
            events += decoder.drain(["sampled"])
    return gather(events + decoder.finish(reason, Usage()))


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("output_format", [None, ANY_OBJECT])
def test_a_thought_in_which_the_turn_would_end_is_closed_and_the_model_answers(chat, name, output_format):
    prepared = chat(name, reasoning_budget_message="Enough.").prepare(request(output_format=output_format))

    reply = in_turns(prepared, THOUGHTS[name].partition("Hm.")[0] + "Hm.", "{}")

    assert (reply.reasoning, reply.text, reply.finished.reason) == ("Hm.", "{}", "stop")


def test_a_model_that_does_not_think_cannot_start_to_under_a_grammar(chat):
    for prepared in (
        chat("generic").prepare(request(output_format=ANY_OBJECT)),
        chat("hermes").prepare(request(output_format=ANY_OBJECT, thinking=False)),
    ):
        with pytest.raises(RefusedError):
            play(prepared, "<think></think>{}")


@pytest.mark.parametrize(
    ("form", "reasoning", "text"),
    [
        ("none", "", "<think>Hm.</think>Yes"),
        ("deepseek-legacy", "Hm.", "<think>Hm.</think>Yes"),
        ("auto", "Hm.", "Yes"),
    ],
)
def test_the_reasoning_format_says_where_thoughts_go(chat, form, reasoning, text):
    reply = play(chat("qwen-xml", reasoning_format=form).prepare(request()), "Hm.</think>Yes")

    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_skipping_the_parser_returns_what_the_model_wrote(chat):
    text = '<think>a</think><tool_call>{"name": "f", "arguments": {}}</tool_call>'

    assert play(chat("hermes", skip_chat_parsing=True).prepare(request(tools=[tool({})])), text).text == text


def stubborn(prepared, opening, repeated, count):
    """The reply of a model that writes the opening, and then wants to repeat itself for ever."""
    decoder, events = prepared.decoder(GREEDY, count), []
    for wanted in (tokens_of(prepared, opening) + tokens_of(prepared, repeated) * count)[:count]:
        forced = decoder.forced()
        token = decoder.pick(favouring(prepared.setup.vocabulary, wanted))
        assert forced[:1] in ([], [token])
        decoder.accept(token)
        events += decoder.drain(["sampled"])
    return gather(events + decoder.finish("length", Usage()))


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("budget", [0, 4])
def test_the_budget_ends_a_thought_and_the_answer_follows(chat, name, budget):
    prepared = chat(name, reasoning_budget_message="Enough.").prepare(request(reasoning_budget=budget))

    reply = stubborn(prepared, THOUGHTS[name].partition("Hm.")[0].rstrip(), "a", 60)

    assert reply.reasoning == "a" * budget + "Enough."
    assert set(reply.text) == {"a"}


def test_the_budget_waits_for_a_character_to_be_whole(chat):
    prepared = chat("qwen-xml", reasoning_budget=5, reasoning_budget_message=".").prepare(request())

    assert stubborn(prepared, "", "🦊", 20).reasoning == "🦊🦊."


@given(st.lists(st.text("ab", min_size=1, max_size=3), max_size=3), st.text("abc", max_size=12), st.data())
def test_text_is_held_only_while_it_could_start_a_stop_string(stops, text, data):
    stopper, fed, passed = StopFilter(stops), "", ""
    for chunk in data.draw(chunkings(text)):
        fed += chunk
        passed += stopper.feed(chunk)
        if stopper.matched:
            assert fed.startswith(passed + stopper.matched)
            ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
            assert (len(passed + stopper.matched), len(passed)) == min(ends)
            return
        assert not any(stop in fed for stop in stops)
        assert fed == passed or any(stop.startswith(fed.removeprefix(passed)) for stop in stops)
    assert passed + stopper.flush() == text


@pytest.mark.parametrize("chunks", [["abc"], ["ab", "c"], ["a", "bc"], ["a", "b", "c"]])
def test_the_stop_string_that_ends_first_wins_whatever_the_tokens(chunks):
    stopper = StopFilter(["abc", "b"])

    assert ("".join(map(stopper.feed, chunks)), stopper.matched) == ("a", "b")


@pytest.mark.parametrize(
    ("script", "text", "matched"),
    [
        ("a<|im_start|>user b", "a", "<|im_start|>user"),
        ("a<|im_start|>usual<|im_start|>", "ausual", None),
        ("a<|im_start|>x", "a<|im_start", "|>x"),
    ],
)
def test_a_stop_string_can_hold_a_control_token_which_stays_silent(chat, script, text, matched):
    reply = play(chat().prepare(GenerationRequest("id", "x", stop=("<|im_start|>user", "|>x"))), script)

    assert (reply.text, reply.finished.stop_string) == (text, matched)


def test_control_tokens_are_silent_unless_asked_for(chat):
    script = "a<|im_start|>b<think>"

    assert play(chat().prepare(GenerationRequest("id", "x")), script).text == "ab<think>"
    assert play(chat(special=True).prepare(GenerationRequest("id", "x")), script).text == script
    stopped = play(chat().prepare(GenerationRequest("id", "x", stop=("<|im_start|>",))), script)
    assert (stopped.text, stopped.finished.stop_string) == ("a", "<|im_start|>")


def test_log_probabilities_are_the_models_own_and_each_text_has_its_source(chat, vocabulary):
    decoder = chat().prepare(request(logprobs=2)).decoder(GREEDY, None)
    logits = np.full(vocabulary.size, -np.inf, np.float32)
    logits[[97, 98, 99]] = np.log([0.2, 0.5, 0.3]) + 7

    decoder.accept(decoder.pick(logits))

    logprob, text = decoder.drain(["lookup"])
    assert text == Text("b", "lookup")
    assert [(entry.piece, round(float(np.exp(entry.logprob)), 5)) for entry in (logprob, *logprob.top)] == [
        (b"b", 0.5),
        (b"b", 0.5),
        (b"c", 0.3),
    ]


def run(engine, prepared, max_tokens=400):
    """The reply, the sequence's tokens, and how many drafted tokens were kept and lost."""
    sequence, decoder = engine.open(), prepared.decoder(GREEDY, max_tokens)
    engine.begin(sequence, prepared.tokens, decoder)
    events, reason = [], None
    while reason is None:
        (outcome,) = engine.step([Work(sequence, 512)])
        assert outcome.error is None
        events, reason = events + decoder.drain(outcome.sources), outcome.finish
    kept = sequence.counts.accepted.total()
    answer = gather(events + decoder.finish(reason, Usage())), list(sequence.tokens)
    lost = sequence.counts.drafted.total() - kept
    engine.close()
    return *answer, kept, lost


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4", "deepseek-v4"])
def test_calls_are_the_same_under_drafts_that_are_right_wrong_and_forced(chat, vocabulary_path, name):
    calls = [("f", {"old": 'if x:\n    y = "🦊"\n', "new": "if x:\n"}), ("f", {"old": "a", "new": ""})]
    dialect = next(dialect for dialect in DIALECTS if dialect.name == name)
    script = THOUGHTS.get(name, THOUGHTS["hermes"]) + "Editing.\n" + dialect.write(calls)
    prepared = chat(name).prepare(request(tools=[tool({"old": STRING, "new": STRING}, required=["old", "new"])]))

    def run_with(*drafters):
        return run(scripted_engine(vocabulary_path, lambda _: script, drafters=drafters, spec_policy="fixed"), prepared)

    plain, tokens, _, _ = run_with()
    assert (plain.reasoning, plain.text, plain.calls) == ("Hm.", "Editing.", calls)
    for drafter in (erratic_oracle([tokens], 12), GrammarDrafter(16)):
        reply, drafted_tokens, kept, _ = run_with(drafter)
        assert (reply, drafted_tokens) == (plain, tokens)
        assert kept > 10


def test_forgiven_slips_are_the_same_under_drafts(chat, vocabulary, vocabulary_path):
    call = "<function=f>\n<parameter=old>\nx\n<parameter=new>\n'</parameter>'\n</parameter>\n</function>"
    script = ["Hm.", vocabulary.eos, f"{call}\n{call}"]
    prepared = chat("qwen-xml").prepare(request(tools=[tool({"old": STRING, "new": STRING}, required=["old", "new"])]))

    def run_with(*drafters):
        return run(scripted_engine(vocabulary_path, lambda _: script, drafters=drafters, spec_policy="fixed"), prepared)

    plain, tokens, _, _ = run_with()
    assert (plain.reasoning, plain.text, plain.calls) == ("Hm.", "", [("f", {"old": "x", "new": "'</parameter>'"})] * 2)
    for drafter in (erratic_oracle([tokens], 12), GrammarDrafter(16)):
        reply, drafted_tokens, kept, _ = run_with(drafter)
        assert (reply, drafted_tokens) == (plain, tokens)
        assert kept > 10


@pytest.mark.parametrize("output_format", [None, OutputFormat(grammar="root ::= [a-p]{40}")])
def test_log_probabilities_are_the_same_with_drafts_on_a_real_model(models, output_format):
    def run_with(*drafters):
        engine = with_drafters(models / "llama.gguf", *drafters)
        asked = request(user("hello"), logprobs=3, output_format=output_format)
        reply, *rest = run(engine, ChatFormat(engine.vocabulary, ChatSettings()).prepare(asked), 40)
        return [event for event in reply.events if isinstance(event, TokenLogprob)], *rest

    plain, tokens, _, _ = run_with()
    drafted, _, kept, lost = run_with(erratic_oracle([tokens], 6))

    assert kept > 0 < lost
    assert [entry.token for entry in drafted] == [entry.token for entry in plain] == tokens[-40:]
    assert [[e.logprob for e in (entry, *entry.top)] for entry in drafted] == [
        pytest.approx([e.logprob for e in (entry, *entry.top)], abs=0.05) for entry in plain
    ]


def test_a_format_and_tools_allow_either_a_call_or_the_format(chat):
    prepared = chat().prepare(request(tools=[tool({})], output_format=ANY_OBJECT))
    call = '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>'

    assert play(prepared, call).calls == [("f", {})]
    assert play(prepared, json.dumps({"a": call})).text == json.dumps({"a": call})
    with pytest.raises(RefusedError):
        play(prepared, "Sure!")
