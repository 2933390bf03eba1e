"""Builds a grammar in llguidance's Lark syntax.

Its lexer takes the longest match and never backs up. So white space always belongs to the start of a terminal.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark

from server.chat.frames import SPACE, escape
from server.chat.grammars.schema import Node, Schema
from server.chat.markers import valid_text
from speculative.errors import GrammarError

ANY_TEXT = "(?s:.*)"
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": SPACE}}
# A rule's parameter has this many bits.
_TRACKED_MEMBERS = 64
_MAX_CHARACTERS = 2**24


@dataclass(frozen=True)
class Member:
    expression: str
    required: bool = False


class Lark:
    """Each method returns an expression to use in a rule. Equal definitions are made once."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0
        self._names: dict[str, str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join((f"start: {start}", *self._lines))

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > _MAX_CHARACTERS:
            raise GrammarError(f"it grows to over {_MAX_CHARACTERS} characters")
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, *, terminal: bool = False) -> str:
        if body not in self._names:
            self._names[body] = self.new_name().upper() if terminal else self.new_name()
            self.define(self._names[body], body)
        return self._names[body]

    def one_of(self, expressions: Sequence[str]) -> str:
        return self.rule(" | ".join(expressions))

    def json(self, schema: Schema, node: Node) -> str:
        return self.rule(f"%json {json.dumps(schema.standalone(node) | _JSON_OPTIONS)}")

    def text_before(self, close: str, conditions: Sequence[str] = (), *, before: str = "", after: str = "") -> str:
        """Text that meets the conditions and does not hold `close`; then `close`. `before` and `after` wrap it."""
        body = " & ".join((*map(pattern, conditions or [ANY_TEXT]), f"~{pattern(ANY_TEXT + escape(close) + ANY_TEXT)}"))
        return self.rule(f"{literal(before)} ({body}) {literal(after + close)}", terminal=True)

    def other_than(self, words: Sequence[str], shape: str, *, before: str, after: str) -> str:
        """A word of some shape that is none of these, between two patterns."""
        excluded = f" & ~{pattern('|'.join(map(escape, words)))}" if words else ""
        return self.rule(f"{pattern(before)} ({pattern(shape)}{excluded}) {pattern(after)}", terminal=True)

    def any_order(self, members: Sequence[Member], separator: str = "", extra: str | None = None) -> str:
        """Each member at most once, and all that are required. `extra` may come any number of times."""
        ordered = sorted(members, key=lambda member: not member.required)
        tracked, untracked = ordered[:_TRACKED_MEMBERS], ordered[_TRACKED_MEMBERS:]
        repeatable = [member.expression for member in untracked] + ([extra] if extra else [])
        if not members:
            return f"({extra} ({separator} {extra})*)?" if extra else ""
        item, rest = self.new_name(), self.new_name()
        choices = [f"{m.expression} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, m in enumerate(tracked)]
        self.define(f"{item}::_", " | ".join(choices + [f"{expression} {rest}::_" for expression in repeatable]))
        required = sum(member.required for member in tracked)
        may_end = f" %if is_ones([0:{required}])" if required else ""
        may_go_on = "" if repeatable else f" %if not(is_ones([0:{len(tracked)}]))"
        self.define(f"{rest}::_", f'""{may_end} | {separator} {item}::_{may_go_on}')
        return self.rule(f"{item}::0x0") + ("" if required else "?")


def pattern(expression: str) -> str:
    return f"/{regex_to_lark(valid_text(expression), 'dw')}/" if expression else ""


def literal(text: str) -> str:
    return pattern(escape(text))


def spaced(text: str) -> str:
    """The text, after optional white space."""
    return pattern(f"{SPACE}?{escape(text)}")


OPTIONAL_SPACE = f"{pattern(SPACE)}?"
