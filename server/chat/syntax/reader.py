"""Text that arrives in pieces, for parsers that are generators: they `yield` when they need more."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

from server.chat.syntax.stops import Finder

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]
Emit = Callable[[str], None]
Pattern = regex.Pattern[str]


class MismatchError(Exception):
    """The text is not what the parser expects, or it has ended."""


class Reader:
    def __init__(self, on_supply: Callable[[], None] = lambda: None) -> None:
        # What has not been taken yet.
        self.rest = ""
        self.ended = False
        self._taken: list[str] = []
        # What the model left out, by the number of pieces taken before it.
        self._supplied: dict[int, str] = {}
        self._on_supply = on_supply

    def mark(self) -> None:
        self._taken.clear()
        self._supplied.clear()

    def taken(self) -> str:
        return "".join(self._taken)

    def since_mark(self) -> str:
        """Everything from the mark on, taken or not."""
        return self.taken() + self.rest

    def supply(self, text: str) -> None:
        """Note that the model should have written the text here."""
        self._supplied[len(self._taken)] = text
        self._on_supply()

    def mended(self) -> str:
        """As `since_mark`, with what was supplied."""
        return "".join(self._supplied.get(index, "") + piece for index, piece in enumerate([*self._taken, self.rest]))

    def rewind(self) -> None:
        self.rest = self.since_mark()
        self.mark()

    def take(self, count: int) -> str:
        taken, self.rest = self.rest[:count], self.rest[count:]
        self._taken.append(taken)
        return taken

    def more(self) -> Parsing[None]:
        if self.ended:
            raise MismatchError
        yield

    def until_visible(self) -> Parsing[None]:
        while not self.ended and not self.rest.strip():
            yield

    def skip_space(self) -> Parsing[None]:
        yield from self.until_visible()
        self.take(len(self.rest) - len(self.rest.lstrip()))

    def peek(self, pattern: Pattern) -> Parsing[regex.Match[str] | None]:
        """Wait until it is certain whether the pattern comes next."""
        while (match := pattern.match(self.rest, partial=not self.ended)) and match.partial:
            yield
        return match

    def skip(self, pattern: Pattern) -> Parsing[bool]:
        """Take the pattern if it comes next."""
        if match := (yield from self.peek(pattern)):
            self.take(match.end())
        return bool(match)

    def expect(self, pattern: Pattern) -> Parsing[regex.Match[str]]:
        if not (match := (yield from self.peek(pattern))):
            raise MismatchError
        self.take(match.end())
        return match

    def until(self, finder: Finder, emit: Emit) -> Parsing[str | None]:
        """Pass text on up to one of the finder's words, which is returned but not taken. None if the text ends."""
        while True:
            end, word = finder.find(self.rest)
            if self.ended and not word:
                end = len(self.rest)
            if end:
                emit(self.take(end))
            if word or self.ended:
                return word
            yield

    def through(self, finder: Finder, emit: Emit) -> Parsing[str]:
        """As `until`, but the word must come, and is taken."""
        if not (word := (yield from self.until(finder, emit))):
            raise MismatchError
        return self.take(len(word))
