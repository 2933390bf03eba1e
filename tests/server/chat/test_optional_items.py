"""llguidance would go on compiling these after their request was refused, until memory ran out."""

import pytest

from server.chat.syntax.grammars.characters import raw
from server.chat.syntax.grammars.gbnf import translate_gbnf
from server.chat.syntax.grammars.lark import MAX_OPTIONAL_ITEMS, Lark
from server.chat.syntax.grammars.patterns import translate_pattern
from speculative.internal import GrammarError

TOO_MANY = MAX_OPTIONAL_ITEMS + 1


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= " + '"a"? ' * TOO_MANY + '"b"',
        "root ::= " + '("a" | "") ' * TOO_MANY,
        "root ::= " + "row " * 100 + "\nrow ::= " + '"a"* ' * 100,
    ],
    ids=["repeats", "choices", "rules"],
)
def test_a_grammar_with_too_many_optional_items_is_refused_before_it_is_compiled(grammar):
    with pytest.raises(GrammarError, match="over 5000 optional items"):
        translate_gbnf(Lark(), grammar)


def test_items_that_must_come_are_not_counted():
    assert translate_gbnf(Lark(), "root ::= " + '("a" "b"?) ' * TOO_MANY)


@pytest.mark.parametrize("item", ["a?", "a*", "a{0,2}", "(a|)"])
def test_a_pattern_with_too_many_is_left_to_the_check(item):
    assert translate_pattern(item * MAX_OPTIONAL_ITEMS, raw).exact
    assert not translate_pattern(item * TOO_MANY, raw).exact
