"""Splits a reply into reasoning, answer and tool calls as it arrives. How it is cut into pieces makes no difference.

This is the one place that forgives a model's slips, for every dialect.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from server.chat.dialects import UNMARKED, Dialect, Thinking
from server.chat.dialects.dialect import ARGUMENTS_START, Headers
from server.chat.reply.calls import is_whole_run, read_arguments, read_calls, read_name
from server.chat.reply.quoting import Quoting
from server.chat.syntax.grammars.schema import Schema
from server.chat.syntax.layout import Layout
from server.chat.syntax.reader import MismatchError, Parsing, Pattern, Reader, Result
from server.chat.syntax.stops import Finder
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

    # A mended call is the current one from its start, with a tag that the model left out. After `free`, no grammar.
    to: Literal["thought", "answer", "call", "mended call", "free"]
    text: str = ""


Part = Text | Reasoning | CallStart | CallArguments | CallEnd | Turning


class Splitter:
    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._reader = Reader(self._mend)
        self._parts: list[Part] = []
        # Newlines are held until it is known whether a marker follows: they belong to it.
        self._newlines = ""
        self._in_answer = Quoting(shape.prefill)
        self._in_thought = Quoting()
        # An opening tag was passed on as text, so the closing tag is text too.
        self._showed_opener = False
        self._cut = False
        self._calls_begun = 0
        self._in_call = False
        # The tool of the current call has been named.
        self._named = False
        # Text from the reader's mark on is held, because it is a call if the turn ends with it.
        self._holding = False
        # Where the current call starts, from the reader's mark.
        self._call_start = 0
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

    @property
    def between_calls(self) -> bool:
        """A call is complete, and no further tool has been named."""
        return self.calls > 0 and not self._named

    @property
    def open_call(self) -> str:
        """The text so far of a call whose tool has been named."""
        return self._reader.since_mark()[self._call_start :].lstrip() if self._named else ""

    @property
    def ends_in_call(self) -> bool:
        """Whether what is held would be a call, if the turn ended here."""
        shape, held = self._shape, self._reader.since_mark()
        return bool(
            self._holding and shape.dialect and is_whole_run(held, shape.dialect, shape.tools, parallel=shape.parallel)
        )

    @property
    def has_answered(self) -> bool:
        return self.calls > 0 or not self._in_answer.blank or bool(self._reader.rest.strip())

    def names_another_tool(self, piece: str) -> bool:
        """For text that no declared tool's call goes on with: whether the name differs, and not the form."""
        dialect = self._shape.dialect
        if not dialect or self._named or self._shape.must_call:
            return False
        begun = dialect.up_to_name.match(self._reader.since_mark() + piece)
        return begun is not None and begun["name"] not in self._shape.tools

    @property
    def _quoting(self) -> Quoting:
        return self._in_thought if self.thinking else self._in_answer

    def _reply(self) -> Parsing[None]:
        shape, thinking, reader = self._shape, self._shape.thinking, self._reader
        headers = thinking and thinking.headers
        if thinking and (shape.starts_thinking or (not headers and not shape.prefill and (yield from self._opens()))):
            yield from self._thought(thinking)
        elif headers and shape.prefill:
            yield from self._answer()
        # Only a reply that is a run of messages comes round again after its answer.
        while reader.rest or not reader.ended:
            if thinking and headers:
                yield from self._message(thinking, headers)
            elif not (shape.dialect and (yield from self._calls(shape.dialect))):
                yield from self._answer()

    def _opens(self) -> Parsing[bool]:
        """Take the start of a thought, if one comes next."""
        for opening in self._shape.thinking.openings if self._shape.thinking else ():
            if (yield from self._reader.skip(opening)):
                return True
            if self._cut and self._is_cut_marker(opening):
                self._reader.take(len(self._reader.rest))
        return False

    def _is_cut_marker(self, pattern: Pattern) -> bool:
        """Whether the reply was cut inside the pattern, after a whole marker of it."""
        return self._holds_marker and bool(pattern.fullmatch(self._reader.rest, partial=True))

    @property
    def _holds_marker(self) -> bool:
        return ">" in self._reader.rest or "]" in self._reader.rest

    def _message(self, thinking: Thinking, headers: Headers) -> Parsing[None]:
        """A header's parts are taken in any order, up to the body or to a call."""
        reader, dialect, header = self._reader, self._shape.dialect, ""
        while not header.endswith(headers.ends):
            if dialect and (yield from self._calls(dialect)):
                return
            parts = headers.parts if header else headers.first_parts
            if not (part := (yield from reader.peek(parts))):
                if self._cut and header and parts.fullmatch(reader.rest, partial=True):
                    reader.take(len(reader.rest))
                break
            header += reader.take(part.end())
        yield from self._thought(thinking) if headers.is_thought(header) else self._answer()

    def _thought(self, thinking: Thinking) -> Parsing[None]:
        reader, dialect = self._reader, self._shape.dialect
        self.thinking, self._in_thought = True, Quoting()
        self._parts.append(Turning("thought"))
        yield from self._skip_newlines()
        # Some models go straight on to a call, without closing the thought. Others rehearse the call in it.
        opener = dialect.tag if dialect and dialect.inline else ""
        ends = Finder([thinking.close, opener, *thinking.strays])
        while word := (yield from reader.until(ends, self._emit)):
            if word == thinking.close or self._starts_message(word):
                reader.take(len(word) if word == thinking.close else 0)
                self.thinking, self._newlines = False, ""
                self._parts.append(Turning("answer", reader.rest))
                if self._in_answer.blank or thinking.headers:
                    yield from self._skip_newlines()
                return
            if word != opener and not self._in_thought.mentions(word):
                yield from self._drop(word)
            elif not (
                dialect and word == opener and not self._in_thought.quoted and (yield from self._calls_if_last(dialect))
            ):
                self._emit(reader.take(1))
        self._newlines = ""

    def _answer(self) -> Parsing[None]:
        shape, reader = self._shape, self._reader
        thinking, dialect = (None, None) if shape.formatted else (shape.thinking, shape.dialect)
        if dialect and self._in_answer.blank and not self.calls:
            yield from self._calls_if_last(UNMARKED)
        forms = {form.tag: form for form in (dialect, dialect.bare) if form} if dialect and dialect.inline else {}
        closer = dialect.closing_tag if dialect else ""
        of_thoughts = (thinking.close, *thinking.strays) if thinking and thinking.strays else ()
        ends = Finder([*forms, closer, *of_thoughts])
        emit = self._emit if forms else self._emit_at_once
        while word := (yield from reader.until(ends, emit)):
            if word in forms:
                if (yield from self._calls(forms[word])):
                    continue
                self._showed_opener = True
            elif thinking and thinking.headers and (word == thinking.close or self._starts_message(word)):
                reader.take(len(word) if word == thinking.close else 0)
                break
            elif thinking and word in thinking.wrappers:
                reader.take(len(word))
                continue
            elif not (self._in_answer.mentions(word) or (word == closer and self._showed_opener and not self.calls)):
                if thinking and word == thinking.tag and (yield from self._opens()):
                    self._emit_at_once("")
                    yield from self._thought(thinking)
                else:
                    yield from self._drop(word)
                continue
            emit(reader.take(1))
        self._emit_at_once("")

    def _starts_message(self, marker: str) -> bool:
        """Whether the marker begins the next message, though the model has not ended this one."""
        headers = self._shape.thinking and self._shape.thinking.headers
        return bool(headers and marker in headers.starts and not self._quoting.quoted)

    def _drop(self, marker: str) -> Parsing[None]:
        """Leave out a marker that is out of place."""
        if not (self._shape.thinking and marker == self._shape.thinking.tag and (yield from self._opens())):
            self._reader.take(len(marker))
        if self._quoting.blank or self.calls:
            self._newlines = ""
            yield from self._skip_newlines()

    def _skip_newlines(self) -> Parsing[None]:
        while True:
            self._reader.take(len(self._reader.rest) - len(self._reader.rest.lstrip("\n")))
            if self._reader.rest or self._reader.ended:
                return
            yield

    def _emit(self, text: str) -> None:
        if visible := text.rstrip("\n"):
            self._emit_at_once(visible)
        self._quoting.feed(text[len(visible) :])
        self._newlines += text[len(visible) :]

    def _emit_at_once(self, text: str) -> None:
        self._quoting.feed(text)
        text, self._newlines = self._newlines + text, ""
        if text:
            self._parts.append(Reasoning(text) if self.thinking else Text(text))

    def _calls(self, dialect: Dialect) -> Parsing[bool]:
        """Read the calls that begin here, or an example of them. If there is neither, nothing is taken."""
        if dialect.inline and self._quoting.quoted and not self._shape.must_call:
            return (yield from self._calls_if_last(dialect))
        reader, before = self._reader, self.calls
        reader.mark()
        try:
            yield from reader.expect(dialect.opener.regex)
            if dialect.opener_is_sure:
                self._open_call(dialect)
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
            self._in_call = self._named = False
            if self.calls == before:
                return False
        if dialect.left_out and self._shape.parallel:
            # The grammar would demand tags that this model does without, and so keep it from its next call.
            self._parts.append(Turning("free"))
        yield from reader.skip_space()
        return True

    def _calls_if_last(self, dialect: Dialect) -> Parsing[bool]:
        """As `_calls`, for text that is a call only if the model ends its turn with it. No grammar holds it.

        An example is followed at least by the end of its quotation. A call that only seems quoted is not.
        """
        reader = self._reader
        reader.mark()
        self._holding = True
        try:
            calls = yield from self._in_one_thought(
                read_calls(reader, dialect, self._shape.tools, parallel=self._shape.parallel)
            )
            # Half an example must not take in a real call that follows it.
            if dialect.inline and reader.taken().count(dialect.tag) > len(calls):
                raise MismatchError
            yield from reader.until_visible()
        except MismatchError:
            reader.rewind()
            return False
        finally:
            self._holding = False
        if self._cut or reader.rest.strip():
            self._emit_at_once(reader.taken())
            return True
        reader.take(len(reader.rest))
        if self.thinking:
            self.thinking = False
            self._parts.append(Turning("answer"))
        for name, arguments in calls:
            index = self._begin(name)
            self._parts.append(CallArguments(index, arguments))
            self._end(index)
        return True

    def _in_one_thought(self, parsing: Parsing[Result]) -> Parsing[Result]:
        """The end of a thought counts at once, even inside a call that the thought has begun."""
        close = self._shape.thinking.close if self.thinking and self._shape.thinking else None
        while True:
            try:
                next(parsing)
            except StopIteration as done:
                if close and close in self._reader.taken():
                    raise MismatchError from None
                result: Result = done.value
                return result
            if close and close in self._reader.since_mark():
                raise MismatchError
            yield

    def _open_call(self, dialect: Dialect) -> None:
        self._in_call = True
        self._parts.append(Turning("call", dialect.left_out + self._reader.since_mark()))

    def _mend(self) -> None:
        if self._in_call and self._shape.dialect:
            text = self._shape.dialect.opener.text + self._reader.mended()[self._call_start :]
            self._parts.append(Turning("mended call", text))

    def _call(self, dialect: Dialect) -> Parsing[None]:
        reader = self._reader
        self._call_start = len(reader.taken())
        name = yield from read_name(reader, dialect, self._shape.tools)
        if dialect.left_out and not (yield from reader.peek(ARGUMENTS_START)):
            raise MismatchError
        if not self._in_call:
            self._open_call(dialect)
        schema, self._named = self._shape.tools[name], True
        if self._shape.stream_arguments:
            index = self._begin(name)
            yield from read_arguments(reader, dialect, schema, lambda x: self._parts.append(CallArguments(index, x)))
        else:
            arguments = yield from read_arguments(reader, dialect, schema)
            index = self._begin(name, self._layout(dialect).id_suffix)
            self._parts.append(CallArguments(index, arguments))
        self._end(index)

    def _layout(self, dialect: Dialect) -> Layout:
        """Of the call that has just been read."""
        written = self._newlines + self._reader.taken()
        newlines = len(written) - len(written.lstrip("\n")) if self.calls or not self._in_answer.blank else None
        return Layout.of(written.strip() if dialect.writes_json else "", newlines)

    def _begin(self, name: str, id_suffix: str = "") -> int:
        self._parts.append(CallStart(self._calls_begun, f"call_{secrets.token_hex(12)}{id_suffix}", name))
        self._newlines = ""
        self._calls_begun += 1
        return self._calls_begun - 1

    def _end(self, index: int) -> None:
        self._parts.append(CallEnd(index))
        self._in_call = self._named = False
        self.calls += 1
