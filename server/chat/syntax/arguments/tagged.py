"""Arguments as a run of tags. Strings are raw, so only the schema says whether `5` is a number."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import regex

from server.chat.syntax.arguments.base import PYTHON_WORDS, from_json, string_fragments, to_json
from server.chat.syntax.frames import Frame, escape, markers_in
from server.chat.syntax.grammars.characters import raw
from server.chat.syntax.grammars.lark import ANY_TEXT, OPTIONAL_SPACE, Lark, all_of, pattern, spaced
from server.chat.syntax.grammars.members import AnyOrder, Member
from server.chat.syntax.grammars.nodes import Node, extra_member, listed_values, member, members, type_of
from server.chat.syntax.grammars.numbers import number_terminal
from server.chat.syntax.grammars.schema import Schema
from server.chat.syntax.grammars.strings import string_conditions
from server.chat.syntax.grammars.values import Json, Values
from server.chat.syntax.reader import Emit, MismatchError, Parsing, Pattern, Reader
from server.chat.syntax.stops import Finder

_NEWLINE = regex.compile(r"\n")
_ESCAPE = regex.compile(r"\\.")
_CDATA, _CDATA_END = regex.compile(r"<!\[CDATA\["), "]]>"
_ANY_KEY = r'[^<>"\n]{1,256}'


@dataclass(frozen=True)
class Tagged:
    before_key: Frame
    after_key: Frame
    close: str
    # The tags that end a call. `close` ends a value only in front of one of these, or of the next key.
    followers: tuple[str, ...]
    # Whether a value stands on lines of its own. Then one newline on each side is not part of it.
    padded: bool = False
    # In a dialect whose tags say whether a value is a string: what stands for `after_key` when it is not.
    after_key_if_json: Frame | None = None
    # Whether a value may stand in a CDATA section, as in XML.
    cdata: bool = False

    @property
    def markers(self) -> set[str]:
        return self.before_key.markers | self.after_key.markers | markers_in(self.close)

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = ""
        for key, value in arguments.items():
            after_key, text = (self.after_key, value) if isinstance(value, str) else (self._after_json, to_json(value))
            written += f"{self.before_key.text}{key}{after_key.text}{self._pad}{text}{self._pad}{self.close}"
        return written

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        arguments, separator = schema.arguments(), ""
        unread = {key for key, _, _ in members(arguments)}
        emit("{")
        while (yield from reader.skip(self.before_key.regex)):
            tag = yield from reader.expect(self._key)
            emit(f"{separator}{to_json(tag['key'])}: ")
            separator = ", "
            unread.discard(tag["key"])
            node = member(arguments, tag["key"])
            options = schema.alternatives(node)
            kinds = {option["type"] for option in options}
            words = [word for option in options if option["type"] == "string" for word in listed_values(option) or ()]
            if self.after_key_if_json:
                kinds, words = {"string"} if tag["string"] else set(), []
            yield from self._read_value(reader, kinds, words, unread, emit)
        emit("}")

    def _read_value(
        self, reader: Reader, kinds: set[str], words: list[str], unread: set[str], emit: Emit
    ) -> Parsing[None]:
        """`words` are the strings that the schema lists. Each stays a string, even `None` or `1`."""
        if kinds == {"string"}:
            emit('"')
            yield from self._read_raw(reader, unread, string_fragments(emit))
            emit('"')
            return
        pieces: list[str] = []

        def in_json_string() -> bool:
            return "string" not in kinds and _ESCAPE.sub("", "".join(pieces)).count('"') % 2 == 1

        yield from self._read_raw(reader, unread, pieces.append, in_json_string)
        text = "".join(pieces)
        emit(to_json(text) if text in words else _typed(text, kinds))

    def _read_raw(
        self, reader: Reader, unread: set[str], emit: Emit, quoted: Callable[[], bool] = lambda: False
    ) -> Parsing[None]:
        if self.cdata and (yield from reader.skip(_CDATA)):
            yield from reader.through(Finder([_CDATA_END + self.close]), emit)
            return
        if self.padded:
            if (yield from self._ends_here(reader, unread)):
                return
            yield from reader.skip(_NEWLINE)
        while (yield from reader.until(self._possible_ends, emit)):
            if not quoted() and (yield from self._ends_here(reader, unread)):
                return
            emit(reader.take(1))
        raise MismatchError

    def _ends_here(self, reader: Reader, unread: set[str]) -> Parsing[bool]:
        """Take the closing tag. It may be missing, if the tool's next argument or the whole end of the call comes."""
        if (yield from reader.skip(self._closing)):
            return True
        after = yield from reader.peek(self._after_unclosed)
        if after and (after["key"] is None or after["key"] in unread):
            reader.supply(self._pad + self.close)
            return True
        return False

    def grammar(self, lark: Lark, schema: Schema, loosened: set[str]) -> str:
        arguments, json_values = schema.arguments(), Values(lark, schema, Json(), loosened)
        loosened.update(["anyOf"] * (len(schema.objects()) > 1), {"propertyNames"} & arguments.keys())
        if arguments.get("patternProperties"):
            loosened.add("patternProperties")

        def tag(key: str, options: list[Node], required: bool = False) -> Member:
            forms = self._forms(lark, json_values, options, loosened)
            # Where tags name the type, the end of the key is a choice.
            if self.after_key_if_json:
                return Member(key, lark.one_of([f"{pattern(after)} {value}" for after, value in forms]), required)
            return Member(key, lark.one_of([value for _, value in forms]), required)

        before = pattern(self.before_key.pattern)
        after = pattern(escape(self._key_end) if self.after_key_if_json else self.after_key.tight_pattern)
        tags = [
            tag(lark.terminal(f"{before} {pattern(escape(key))} {after}"), options or schema.alternatives({}), required)
            for key, node, required in members(arguments)
            if (options := schema.alternatives(node)) or required
        ]
        extras = []
        if (other := extra_member(arguments)) is not None and (options := schema.alternatives(other)):
            unnamed = all_of([_ANY_KEY], [escape(key) for key, _, _ in members(arguments)])
            extras.append(tag(lark.terminal(f"{before} ({unnamed}) {after}"), options))
        counts = arguments.get("minProperties", 0), arguments.get("maxProperties")
        return AnyOrder(lark, loosened).of(tags, extras, *counts)

    def _forms(self, lark: Lark, json_values: Values, options: list[Node], loosened: set[str]) -> list[tuple[str, str]]:
        """Each form that a value can take: what is left of its key's tag, as a pattern, and an expression for it."""
        texts = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        strings = [string_conditions(option, raw, loosened) for option in texts]
        if [] in strings:
            values = [self._any_text(lark)]
            # Any text is a string, and the parser tells the other types by their looks.
            others = others if self.after_key_if_json else []
        else:
            values = [lark.text_before(self.close, each, before=self._pad, after=self._pad) for each in strings]
        as_string, as_json = (
            frame.tight_pattern.removeprefix(escape(self._key_end)) for frame in (self.after_key, self._after_json)
        )
        # The lexer follows a string as far as it can, and cannot then go back for the start of something else.
        rivals = [] if self.after_key_if_json else texts
        return [(as_string, value) for value in values] + [
            (as_json, self._json_value(lark, json_values, option, rivals, loosened)) for option in others
        ]

    def _any_text(self, lark: Lark) -> str:
        """A run of texts that each end with the closing tag, up to one that is followed by what follows a value."""
        close = escape(self.close)
        first = f"{pattern(ANY_TEXT + close)} & ~{pattern(f'{ANY_TEXT}{close}(?s:.+)')}"
        later = f"{first} & ~{pattern(f'(?:{self._follower}){ANY_TEXT}')}"
        terminal = partial(lark.rule, terminal=True)
        if not self.padded:
            return lark.rule(f"{terminal(first)} {terminal(later)}*")
        # At the start of a line the tag is surely the end, and so what follows it can be drafted.
        sure = pattern(ANY_TEXT + escape(self._pad) + close)
        only, last = terminal(f"{first} & {sure}"), terminal(f"{later} & {sure}")
        return lark.rule(f"{only} | {terminal(f'{first} & ~{sure}')} {terminal(f'{later} & ~{sure}')}* {last}?")

    def _json_value(self, lark: Lark, json_values: Values, node: Node, rivals: list[Node], loosened: set[str]) -> str:
        """Beside `rivals`, which are strings that may begin as it does, it must be one terminal."""
        kind = node["type"]
        if kind in ("boolean", "null"):
            values = listed_values(node) or ([True, False] if kind == "boolean" else [None])
            whole = pattern("|".join(f"{to_json(value)}|{value}" for value in values))
        elif kind in ("number", "integer") and rivals:
            loosened.update({"multipleOf"} & node.keys())
            whole = number_terminal(node, loosened)
        elif not all(text[:1].isalpha() for rival in rivals for text in listed_values(rival) or [""]):
            loosened.add("anyOf")
            shape = r"\[(?s:.*)\]" if kind == "array" else r"\{(?s:.*)\}"
            whole = all_of([shape], [ANY_TEXT + escape(self.close) + ANY_TEXT])
        else:
            return f"{OPTIONAL_SPACE} {json_values.any_of([node])} {spaced(self.close)}"
        return lark.terminal(f"{OPTIONAL_SPACE} ({whole}) {spaced(self.close)}")

    @property
    def _key_end(self) -> str:
        return self.after_key.text[:1]

    @property
    def _pad(self) -> str:
        return "\n" * self.padded

    @property
    def _after_json(self) -> Frame:
        return self.after_key_if_json or self.after_key

    @cached_property
    def _key(self) -> Pattern:
        as_string, as_json = self.after_key.tight_pattern, self._after_json.tight_pattern
        return regex.compile(rf"(?P<key>(?s:.){{0,1024}}?)(?:(?P<string>{as_string})|{as_json})")

    @property
    def _follower(self) -> str:
        return "|".join(frame.pattern for frame in (self.before_key, *map(Frame, self.followers)))

    @cached_property
    def _possible_ends(self) -> Finder:
        return Finder([self._pad + self.close, self.close, self.before_key.text, "\n" + self.followers[0]])

    @cached_property
    def _closing(self) -> Pattern:
        return regex.compile(rf"(?:{self._pad})?{escape(self.close)}(?={self._follower})")

    @cached_property
    def _after_unclosed(self) -> Pattern:
        key = (
            rf"{escape(self.before_key.text)}(?P<key>{_ANY_KEY})(?:{self.after_key.pattern}|{self._after_json.pattern})"
        )
        # One tag alone is too likely to be part of the text.
        return regex.compile(rf"{key}|\n{Frame(*self.followers).tight_pattern}" if self.followers[1:] else key)


def _typed(raw: str, kinds: set[str]) -> str:
    """The value as JSON. Where a string is allowed, only text that is JSON of another allowed type is not one."""
    text = PYTHON_WORDS.get(raw.strip(), raw.strip())
    try:
        kind = type_of(from_json(text))
    except ValueError:
        return to_json(raw)
    declared = kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds))
    return text if declared or "string" not in kinds else to_json(raw)
