"""How a family of models writes tool calls, and how it writes thoughts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import regex

from server.chat.arguments.json_object import JsonObject
from server.chat.arguments.syntax import ArgumentSyntax
from server.chat.frames import SPACE, Frame
from server.chat.reader import Pattern

NOTHING = Frame()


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

    @property
    def tag(self) -> str:
        """The first marker of the opener."""
        first = self.opener.parts[0]
        return (first if isinstance(first, str) else first.example).strip()

    @cached_property
    def markers(self) -> frozenset[str]:
        frames = (self.opener, self.before_name, self.after_name, self.close, self.separator or NOTHING, self.end)
        return frozenset(self.arguments.markers.union(*(frame.markers for frame in frames)))

    @cached_property
    def name_end(self) -> Pattern:
        return regex.compile(self.after_name.tight_pattern or rf"(?={SPACE}?[<{{])")

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            f"{self.before_name.text}{name}{self.after_name.text}{self.gap}{self.arguments.write(arguments)}"
            + self.close.text
            for name, arguments in calls
        )
        return self.opener.text + (self.separator or NOTHING).text.join(written) + self.end.text


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    # For a reply that is a run of messages, each of which ends with `close`: what begins the next one, and what makes
    # it the answer.
    resume: Frame = NOTHING
    answer: Frame = NOTHING

    @cached_property
    def opening(self) -> Frame:
        return Frame(self.open)

    @property
    def markers(self) -> frozenset[str]:
        return frozenset(
            {self.close} | (self.opening.markers or {self.open}) | self.resume.markers | self.answer.markers
        )


THINK = Thinking("<think>", "</think>")
# The rest of a call that is written as one JSON object.
JSON_NAME = Frame('"name"', ":", ' "')
JSON_ARGUMENTS = Frame('"', ",", ' "arguments"', ":")
