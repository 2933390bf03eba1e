"""Translates a schema's `pattern` into one that a grammar can hold.

A schema's pattern may match anywhere, and is about characters. A grammar's must match everything, and is about their
spelling. What a grammar cannot look at, such as a look-ahead, is taken to hold, so the result is never narrower.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import regex

from server.chat.syntax.grammars.characters import EVERY, Characters, Spelling, complement, one, union
from server.chat.syntax.grammars.effort import stop_if_late

_MAX_GROUP_DEPTH = 20
# One `\w` takes 14,000 of these.
_MAX_CHARACTERS = 2**20
_ESCAPE = r"\\(?:[pP]\{[^}]*\}|[pP]\w|[ux]\{[0-9a-fA-F]{1,6}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|k<\w+>|.)"
_TOKEN = re.compile(
    rf"""(?P<open>\((?:\?(?:[:>]|P?<\w+>))?(?!\?))
    |(?P<look>\(\?<?[=!])
    |(?P<repeat>[*+?]|\{{\d{{1,9}}(?:,\d{{0,9}})?\}})[?+]?
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |{_ESCAPE}|.""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_START, _END = "^", "$"
_ANCHORS = {"^": _START, r"\A": _START, "$": _END, r"\Z": _END, r"\z": _END}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
# As JavaScript reads them. Python and Rust read them as Unicode's classes, and a schema does not say who wrote it.
_CLASSES = {
    "d": union([(0x30, 0x39)]),
    "w": union([(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)]),
    "s": union([(0x2000, 0x200A), *((ord(space), ord(space)) for space in _SPACES)]),
}


@dataclass(frozen=True)
class Translation:
    pattern: str
    # If not, it also matches some texts that the original does not.
    exact: bool


@dataclass
class _Group:
    choices: list[list["_Group | str"]]


class _UnknownError(Exception):
    """Syntax whose meaning is not sure, or a pattern that grows too long."""


@lru_cache(maxsize=256)
def translate_pattern(search: str, spell: Spelling) -> Translation:
    translator = _Translator(search, spell)
    try:
        return Translation(translator.write(translator.parse(), first=True, last=True), translator.exact)
    except _UnknownError:
        return Translation(f"{spell(EVERY)}*", exact=False)


class _Translator:
    def __init__(self, search: str, spell: Spelling) -> None:
        self._tokens = _TOKEN.finditer(search)
        self._spell = spell
        self._anything = f"(?:{spell(EVERY)}*)"
        self._written = 0
        self.exact = True

    def parse(self, depth: int = 0) -> _Group:
        group = _Group([[]])
        for token in self._tokens:
            stop_if_late()
            items = group.choices[-1]
            if token[0] == ")" and depth:
                return group
            if token[0] == "|":
                group.choices.append([])
            elif token["repeat"] and items:
                items[-1] = f"(?:{self.write(_Group([items[-1:]]))}){token['repeat']}"
            elif token["open"] and depth < _MAX_GROUP_DEPTH:
                items.append(self.parse(depth + 1))
            elif token["look"] and depth < _MAX_GROUP_DEPTH:
                self.parse(depth + 1)
                items.append(self._unseen(""))
            else:
                items.append(self._counted(self._atom(token)))
        if depth:
            raise _UnknownError
        return group

    def write(self, group: _Group, *, first: bool = False, last: bool = False) -> str:
        """A group that is `first` must also match what comes before it, unless it is anchored; `last`, what follows."""
        choices = []
        for items in group.choices:
            written = []
            for index, item in enumerate(items or [""]):
                starts, ends = first and index == 0, last and index >= len(items) - 1
                if isinstance(item, _Group):
                    written.append(self.write(item, first=starts, last=ends))
                    continue
                self.exact &= starts if item == _START else ends if item == _END else True
                before, after = starts and item != _START, ends and item != _END
                self._counted(self._anything * (before + after))
                written.append(self._anything * before + item * (item not in (_START, _END)) + self._anything * after)
            choices.append("".join(written))
        return f"(?:{'|'.join(choices)})"

    def _atom(self, token: re.Match[str]) -> str:
        text = token[0]
        if token["set"] is not None:
            return self._either(_set, token["set"])
        if text in _ANCHORS:
            return _ANCHORS[text]
        if text in (r"\b", r"\B"):
            return self._unseen("")
        if re.fullmatch(r"\\[1-9]|\\k<.*", text):
            return self._unseen(self._anything)
        if text in ("(", ")", "[") or token.lastgroup:
            raise _UnknownError
        return self._spell(complement(one("\n"))) if text == "." else self._either(_characters, text)

    def _counted(self, written: str) -> str:
        self._written += len(written)
        if self._written > _MAX_CHARACTERS:
            raise _UnknownError
        return written

    def _either(self, read: Callable[[str, bool], Characters], text: str) -> str:
        return self._spell(union([*read(text, False), *read(text, True)]))

    def _unseen(self, stand_in: str) -> str:
        self.exact = False
        return stand_in


def _set(inside: str, unicode: bool) -> Characters:
    # Languages differ on `[]a]`, `[[:alpha:]]` and `[a&&b]`.
    if inside in ("", "^") or "[:" in inside or "&&" in inside:
        raise _UnknownError
    ranges: list[tuple[int, int]] = []
    for low, high in _MEMBER.findall(inside.removeprefix("^")):
        start, end = _characters(low, unicode), _characters(high, unicode) if high else ()
        if end and all(len(side) == 1 and side[0][0] == side[0][1] for side in (start, end)):
            ranges.append((start[0][0], end[0][0]))
        else:
            ranges += (*start, *end, *(one("-") if high else ()))
    return complement(union(ranges)) if inside.startswith("^") else union(ranges)


def _characters(text: str, unicode: bool) -> Characters:
    if len(text) == 1 or not text[1].isalnum():
        return one(text[-1])
    letter, rest = text[1], text[2:].strip("{}")
    if letter.lower() in _CLASSES or (letter in "pP" and rest):
        name = letter.lower() + (f"{{{rest}}}" if rest else "")
        members = _matching(f"\\{name}") if unicode or rest else _CLASSES[name]
        return complement(members) if letter.isupper() else members
    if letter in "ux" and rest and (members := union([(int(rest, 16), int(rest, 16))])):
        return members
    if letter in _CONTROLS:
        return one(_CONTROLS[letter])
    raise _UnknownError


@lru_cache(maxsize=64)
def _matching(escape: str) -> Characters:
    try:
        runs = regex.finditer(f"{escape}+", _all_characters(), concurrent=True)
    except regex.error:
        raise _UnknownError from None
    return union((run.start(), run.end() - 1) for run in runs)


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(0x110000)))
