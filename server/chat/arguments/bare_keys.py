"""Arguments that are like JSON, but with bare keys, and with raw strings between two of a special quote."""

import re
from collections.abc import Mapping
from typing import Any

import regex

from server.chat.arguments.syntax import PYTHON_WORDS, string_fragments, to_json
from server.chat.frames import SPACE, escape
from server.chat.grammars.lark import OPTIONAL_SPACE, Lark, Member, literal, pattern, spaced
from server.chat.grammars.schema import Node, Schema, extra_member, listed_values, members
from server.chat.grammars.strings import string_conditions
from server.chat.reader import Emit, Parsing, Reader
from server.chat.stops import Finder

_WORD = r"[^\s{}\[\],:<](?:[^\n{}\[\],:<]{0,255}[^\s{}\[\],:<])?"
_OPEN = regex.compile(rf"{SPACE}?\{{")
_PUNCTUATION = {",": ", ", ":": ": "}


class BareKeys:
    def __init__(self, quote: str) -> None:
        self.quote = quote
        self._end_of_string = Finder([quote])
        self._token = regex.compile(
            rf"\s*(?:(?P<quote>{escape(quote)})|(?P<mark>[{{}}\[\],:])|(?P<word>{_WORD})\s*(?P<next>[,:}}\]]))"
        )

    @property
    def markers(self) -> set[str]:
        return {self.quote}

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.write_value(arguments)

    def write_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{self.write_key(k)}:{self.write_value(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write_value, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else to_json(value)

    def write_key(self, key: str) -> str:
        return key if re.fullmatch(_WORD, key) else self.write_value(key)

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        yield from reader.expect(_OPEN)
        emit("{")
        depth = 1
        while depth:
            token = yield from reader.expect(self._token)
            if token["quote"]:
                emit('"')
                yield from reader.through(self._end_of_string, string_fragments(emit))
                emit('"')
                continue
            mark = token["mark"] or token["next"]
            if word := token["word"]:
                emit(to_json(word) if mark == ":" else PYTHON_WORDS.get(word, word))
            emit(_PUNCTUATION.get(mark, mark))
            depth += (mark == "{") - (mark == "}")

    def grammar(self, lark: Lark, schema: Schema, loosened: set[str]) -> str:
        rules = _Rules(self, lark, schema, loosened)
        objects = [option for option in schema.alternatives(schema.root) if option["type"] == "object"]
        start = lark.one_of([rules.object(option) for option in objects or [{}]])
        rules.define_waiting()
        return start


class _Rules:
    """Schemas can refer to themselves, so a value gets its rule's name first and its definition later."""

    def __init__(self, syntax: BareKeys, lark: Lark, schema: Schema, loosened: set[str]) -> None:
        self._syntax = syntax
        self._lark = lark
        self._schema = schema
        self._loosened = loosened
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Node]] = []

    def define_waiting(self) -> None:
        while self._waiting:
            name, node = self._waiting.pop()
            self._lark.define(name, " | ".join(map(self._of_one_type, self._schema.alternatives(node))))

    def object(self, node: Node) -> str:
        pairs = [
            Member(f"{spaced(self._syntax.write_key(key) + ':')} {self._value(child)}", required)
            for key, child, required in members(node)
        ]
        extra = None
        if (other := extra_member(node)) is not None:
            named = [key for key, _, _ in members(node)]
            extra = f"{self._lark.other_than(named, _WORD, before=f'{SPACE}?', after=':')} {self._value(other)}"
        return f"{literal('{')} {self._lark.any_order(pairs, spaced(','), extra)} {spaced('}')}"

    def _value(self, node: Node) -> str:
        key = to_json(node)
        if key not in self._names:
            self._names[key] = self._lark.new_name()
            self._waiting.append((self._names[key], node))
        return f"{OPTIONAL_SPACE} {self._names[key]}"

    def _of_one_type(self, node: Node) -> str:
        quote = self._syntax.quote
        self._loosened.update({"minProperties", "maxProperties", "patternProperties", "prefixItems"} & node.keys())
        if node["type"] == "string":
            return self._lark.text_before(quote, string_conditions(node, self._loosened), before=quote)
        if values := listed_values(node):
            return " | ".join(literal(self._syntax.write_value(value)) for value in values)
        if node["type"] == "object":
            return self.object(node)
        if node["type"] == "array":
            return self._array(node)
        return pattern("null|None") if node["type"] == "null" else self._lark.json(self._schema, node)

    def _array(self, node: Node) -> str:
        item = self._value({} if "prefixItems" in node else node.get("items") or {})
        fewest, most = node.get("minItems", 0), node.get("maxItems")
        items = "" if most == 0 else item
        if most is None or most > 1:
            items += f" ({spaced(',')} {item}){{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        if items and not fewest:
            items = f"({items})?"
        return f"{literal('[')} {items} {spaced(']')}"
