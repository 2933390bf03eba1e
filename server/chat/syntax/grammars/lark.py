"""Builds a grammar in llguidance's Lark syntax.

Its lexer takes the longest match and never backs up. So white space always belongs to the start of a terminal.
"""

import re
from collections.abc import Sequence

from llguidance import regex_to_lark

from server.chat.syntax.frames import SPACE, escape
from server.chat.syntax.grammars.effort import is_workable, stop_if_late
from server.chat.syntax.markers import valid_text
from speculative.internal import GrammarError

ANY_TEXT = "(?s:.*)"
_MAX_CHARACTERS = 2**24
# llguidance follows rules by recursion, on a stack that it does not guard.
_MAX_DEPTH = 800
_NAME = re.compile(r"/(?:[^/\\]++|\\.)*+/|\b([rR]\d+)")


class Lark:
    """Each method returns an expression to use in a rule. Equal definitions are made once."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._size = 0
        self._names: dict[tuple[str, bool], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        self._check_depth(start)
        return "\n".join((f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items())))

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def spend(self, characters: int) -> None:
        """Count work towards the limits."""
        self._size += characters
        if self._size > _MAX_CHARACTERS:
            raise GrammarError(f"it grows to over {_MAX_CHARACTERS} characters")
        stop_if_late()

    def define(self, name: str, body: str) -> None:
        self.spend(len(body))
        self._bodies[name] = body

    def rule(self, body: str, *, terminal: bool = False) -> str:
        if (body, terminal) not in self._names:
            self._names[body, terminal] = self.new_name().upper() if terminal else self.new_name()
            self.define(self._names[body, terminal], body)
        return self._names[body, terminal]

    def terminal(self, body: str) -> str:
        return self.rule(body, terminal=True)

    def one_of(self, expressions: Sequence[str]) -> str:
        return self.rule(" | ".join(expressions))

    def can_match(self, terminal: str) -> bool:
        """For a terminal that uses no names."""
        self.spend(len(terminal))
        return is_workable(f"start: TEXT\nTEXT: {terminal}")

    def text_before(self, close: str, conditions: Sequence[str] = (), *, before: str = "", after: str = "") -> str:
        return self.terminal(text_before(close, conditions, before=before, after=after))

    def _check_depth(self, start: str) -> None:
        """Walks the rules in llguidance's own order."""
        unseen = {name.removesuffix("::_"): body for name, body in self._bodies.items()}
        path = [iter(_NAME.findall(start))]
        while path:
            if (name := next(path[-1], None)) is None:
                path.pop()
            elif name in unseen:
                path.append(iter(_NAME.findall(unseen.pop(name))))
                if len(path) > _MAX_DEPTH:
                    raise GrammarError(f"its rules are nested over {_MAX_DEPTH} deep")


def pattern(expression: str) -> str:
    return f"/{regex_to_lark(valid_text(expression), 'dw')}/" if expression else ""


def literal(text: str) -> str:
    return pattern(escape(text))


def spaced(text: str) -> str:
    """The text, after optional white space."""
    return pattern(f"{SPACE}?{escape(text)}")


def repeated(expression: str, fewest: int, most: int | None, *, after: int) -> str:
    """The rest of a run, after so many of its items."""
    return f"({expression}){{{max(fewest - after, 0)},{'' if most is None else most - after}}}"


def all_of(patterns: Sequence[str], excluded: Sequence[str] = ()) -> str:
    """Within a terminal: text that matches all of the patterns, and none of the excluded."""
    return " & ".join(
        [*map(pattern, patterns), *([f"~{pattern('(?:' + '|'.join(excluded) + ')')}"] if excluded else [])]
    )


def text_before(close: str, conditions: Sequence[str] = (), *, before: str = "", after: str = "") -> str:
    """Within a terminal: text that meets the conditions and does not hold `close`; then `close`.

    `before` and `after` wrap the text.
    """
    body = all_of(conditions or [ANY_TEXT], [ANY_TEXT + escape(close) + ANY_TEXT])
    return f"{literal(before)} ({body}) {literal(after + close)}"


OPTIONAL_SPACE = f"{pattern(SPACE)}?"
