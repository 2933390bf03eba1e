"""How a family of models writes tool calls, and how it writes thoughts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import regex

from server.chat.syntax.arguments.base import ArgumentSyntax
from server.chat.syntax.arguments.json_object import JsonObject
from server.chat.syntax.frames import SPACE, Frame
from server.chat.syntax.reader import Pattern

NOTHING = Frame()
ARGUMENTS_START = regex.compile(rf"(?={SPACE}?[<{{])")


@dataclass(frozen=True)
class Dialect:
    """One reply's calls are `opener CALL (separator CALL)* end`, where CALL is

    `before_name NAME after_name ARGUMENTS close`.
    """

    name: str
    opener: Frame
    before_name: Frame = NOTHING
    after_name: Frame = NOTHING
    # The white space that templates write in front of the arguments.
    gap: str = ""
    arguments: ArgumentSyntax = field(default_factory=JsonObject)
    close: Frame = NOTHING
    # None if a reply holds one call at most.
    separator: Frame | None = None
    end: Frame = NOTHING
    # Whether an answer that holds the opener is surely making a call. If not, it takes a declared tool's name too.
    opener_is_sure: bool = True
    # Whether calls can begin in the middle of text, rather than only in its place.
    inline: bool = True
    # Of a `bare` dialect: the tag that it does without.
    left_out: str = ""
    # What gives away a template of this family that names none of its markers.
    sign: str = ""

    @property
    def tag(self) -> str:
        """The first marker of the opener."""
        first = self.opener.parts[0]
        return (first if isinstance(first, str) else first.example).strip()

    @cached_property
    def closing_tag(self) -> str:
        """The marker that ends a run of calls, if one does."""
        last = Frame(*(self.close + self.end).parts[-1:]).text
        return last[last.index("<") :] if last.endswith(">") else ""

    @cached_property
    def bare(self) -> "Dialect | None":
        """One call with no outer tag, if the call has a tag of its own."""
        inner = Frame(*self.opener.parts[1:])
        if not inner.text.lstrip().startswith("<"):
            return None
        close = self.close if self.end else Frame(*self.close.parts[:-1])
        return replace(
            self, opener=inner, close=close, separator=None, end=NOTHING, opener_is_sure=False, left_out=self.tag
        )

    @cached_property
    def markers(self) -> frozenset[str]:
        return frozenset(self.arguments.markers.union(*(frame.markers for frame in self.frames)))

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.opener, self.before_name, self.after_name, self.close, self.separator or NOTHING, self.end

    @cached_property
    def up_to_name(self) -> Pattern:
        """The start of a reply's first call, whatever tool it names."""
        return regex.compile(rf"{self.opener.pattern}{self.before_name.pattern}(?P<name>[\w.-]+)")

    @cached_property
    def name_end(self) -> Pattern:
        return regex.compile(self.after_name.tight_pattern) if self.after_name else ARGUMENTS_START

    @property
    def writes_json(self) -> bool:
        return isinstance(self.arguments, JsonObject)

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        return "".join(self.write_call(*call, first=not index) for index, call in enumerate(calls)) + self.end.text

    def write_call(self, name: str, arguments: Mapping[str, Any], *, first: bool) -> str:
        return self.write_head(name, first=first) + self.gap + self.arguments.write(arguments) + self.close.text

    def write_head(self, name: str, *, first: bool) -> str:
        opener = self.opener if first else self.separator or self.opener
        return opener.text + self.before_name.text + name + self.after_name.text


@dataclass(frozen=True)
class Headers:
    """How each message starts, in a reply that is a run of messages."""

    # One part of a header; and one that shows that there is a header at all.
    parts: Pattern
    first_parts: Pattern
    # The markers that begin a header, each of which must be a first part; and those that end it.
    starts: tuple[str, ...]
    ends: tuple[str, ...]
    is_thought: Callable[[str], bool]


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    # For a reply that is a run of messages, each of which ends with `close`: what begins the next one, what makes it
    # the answer, and all else that a model writes there.
    resume: Frame = NOTHING
    answer: Frame = NOTHING
    headers: Headers | None = None
    # The model was trained on these markers. If not, they are text anywhere but at the start of a reply.
    native: bool = True
    # The family's levels of effort, where its templates print any word that they are given.
    efforts: tuple[str, ...] = ()
    # The start of `open`, if models leave out the rest, which is the name of a channel.
    short: str = ""
    # What the model writes around its answer, and is no part of it.
    wrappers: tuple[str, ...] = ()

    @property
    def tag(self) -> str:
        return self.short or self.open

    @cached_property
    def openings(self) -> tuple[Pattern, ...]:
        return tuple(Frame(text).regex for text in dict.fromkeys((self.open, self.tag)))

    @property
    def strays(self) -> tuple[str, ...]:
        """The markers besides `close` that are not text, wherever the model writes them."""
        if self.headers:
            return tuple(self.markers - {self.close})
        return (self.tag, *self.wrappers) if self.native else ()

    @cached_property
    def markers(self) -> frozenset[str]:
        return frozenset(
            {self.close} | (Frame(self.open).markers or {self.open}) | self.resume.markers | self.answer.markers
        )


THINK = Thinking("<think>", "</think>")
# The rest of a call that is written as one JSON object.
JSON_NAME = Frame('"name"', ":", ' "')
JSON_ARGUMENTS = Frame('"', ",", ' "arguments"', ":")
