"""Arguments as the keywords of a Python call. Models write the values as Python's literals, or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from server.chat.syntax.arguments.base import PYTHON_WORDS, string_fragments, to_json
from server.chat.syntax.frames import SPACE, escape
from server.chat.syntax.grammars.characters import EVERY, Spelling, in_json, raw
from server.chat.syntax.grammars.lark import Lark, all_of, pattern, spaced
from server.chat.syntax.grammars.schema import Schema
from server.chat.syntax.grammars.strings import spelled
from server.chat.syntax.grammars.values import Json, Values
from server.chat.syntax.reader import Emit, Parsing, Reader
from server.chat.syntax.stops import Finder

_NAME = r"""[^\s=,()"'](?:[^\n=,()"']{0,255}[^\s=,()"'])?"""
_KEY = regex.compile(rf"\s*(?P<key>{_NAME})\s*=")
_TOKEN = regex.compile(r"""\s*(?:(?P<quote>["'])|(?P<mark>[{}\[\],:]|(?=\)))|(?P<word>[\w.+-]+)(?=[^\w.+-]))""")
_END = regex.compile(r"\s*\)")
_ESCAPE = regex.compile(r"\\(?:x(?P<code>[0-9a-f]{2})|U(?P<code>00(?:0[0-9a-f]|10)[0-9a-f]{4})|[^xU])")
_STRING_ENDS = {quote: Finder([quote, "\\"]) for quote in "\"'"}


class Keywords:
    @property
    def markers(self) -> set[str]:
        return set()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={_literal(value)}" for key, value in arguments.items())

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        emit("{")
        separator = ""
        while not (yield from reader.peek(_END)):
            emit(f"{separator}{to_json((yield from reader.expect(_KEY))['key'])}: ")
            yield from _read_value(reader, emit)
            separator = ", "
        emit("}")

    def grammar(self, lark: Lark, schema: Schema, loosened: set[str]) -> str:
        loosened.update(["anyOf"] * (len(schema.objects()) > 1))
        return Values(lark, schema, _Python(), loosened).members_of(schema.arguments(), _Names())


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{to_json(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return to_json(value) if isinstance(value, str) else repr(value)


def _read_value(reader: Reader, emit: Emit) -> Parsing[None]:
    """It takes the comma that follows."""
    depth = 0
    while True:
        token = yield from reader.expect(_TOKEN)
        if token["mark"] == "" or (token["mark"] == "," and not depth):
            return
        if quote := token["quote"]:
            emit('"')
            while (yield from reader.until(_STRING_ENDS[quote], string_fragments(emit))) == "\\":
                emit(_escape_in_json((yield from reader.expect(_ESCAPE))))
            yield from reader.through(_STRING_ENDS[quote], emit)
            emit('"')
        elif mark := token["mark"]:
            emit(mark + " " * (mark in ",:"))
            depth += (mark in "{[") - (mark in "}]")
        else:
            emit(PYTHON_WORDS.get(token["word"], token["word"]))


def _escape_in_json(escaped: regex.Match[str]) -> str:
    if escaped["code"]:
        return json.dumps(chr(int(escaped["code"], 16)))[1:-1]
    # To Python, an escape that it does not know is a backslash and a character.
    text = escaped[0]
    return "'" if text == "\\'" else text if text[1] in '"\\/bfnrtu' else to_json(text)[1:-1]


class _Python(Json):
    """Between either kind of quotes."""

    def string(self, conditions: Sequence[str]) -> str:
        return self._quoted(conditions, ())

    def key(self, key: str) -> str:
        return pattern(f"""(?:"{spelled(key, in_json)}"|{escape(repr(key))}){SPACE}?:""")

    def other_key(self, conditions: Sequence[str], excluded: Sequence[str]) -> str:
        return f"({self._quoted(conditions, excluded)}) {spaced(':')}"

    def word(self, value: bool | None) -> str:
        return f"{to_json(value)}|{value}"

    def _quoted(self, conditions: Sequence[str], excluded: Sequence[str]) -> str:
        inside = conditions or [rf"""(?:{in_json(EVERY)}|["\n\t]|\\')*"""]
        unquoted = {quote: rf"(?:[^{quote}\\]|\\.)*" for quote in _STRING_ENDS}
        return " | ".join(
            f"/{quote}/ ({all_of([*inside, each], excluded)}) /{quote}/" for quote, each in unquoted.items()
        )


class _Names(Json):
    """The call's own keys, which are bare."""

    @property
    def spell(self) -> Spelling:
        return raw

    def key(self, key: str) -> str:
        return pattern(f"{escape(key)} ?=")

    def other_key(self, conditions: Sequence[str], excluded: Sequence[str]) -> str:
        return f"({all_of([_NAME, *conditions], excluded)}) / ?=/"
