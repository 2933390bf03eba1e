"""Translates GBNF, llama.cpp's grammar format.

llguidance's own translator garbles some escapes, and sets no bound on depth. It also splits a grammar into terminals
that its greedy lexer can get wrong, so here all that is not recursive becomes one terminal, which is exact.
"""

import re
from dataclasses import dataclass, field

from server.chat.grammars.lark import Lark, literal
from speculative.errors import GrammarError

# llguidance follows rules by recursion, on a stack that it does not guard.
MAX_DEPTH = 200
_MAX_GROUP_DEPTH = 25
_MAX_REPEATS = 10_000
_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#[^\n]*)
    |(?P<rule>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
    |(?P<mark>[|().])
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t"} | {f"\\{character}": character for character in '\\"[]-'}


@dataclass(frozen=True)
class _Reference:
    name: str


@dataclass
class _Rule:
    parts: list[str | _Reference] = field(default_factory=list)
    # The last part is something that can be repeated, and it starts at this index.
    last_item: int | None = None
    group_starts: list[int] = field(default_factory=list)


def translate_gbnf(lark: Lark, source: str) -> str:
    """Define the rules that `root` needs, and return its name."""
    rules = _parse(source.removeprefix("\ufeff"))
    names: dict[str, str] = {}
    heights: dict[str, int] = {}

    def define(name: str, depth: int) -> None:
        if name not in rules:
            raise GrammarError(f"there is no rule named `{name}`")
        if depth > MAX_DEPTH:
            raise GrammarError(f"its rules are nested over {MAX_DEPTH} deep")
        names[name] = lark.new_name()
        used = [part.name for part in rules[name].parts if isinstance(part, _Reference)]
        for other in used:
            if other not in names:
                define(other, depth + 1)
        heights[name] = 1 + max((heights.get(other, 0) for other in used), default=0)
        if heights[name] > MAX_DEPTH:
            raise GrammarError(f"its rules are nested over {MAX_DEPTH} deep")
        # A rule that is still being defined has a lower-case name, so recursion never makes a terminal.
        if all(names[other].isupper() for other in used):
            names[name] = names[name].upper()
        body = " ".join(part if isinstance(part, str) else names[part.name] for part in rules[name].parts)
        lark.define(names[name], body)

    define("root", 0)
    return names["root"]


def _parse(source: str) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    rule = None
    for token in _TOKEN.finditer(source):
        try:
            if token["rule"]:
                rule = rules[token["rule"]] = _Rule(['""'])
            elif token["skip"]:
                continue
            elif rule is None:
                raise GrammarError("expected a name and `::=`")
            else:
                _extend(rule, token)
        except GrammarError as error:
            raise GrammarError(f"line {source.count(chr(10), 0, token.start()) + 1}: {error}") from None
    for name, rule in rules.items():
        if rule.group_starts:
            raise GrammarError(f"the rule `{name}` has a `(` that is not closed")
    return rules


def _extend(rule: _Rule, token: re.Match[str]) -> None:
    start = len(rule.parts)
    if token["repeat"]:
        _repeat(rule, "".join(token["repeat"].split()))
    elif token["mark"] == "|":
        rule.parts.append('| ""')
        rule.last_item = None
    elif token["mark"] == "(":
        if len(rule.group_starts) >= _MAX_GROUP_DEPTH:
            raise GrammarError(f"groups are nested over {_MAX_GROUP_DEPTH} deep")
        rule.parts.append('(""')
        rule.group_starts.append(start)
        rule.last_item = None
    elif token["mark"] == ")" and rule.group_starts:
        rule.parts.append(")")
        rule.last_item = rule.group_starts.pop()
    else:
        rule.parts.append(_item(token))
        rule.last_item = start


def _repeat(rule: _Rule, operator: str) -> None:
    if rule.last_item is None:
        raise GrammarError(f"`{operator}` has nothing to repeat")
    counts = [int(count) for count in re.findall(r"\d+", operator)]
    if counts != sorted(counts) or max(counts, default=0) > _MAX_REPEATS:
        raise GrammarError(f"`{operator}` must ascend, and stay within {_MAX_REPEATS}")
    if str(rule.parts[-1]).endswith(("*", "+", "?", "}")):
        if rule.parts[rule.last_item] == "(":
            raise GrammarError("three repetitions in a row need parentheses")
        rule.parts.insert(rule.last_item, "(")
        rule.parts.append(")")
    rule.parts.append(operator)


def _item(token: re.Match[str]) -> str | _Reference:
    if token["name"]:
        return _Reference(token["name"])
    if token["text"] is not None:
        return literal("".join(map(_character, _CHARACTER.findall(token["text"])))) or '""'
    if token["set"]:
        written = _CHARACTER.findall(token["set"].removeprefix("^"))
        members = (
            "-" if item == "-" and 0 < index < len(written) - 1 else f"\\x{{{ord(_character(item)):x}}}"
            for index, item in enumerate(written)
        )
        return f"/[{'^' * token['set'].startswith('^')}{''.join(members)}]/"
    if token["mark"] == ".":
        return "/(?s:.)/"
    raise GrammarError(f"unexpected `{token[0]}`")


def _character(written: str) -> str:
    if len(written) == 1 or written in _ESCAPES:
        return _ESCAPES.get(written, written)
    code = int(written[2:], 16) if len(written) > 2 else -1
    if not 0 <= code <= 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise GrammarError(f"`{written}` is not a character")
    return chr(code)
