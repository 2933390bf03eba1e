"""Grammars within every stated limit that would take llguidance, or our own code, minutes or gigabytes."""

import sys
import threading
from contextvars import copy_context

import pytest

from server.abandoning import ABANDONED
from server.chat.syntax.grammars.characters import in_json
from server.chat.syntax.grammars.effort import check_cost
from server.chat.syntax.grammars.patterns import translate_pattern
from server.errors import ClientGoneError, RequestError
from speculative.internal import GrammarCompiler, GrammarError
from tests.server.chat.test_grammars import formatted
from tests.support.chat import chat_format, play


@pytest.mark.parametrize("item", ['"a"? ', '"a"+ ', '("a"|"aa") '])
def test_a_costly_grammar_is_refused_and_never_compiled_in_the_server(vocabulary, monkeypatch, item):
    chat = chat_format(vocabulary, max_grammar_seconds=3)
    with monkeypatch.context() as patch:
        patch.setattr(GrammarCompiler, "compile", None)
        with pytest.raises(RequestError, match=r"512 MiB.*--max-grammar-seconds"):
            formatted(chat, grammar="root ::= " + item * 20_000)

    assert play(formatted(chat, grammar="root ::= " + item * 2), "aa").text == "aa"


@pytest.mark.skipif(sys.platform != "linux", reason="macOS limits no memory")
def test_memory_ends_a_trial_that_has_all_the_time_it_wants():
    with pytest.raises(GrammarError, match="512 MiB"):
        check_cost("start: TEXT\nTEXT: " + '"a"? ' * 100_000, 3600)


@pytest.mark.parametrize("items", [2000, 20_000], ids=["at its steps", "to compile"])
def test_a_costly_pattern_is_left_to_the_check(vocabulary, items):
    prepared = formatted(chat_format(vocabulary), schema={"type": "string", "pattern": f"^{'a?' * items}$"})

    assert play(prepared, '"b"').text == '"b"'


@pytest.mark.parametrize("item", [r"\w?", ".", "(a|b)|"])
def test_a_pattern_that_grows_too_long_is_left_to_the_check(item):
    assert translate_pattern(item * 20, in_json).exact
    assert not translate_pattern(item * 5000, in_json).exact


def test_a_grammar_that_is_late_is_refused(vocabulary):
    with pytest.raises(RequestError, match=r"took too long.*--max-grammar-seconds"):
        formatted(chat_format(vocabulary, max_grammar_seconds=1e-9), schema={})


def test_work_on_a_grammar_stops_when_its_client_has_left(vocabulary):
    chat, context, left = chat_format(vocabulary), copy_context(), threading.Event()
    context.run(ABANDONED.set, left)
    left.set()

    with pytest.raises(ClientGoneError):
        context.run(formatted, chat, schema={})
