import json
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speculative.drafters.text.index import WINDOW, Origin, TokenIndex
from speculative.drafters.text.variants import variants, without_line_numbers
from tests.speculative.drafters.writing import FUNCTION, Writer, chat

NUMBERINGS = ["{:6}\t", "{}: ", "{:05}| ", "{:4}→", "{:3} | ", "L{}: ", "{}:", "src/pay.py:{}:"]
SECRET = "The vault opens with quartz heron seventeen marble, then lantern."


def numbered(text, prefix, newline="\n"):
    return "".join(prefix.format(number) + line + newline for number, line in enumerate(text.splitlines(), 8))


def after_first(text, marker):
    head, tail = text.split(marker, 1)
    return head + marker, tail


def test_a_copy_is_drafted_whole(vocabulary):
    writer = Writer(vocabulary).begin(chat(f"Repeat this:\n{FUNCTION}"))
    head, tail = after_first(FUNCTION, "def settle")
    writer.write(head)
    assert writer.draft() == vocabulary.tokenize(tail)[:63]
    assert writer.write(tail[:-1]) == []


def test_a_draft_stops_before_an_end_token(vocabulary):
    writer = Writer(vocabulary).begin(chat("one two three four five six"))
    writer.write("one two three")
    assert vocabulary.detokenize(writer.draft()) == " four five six"


def test_a_loop_is_drafted_past_the_end_of_the_text(vocabulary):
    assert Writer(vocabulary).begin([500, 600, 700] * 4).draft(9) == [500, 600, 700] * 3


def test_the_continuation_that_most_matches_have_beats_the_latest(vocabulary):
    prompt = [*[401, 500, 600], *[402, 500, 600], *[403, 500, 600], *[404, 500, 700], 405, 500]
    assert Writer(vocabulary).begin(prompt).draft(1) == [600]


