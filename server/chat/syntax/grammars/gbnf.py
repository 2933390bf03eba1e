"""Translates a GBNF grammar. As much as can be is one terminal, which llguidance masks far faster than rules."""

from collections.abc import Iterator

from server.chat.syntax.grammars.characters import raw
from server.chat.syntax.grammars.gbnf_lexing import parts_to_split
from server.chat.syntax.grammars.gbnf_syntax import Part, parse_gbnf
from server.chat.syntax.grammars.lark import Lark, pattern
from speculative.internal import GrammarError

MAX_DEPTH = 200


def translate_gbnf(lark: Lark, source: str) -> str:
    """Define the rules that `root` needs, and return its name."""
    rules, recursive = _needed(parse_gbnf(source))
    split = parts_to_split(rules, recursive) if recursive else set()
    names = {name: lark.new_name() if rule in split else lark.new_name().upper() for name, rule in rules.items()}

    def write(part: Part) -> str:
        if part.kind == "name":
            return names[part.name]
        if part.kind == "text":
            pieces = [raw(characters) for characters in part.sets]
            return " ".join(map(pattern, pieces if part in split else ["".join(pieces)])) or '""'
        inner = [write(child) for child in part.children]
        if part.kind == "repeat":
            body = f"({inner[0]}){{{part.fewest},{part.most or ''}}}"
        elif len(inner) == 1:
            return inner[0]
        else:
            body = (" | " if part.kind == "choice" else " ").join(inner) or '""'
        return lark.rule(body, terminal=part not in split)

    for name, rule in rules.items():
        lark.define(names[name], write(rule))
    return names["root"]


def _needed(rules: dict[str, Part]) -> tuple[dict[str, Part], set[str]]:
    """The rules that `root` needs, and the names of those that lead to a recursion."""
    heights: dict[str, int] = {}
    recursive: set[str] = set()

    def visit(name: str, depth: int) -> None:
        if name not in rules:
            raise GrammarError(f"there is no rule named `{name}`")
        if depth > MAX_DEPTH:
            raise GrammarError(f"its rules are nested over {MAX_DEPTH} deep")
        heights[name], used = 0, list(_names_in(rules[name]))
        for other in used:
            if other not in heights:
                visit(other, depth + 1)
        # A rule that is still being visited has no height yet.
        if any(other in recursive or not heights[other] for other in used):
            recursive.add(name)
        heights[name] = 1 + max((heights[other] for other in used), default=0)
        if heights[name] > MAX_DEPTH:
            raise GrammarError(f"its rules are nested over {MAX_DEPTH} deep")

    visit("root", 0)
    return {name: rules[name] for name in heights}, recursive


def _names_in(part: Part) -> Iterator[str]:
    if part.kind == "name":
        yield part.name
    for child in part.children:
        yield from _names_in(child)
