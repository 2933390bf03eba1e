"""Splits a reply into reasoning, answer and tool calls as it arrives. How it is cut into pieces makes no difference."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import regex

from server.chat.arguments.syntax import from_json
from server.chat.dialects import Dialect, Thinking
from server.chat.grammars.schema import Schema
from server.chat.reader import MismatchError, Parsing, Reader
from server.chat.stops import Finder
from server.events import CallArguments, CallEnd, CallStart, Reasoning, Text


@dataclass(frozen=True)
class ReplyShape:
    """What one request's reply may hold. With nothing set, it is all text."""

    thinking: Thinking | None = None
    # The prompt has already opened a thought.
    starts_thinking: bool = False
    dialect: Dialect | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)
    # The answer follows a grammar, so nothing within it is a marker.
    formatted: bool = False
    must_call: bool = False
    parallel: bool = True
    # The start of the answer, if the prompt holds it.
    prefill: str = ""
    stream_arguments: bool = False


@dataclass(frozen=True)
class Turning:
    """A point at which grammars start and stop. `text` is everything from there to the end of what was fed."""

    to: Literal["thought", "answer", "call"]
    text: str = ""


Part = Text | Reasoning | CallStart | CallArguments | CallEnd | Turning


class Splitter:
    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._reader = Reader()
        self._parts: list[Part] = []
        # Newlines are held until it is known whether a marker follows: they belong to it.
        self._newlines = ""
        self._cut = False
        self._calls_begun = 0
        self._in_call = False
        self.thinking = False
        self.calls = 0
        self._parser = self._reply()
        next(self._parser)

    def feed(self, text: str) -> list[Part]:
        self._reader.rest += text
        next(self._parser, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, broken: str = "", *, cut: bool) -> list[Part]:
        """`broken` stands for an unfinished last character. `cut` says that the model had more to say."""
        self._reader.ended, self._cut = True, cut
        # Half a character of a marker must not make it look like something else.
        in_marker = cut and not self.thinking and (self._in_call or self._shape.must_call or self._holds_marker)
        return self.feed("" if in_marker else broken)

    @property
    def likely_call(self) -> str:
        """Text that is held because it has a call's opening tag, though it may yet prove to be only talk of it."""
        dialect = self._shape.dialect
        waiting = dialect and dialect.inline and not (self.thinking or self._in_call or self.calls)
        return self._reader.rest if dialect and waiting and dialect.tag in self._reader.rest else ""

    def _reply(self) -> Parsing[None]:
        thinking, reader = self._shape.thinking, self._reader
        if thinking and (self._shape.starts_thinking or (yield from self._skip_header(thinking.opening.regex))):
            yield from self._thought(thinking)
        # Only a reply that is a run of messages comes round again.
        while reader.rest or not reader.ended:
            if thinking and thinking.resume:
                yield from self._skip_header(thinking.resume.regex)
                if (yield from self._skip_header(thinking.opening.regex)):
                    yield from self._thought(thinking)
                    continue
            if self._shape.dialect and (yield from self._calls(self._shape.dialect)):
                continue
            if thinking and thinking.answer:
                yield from self._skip_header(thinking.answer.regex)
            yield from self._answer()

    def _skip_header(self, header: regex.Pattern[str]) -> Parsing[bool]:
        found = yield from self._reader.skip(header)
        if not found and self._cut and self._is_cut_marker(header):
            self._reader.take(len(self._reader.rest))
        return found

    def _is_cut_marker(self, pattern: regex.Pattern[str]) -> bool:
        """Whether the reply was cut inside the pattern, after a whole marker of it."""
        return self._holds_marker and bool(pattern.fullmatch(self._reader.rest, partial=True))

    @property
    def _holds_marker(self) -> bool:
        return ">" in self._reader.rest or "]" in self._reader.rest

    def _thought(self, thinking: Thinking) -> Parsing[None]:
        reader, dialect = self._reader, self._shape.dialect
        self.thinking = True
        self._parts.append(Turning("thought"))
        yield from self._skip_newlines()
        # Some models go straight on to a call, without closing the thought.
        ends = Finder([thinking.close, dialect.tag if dialect and dialect.inline else ""])
        while word := (yield from reader.until(ends, self._emit)):
            if word == thinking.close:
                reader.take(len(word))
                self.thinking, self._newlines = False, ""
                self._parts.append(Turning("answer", reader.rest))
                yield from self._skip_newlines()
                return
            if dialect and (yield from self._calls(dialect)):
                return
            self._emit(reader.take(1))
        self._newlines = ""

    def _answer(self) -> Parsing[None]:
        shape, reader = self._shape, self._reader
        dialect = shape.dialect if shape.dialect and shape.dialect.inline and not shape.formatted else None
        close = shape.thinking.close if shape.thinking and shape.thinking.resume and not shape.formatted else ""
        ends = Finder([close, dialect.tag if dialect else ""])
        while word := (yield from reader.until(ends, self._emit if dialect else self._emit_at_once)):
            if word == close:
                reader.take(len(word))
                break
            if dialect and not (yield from self._calls(dialect)):
                self._emit(reader.take(1))
        self._emit_at_once("")

    def _skip_newlines(self) -> Parsing[None]:
        while True:
            self._reader.take(len(self._reader.rest) - len(self._reader.rest.lstrip("\n")))
            if self._reader.rest or self._reader.ended:
                return
            yield

    def _emit(self, text: str) -> None:
        if visible := text.rstrip("\n"):
            self._emit_at_once(visible)
        self._newlines += text[len(visible) :]

    def _emit_at_once(self, text: str) -> None:
        text, self._newlines = self._newlines + text, ""
        if text:
            self._parts.append(Reasoning(text) if self.thinking else Text(text))

    def _calls(self, dialect: Dialect) -> Parsing[bool]:
        """Read the calls that begin here. If none does, nothing is taken."""
        reader, before = self._reader, self.calls
        reader.mark()
        try:
            yield from reader.expect(dialect.opener.regex)
            if dialect.opener_is_sure and not self.thinking:
                self._open_call()
            while True:
                yield from self._call(dialect)
                reader.mark()
                if not (dialect.separator and (yield from reader.skip(dialect.separator.regex))):
                    break
                self._in_call = True
            if not (yield from reader.skip(dialect.end.regex)) and reader.ended:
                reader.take(len(reader.rest))
        except MismatchError:
            reader.rewind()
            if self._cut and (self._in_call or self._shape.must_call or self._is_cut_marker(dialect.opener.regex)):
                reader.take(len(reader.rest))
                self._newlines = ""
                return True
            # No grammar held this call, and it went wrong. Its text is the client's to see.
            self._in_call = False
            if self.calls == before:
                return False
        while not reader.ended and not reader.rest.strip():
            yield
        reader.take(len(reader.rest) - len(reader.rest.lstrip()))
        return True

    def _open_call(self) -> None:
        self._in_call, self.thinking = True, False
        self._parts.append(Turning("call", self._reader.since_mark()))

    def _call(self, dialect: Dialect) -> Parsing[None]:
        yield from self._reader.expect(dialect.before_name.regex)
        name = yield from self._name(dialect)
        if not self._in_call:
            self._open_call()
        self._newlines = ""
        index, streaming = self._calls_begun, self._shape.stream_arguments
        start = CallStart(index, f"call_{secrets.token_hex(12)}", name)
        fragments: list[str] = []

        def emit(fragment: str) -> None:
            fragments.append(fragment)
            if streaming and fragment:
                self._parts.append(CallArguments(index, fragment))

        if streaming:
            self._parts.append(start)
            self._calls_begun += 1
        yield from dialect.arguments.read(self._reader, self._shape.tools[name], emit)
        yield from self._reader.expect(dialect.close.regex)
        arguments = "".join(fragments)
        try:
            from_json(arguments)
        except ValueError:
            raise MismatchError from None
        if not streaming:
            self._parts += [start, CallArguments(index, arguments)]
            self._calls_begun += 1
        self._parts.append(CallEnd(index))
        self._in_call = False
        self.calls += 1

    def _name(self, dialect: Dialect) -> Parsing[str]:
        reader = self._reader
        while True:
            possible = False
            for name in self._shape.tools:
                end = dialect.name_end.match(reader.rest, len(name), partial=True)
                if reader.rest.startswith(name) and end and not end.partial:
                    reader.take(end.end())
                    return name
                possible |= bool(end and reader.rest.startswith(name)) or name.startswith(reader.rest)
            if not possible:
                raise MismatchError
            yield from reader.more()