@pytest.mark.parametrize("prefix", NUMBERINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_line_numbers_and_crs_are_dropped(prefix, newline):
    assert dict(variants(f"A file:\n{numbered(FUNCTION, prefix, newline)}"))[Origin.PLAIN] == f"A file:\n{FUNCTION}"


def test_numbers_that_do_not_count_lines_stay():
    text = "3: a lone one\n10: ten\n20: twenty\n2024-03-01 a date\n2024-03-02 another\n"
    assert without_line_numbers(text) == text


@pytest.mark.parametrize("shown", [FUNCTION, numbered(FUNCTION, "{:6}\t", "\r\n"), json.dumps({"output": FUNCTION})])
@pytest.mark.parametrize("as_json", [False, True])
def test_a_file_is_drafted_as_the_model_will_write_it(vocabulary, shown, as_json):
    writer = Writer(vocabulary).begin(chat(shown))
    head, tail = after_first('{"old": ' + json.dumps(FUNCTION)[:-4] if as_json else FUNCTION[:-2], "(invoices")
    writer.write(head)
    assert writer.write(tail) == []


def test_the_source_is_rejoined_straight_after_an_edit(vocabulary):
    # What follows the edit also follows its last token elsewhere, more often and more recently.
    source = "alpha beta gamma delta epsilon zeta eta theta, iota kappa lambda."
    writer = Writer(vocabulary).begin(chat(source + " Then, no. Then, no."))
    writer.write("alpha beta gamma delta epsilon zeta eta omega,")
    assert vocabulary.detokenize(writer.draft(1)) == " i"


def test_a_rename_is_foreseen_once_it_was_made(vocabulary):
    writer = Writer(vocabulary).begin(chat(f"Rename open_balance.\n{FUNCTION}"))
    head, tail = after_first(FUNCTION.replace("open_balance", "spent_so_far"), "paid = []")
    writer.write(head)
    assert writer.write(tail[:-1]) == []


def test_a_word_changed_only_once_is_soon_copied_again(vocabulary):
    writer = Writer(vocabulary).begin(chat(FUNCTION))
    head, tail = after_first(FUNCTION.replace("open_balance", "spent", 1), "if open_balance + invoice")
    writer.write(head)
    assert writer.write(tail[:-1]) == []


PEOPLE = [
    ("Marta Kowalski", 41, "surveyor", "Gdansk"),
    ("Tobias Lindgren", 29, "baker", "Uppsala"),
    ("Chen Wei", 35, "data analyst", "San José"),
    ("Owen ap Rhys", 58, "vet", "Cardiff"),
]


@pytest.mark.parametrize(
    "line", ["{0}, {1}, {2}, {3}", "- {0} is {1} and works as a {2} in {3}.", "{n}. {0} ({1}); {2}; {3}"]
)
@pytest.mark.parametrize(
    "record",
    [
        '  {{\n    "name": "{0}",\n    "age": {1},\n    "job": "{2}",\n    "city": "{3}"\n  }},\n',
        "| {3} | {0} | {2} | {1} |\n",
    ],
)
def test_a_lists_further_lines_are_drafted_in_the_form_of_its_first(vocabulary, line, record):
    lines = [line.format(*person, n=number) for number, person in enumerate(PEOPLE, 1)]
    writer = Writer(vocabulary).begin(chat("Convert this.\n" + "\n".join(lines)))
    reply = "Here is the list in that form:\n" + "".join(record.format(*person) for person in PEOPLE)
    head, tail = after_first(reply.rstrip('"\n },|'), "Lindgren")
    writer.write(head)
    assert writer.write(tail) == []


def answered(writer, scope, question="What is the code?"):
    writer.begin(chat(question), scope).write(SECRET)
    return writer.end()


def recalls(writer, scope):
    writer.begin(chat("Something else entirely."), scope).write("The vault opens")
    text = writer.vocabulary.detokenize(writer.draft())
    writer.end()
    return "quartz heron" in text


def test_earlier_replies_are_drafted_from_only_in_their_scope(vocabulary):
    writer = Writer(vocabulary)
    answered(writer, "alice")
    assert (recalls(writer, "bob"), recalls(writer, "alice")) == (False, True)


def test_the_same_prompt_in_another_scope_gets_nothing_of_the_reply(vocabulary):
    writer = Writer(vocabulary)
    question = FUNCTION * 3
    answered(writer, "alice", question)
    assert "quartz" in "".join(writer.begin(chat(question), "bob").write(SECRET))


def test_no_memory_keeps_no_replies(vocabulary):
    writer = Writer(vocabulary, spec_lookup_ram=0)
    answered(writer, "")
    assert not recalls(writer, "")


def test_what_is_kept_stays_within_its_memory(vocabulary):
    writer, chance = Writer(vocabulary, spec_lookup_ram=1), random.Random(0)
    tracemalloc.start()
    for request in range(40):
        writer.begin(chance.choices(range(300, 800), k=200), scope=str(request % 5))
        writer.sequence.tokens += chance.choices(range(300, 800), k=1500)
        writer.end()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 << 18 < held < 1.3 * (1 << 20)
    answered(writer, "3")
    assert recalls(writer, "3")


def test_a_next_turn_indexes_only_what_is_new(vocabulary, monkeypatch):
    writer, indexed = Writer(vocabulary), []
    history = answered(writer, "", FUNCTION * 10)
    answered(writer, "", "Another conversation in the same slot.")
    extend = TokenIndex.extend
    monkeypatch.setattr(TokenIndex, "extend", lambda *call: indexed.extend(call[1]) or extend(*call))
    writer.begin(history[:-3] + vocabulary.tokenize(chat("Again."), parse_special=True))
    assert 0 < len(indexed) < 150 < len(history) / 5
    writer.write("def settle(")
    assert vocabulary.detokenize(writer.draft()).startswith("invoices, credit_limit):")


def test_a_long_prompt_is_respelt_a_little_in_each_step(vocabulary, monkeypatch):
    prompt, sizes, tokenize = vocabulary.tokenize(FUNCTION) * 100, [], vocabulary.tokenize
    monkeypatch.setattr(vocabulary, "tokenize", lambda text, **how: sizes.append(len(text)) or tokenize(text, **how))
    writer = Writer(vocabulary).begin(prompt)
    assert 0 < sum(sizes) < 10_000
    for _ in range(20):
        writer.drafter.read(writer.sequence)
    assert max(sizes) < 10_000 < len(FUNCTION) * 100 < sum(sizes)


@pytest.mark.parametrize("distinct", [1, 5000])
def test_an_index_and_its_searches_grow_no_faster_than_the_text(distinct):
    def cost(length):
        index, tokens = TokenIndex(), random.Random(0).choices(range(distinct), k=length)
        tracemalloc.start()
        index.extend(tokens, Origin.PROMPT)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert 0 < len(index.search(tokens[-WINDOW:])) < 120
        return peak

    assert cost(100_000) < 4.2 * cost(25_000) < 100 * 100_000


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=300), min_size=1, max_size=3), st.integers(1, 6))
def test_matches_are_those_of_a_plain_scan(passages, length):
    index, text = TokenIndex(), []
    for passage in passages:
        index.extend(passage * 2, Origin.PROMPT)
        text += passage * 2
    ends = [at + WINDOW for at in range(length, len(text) + 1) if text[at - length : at] == text[-length:]]
    assert index.matches(text[-WINDOW:], length).tolist() == ends[-96:]


TOKENS = st.lists(st.sampled_from([1, 2, 18, 28, 42, 76, 81, 198, 201, 216, 33, 34, 140, 260, 1799]), max_size=60)


@pytest.mark.parametrize("spec_type", ["lookup", "prediction", "ngram-mod"])
@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 150), TOKENS, TOKENS, st.booleans()), max_size=5))
def test_drafters_survive_shortened_edited_and_unrelated_histories(vocabulary, spec_type, requests):
    writer, history = Writer(vocabulary, spec_type, spec_ngram_mod_n_match=2, spec_ngram_mod_n_min=0), []
    for kept, new, reply, ended in requests:
        writer.begin([*history[:kept], *new, 260], prediction=vocabulary.detokenize(new))
        for place, token in enumerate(new[:20] + reply):
            draft = writer.draft(limit=place % 9)
            assert len(draft) <= place % 9 and all(0 <= each < vocabulary.size for each in draft)
            writer.sequence.tokens.append(token)
        history = writer.end() if ended else writer.sequence.tokens


def test_a_prediction_is_followed_from_its_start_and_across_edits(vocabulary):
    writer = Writer(vocabulary, "prediction").begin(chat("Go."), prediction=FUNCTION)
    reply = FUNCTION.replace("    paid = []\n", "").replace("break", "raise Overdrawn")
    missed = writer.write(reply)
    assert " raise" in missed and len(missed) <= 7


def test_a_prediction_ends_with_its_request(vocabulary):
    writer = Writer(vocabulary, "prediction").begin(chat("Go."), prediction=FUNCTION)
    assert writer.draft(3) == vocabulary.tokenize(FUNCTION)[:3]
    assert writer.begin(chat("Go.")).draft() == []
