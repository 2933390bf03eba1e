"""The rules for a value under a schema, in JSON or in a notation that differs from it only in its strings and keys."""

import json
from collections.abc import Sequence
from typing import Protocol

from server.chat.syntax.frames import SPACE
from server.chat.syntax.grammars.characters import EVERY, Spelling, in_json
from server.chat.syntax.grammars.lark import OPTIONAL_SPACE, Lark, all_of, literal, pattern, repeated, spaced
from server.chat.syntax.grammars.members import AnyOrder, InOrder, Member
from server.chat.syntax.grammars.nodes import NOTHING, TYPES, Node, listed_values, members, only, unnamed
from server.chat.syntax.grammars.numbers import number_rule
from server.chat.syntax.grammars.patterns import translate_pattern
from server.chat.syntax.grammars.schema import Schema
from server.chat.syntax.grammars.strings import spelled, string_conditions

# Each alternative is work for the parser at every token.
_MAX_ALTERNATIVES = 1000
_MAX_LEADING_ITEMS = 32


class Notation(Protocol):
    @property
    def spell(self) -> Spelling:
        """How a character is written inside a string."""

    def string(self, conditions: Sequence[str]) -> str:
        """A terminal for the strings whose inside matches all of the patterns."""

    def key(self, key: str) -> str:
        """A terminal for this key and its colon."""

    def other_key(self, conditions: Sequence[str], excluded: Sequence[str]) -> str:
        """A terminal for a key that matches all of some patterns and none of the others, and its colon."""

    def word(self, value: bool | None) -> str:
        """A pattern for true, false or null."""


class Json:
    @property
    def spell(self) -> Spelling:
        return in_json

    def string(self, conditions: Sequence[str]) -> str:
        return f'/"/ ({all_of(conditions or [f"{in_json(EVERY)}*"])}) /"/'

    def key(self, key: str) -> str:
        return pattern(f'"{spelled(key, in_json)}"{SPACE}?:')

    def other_key(self, conditions: Sequence[str], excluded: Sequence[str]) -> str:
        return f'/"/ ({all_of(conditions or [f"{in_json(EVERY)}*"], excluded)}) /"/ {spaced(":")}'

    def word(self, value: bool | None) -> str:
        return json.dumps(value)


class Values:
    """Keywords that it does not enforce are added to `loosened`."""

    def __init__(
        self, lark: Lark, schema: Schema, notation: Notation, loosened: set[str], *, ordered: bool = False
    ) -> None:
        self._lark = lark
        self._schema = schema
        self._notation = notation
        self._loosened = loosened
        self._order = (InOrder if ordered else AnyOrder)(lark, loosened, lead=OPTIONAL_SPACE, separator=spaced(","))
        # Schemas can refer to themselves, so a value gets its rule's name first and its definition later.
        self._names: dict[str, str] = {}
        # In the order in which the schema lists them, which is the order that models tend to follow.
        self.required_keys: dict[str, None] = {}
        self._waiting: list[tuple[str, list[Node]]] = []

    def any_of(self, options: list[Node]) -> str:
        """For nodes of one type each."""
        return self._defined(self._named(options))

    def members_of(self, node: Node, keys: Notation) -> str:
        """An object with no braces, and with its own keys in another notation."""
        return self._defined(self._members(node, keys))

    def _defined(self, expression: str) -> str:
        while self._waiting:
            waiting, options = self._waiting.pop()
            self._lark.define(waiting, " | ".join(dict.fromkeys(map(self._of_one_type, options))))
        return expression

    def _named(self, options: list[Node]) -> str:
        if not 0 < len(options) <= _MAX_ALTERNATIVES:
            self._loosened.add("anyOf" if options else "false")
            options = [{"type": kind} for kind in TYPES if not options or any(o["type"] == kind for o in options)]
        key = json.dumps(options)
        if key not in self._names:
            self._lark.spend(len(key))
            self._names[key] = self._lark.new_name()
            self._waiting.append((self._names[key], options))
        return self._names[key]

    def _value(self, node: Node, *, required: bool = False) -> str:
        """Nothing, if no value fits and none is required."""
        options = self._schema.alternatives(node)
        return f"{OPTIONAL_SPACE} {self._named(options)}" if options or required else ""

    def _of_one_type(self, node: Node) -> str:
        kind, values, notation = node["type"], listed_values(node), self._notation
        if kind == "string":
            return self._lark.terminal(notation.string(string_conditions(node, notation.spell, self._loosened)))
        if kind in ("number", "integer"):
            return number_rule(self._lark, node, self._loosened)
        if kind in ("boolean", "null"):
            return pattern("|".join(map(notation.word, values or ([True, False] if kind == "boolean" else [None]))))
        if values:
            return self._named([only(value) for value in values])
        return (
            f"{literal('{')} {self._members(node, notation)} {spaced('}')}" if kind == "object" else self._array(node)
        )

    def _members(self, node: Node, notation: Notation) -> str:
        pairs = [
            Member(notation.key(key), value, required)
            for key, child, required in members(node)
            if (value := self._value(child, required=required))
        ]
        self.required_keys |= {key: None for key, _, required in members(node) if required}
        counts = node.get("minProperties", 0), node.get("maxProperties")
        return self._order.of(pairs, self._extras(node, notation), *counts)

    def _extras(self, node: Node, notation: Notation) -> list[Member]:
        """The members that an object does not name."""
        spell = notation.spell
        named = [spelled(key, spell) for key, _, _ in members(node)]
        patterns = [
            (translate_pattern(search, spell), child) for search, child in node.get("patternProperties", {}).items()
        ]
        kinds = [([each.pattern], named, child) for each, child in patterns]
        kinds.append(([], named + [each.pattern for each, _ in patterns if each.exact], unnamed(node)))
        keys = [key for key in self._schema.alternatives(node.get("propertyNames", {})) if key["type"] == "string"]
        extras = []
        for conditions, excluded, child in kinds:
            for key in keys if child != NOTHING and (value := self._value(child)) else ():
                shape = conditions + string_conditions(key, spell, self._loosened)
                terminal = notation.other_key(shape, excluded)
                # Every such key may have been named already.
                if not shape or self._lark.can_match(terminal):
                    extras.append(Member(self._lark.terminal(terminal), value))
        return extras

    def _array(self, node: Node) -> str:
        leading, rest = node.get("prefixItems", []), node.get("items", {})
        if len(leading) > _MAX_LEADING_ITEMS:
            self._loosened.add("prefixItems")
            leading, rest = leading[:_MAX_LEADING_ITEMS], {"anyOf": [*leading[_MAX_LEADING_ITEMS:], rest]}
        # The first item has no comma before it, so it always counts as a leading one.
        *firsts, other = map(self._value, [*(leading or [rest]), rest])
        most = node.get("maxItems")
        if "" in (items := [*firsts, other]):
            most = min(items.index(""), len(items) if most is None else most)
        fewest = node.get("minItems", 0)
        if most is not None and fewest > most:
            self._loosened.add("minItems")
            fewest = most
        firsts, inside = firsts[:most], ""
        if most is None or most > len(firsts):
            inside = repeated(f"{spaced(',')} {other}", fewest, most, after=len(firsts))
        for index, item in reversed(list(enumerate(firsts))):
            inside = self._lark.rule(f"{spaced(',') * (index > 0)} {item} {inside}") + "?" * (index >= fewest)
        return f"{literal('[')} {inside} {spaced(']')}"
