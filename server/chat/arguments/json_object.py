"""Arguments as a JSON object."""

import re
from collections.abc import Mapping
from typing import Any

import regex

from server.chat.arguments.syntax import to_json
from server.chat.frames import SPACE, escape
from server.chat.grammars.lark import OPTIONAL_SPACE, Lark, Member, pattern, spaced
from server.chat.grammars.schema import Schema, members
from server.chat.reader import Emit, Parsing, Reader

_OPEN = regex.compile(rf"{SPACE}?\{{")
_STRUCTURE = re.compile(r'["{}\\]')
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}


class JsonObject:
    @property
    def markers(self) -> set[str]:
        return set()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        yield from reader.expect(_OPEN)
        emit("{")
        depth, in_string, position = 1, False, 0
        while depth:
            if not (match := _STRUCTURE.search(reader.rest, position)):
                # An escape can end one piece and skip the first character of the next.
                position = max(0, position - len(reader.rest))
                emit(reader.take(len(reader.rest)))
                yield from reader.more()
                continue
            position = match.end() + (match[0] == "\\")
            if match[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += (match[0] == "{") - (match[0] == "}")
        emit(reader.take(position))

    def grammar(self, lark: Lark, schema: Schema, loosened: set[str]) -> str:
        root = schema.root
        if root.get("additionalProperties") is not False or not root.keys() <= _PLAIN_OBJECT:
            return f"{OPTIONAL_SPACE} {lark.json(schema, {**root, 'type': 'object'})}"
        # llguidance would fix the order of the keys, and an optional one that the model passed over would be lost.
        pairs = [
            Member(f"{_key(key)} {OPTIONAL_SPACE} {lark.json(schema, node)}", required)
            for key, node, required in members(root)
        ]
        return f"{spaced('{')} {lark.any_order(pairs, spaced(','))} {spaced('}')}" if pairs else spaced("{}")


def _key(key: str) -> str:
    return pattern(f"{SPACE}?{escape(to_json(key))}{SPACE}?:")
