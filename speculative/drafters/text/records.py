"""Foresees a reply that turns a list, line by line, into another form: JSON, a table, calls.

Once one line has been turned, the reply shows which parts of a line are values, and what frame goes around them.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from speculative.drafters.text.spelling import LETTER, is_letter

_WORD = re.compile(LETTER + b"+")
_LONGEST_LINE = 400
_LONGEST_RECORD = 1000
_LINES_AHEAD = 6


@dataclass(frozen=True)
class _Value:
    # Where it stands in its line, and in the reply.
    start: int
    end: int
    written_at: int

    @property
    def written_end(self) -> int:
        return self.written_at + self.end - self.start


class Records:
    def __init__(self, source: bytes) -> None:
        self._lines = [line for line in map(bytes.strip, source.split(b"\n")) if 0 < len(line) <= _LONGEST_LINE]
        # The words that only one line has tell which line the reply is at.
        self._line_of: dict[bytes, int | None] = {}
        for number, line in enumerate(self._lines):
            for word in set(_WORD.findall(line)):
                self._line_of[word] = None if word in self._line_of else number
        self._reply = bytearray()
        self._scanned = 0
        # For each line reached: where its first telling word was written, and that word.
        self._reached: dict[int, tuple[int, bytes]] = {}
        # What the reply should say from `_start` on.
        self._start, self._foreseen = 0, b""

    def take(self, text: bytes) -> None:
        """The reply's next text."""
        self._reply += text
        words = [(word.start(), word.end()) for word in _WORD.finditer(self._reply, self._scanned)]
        unfinished = words.pop()[0] if words and words[-1][1] == len(self._reply) else len(self._reply)
        self._scanned = max(unfinished, len(self._reply) - _LONGEST_LINE)
        newest = None
        for start, end in words:
            word = bytes(self._reply[start:end])
            number = self._line_of.get(word)
            if number is not None and (
                number not in self._reached or start - self._reached[number][0] > _LONGEST_RECORD
            ):
                self._reached[number] = (start, word)
                newest = number if number - 1 in self._reached else newest
        if newest is not None and (found := self._foresee(newest)):
            self._start, self._foreseen = found

    def ahead(self) -> bytes:
        """What comes next, if the reply has kept to the frame so far."""
        written = len(self._reply) - self._start
        if self._foreseen and not self._reply.startswith(self._foreseen[:written], self._start):
            self._foreseen = b""
        return self._foreseen[written:]

    def _foresee(self, number: int) -> tuple[int, bytes] | None:
        """Learn the frame from the line before this one, and fill it from this one on."""
        (at, word), reached_at = self._reached[number - 1], self._reached[number][0]
        if not 0 < reached_at - at < _LONGEST_RECORD:
            return None
        offset = max(0, at - _LONGEST_RECORD // 4)
        reply = bytes(self._reply[offset:])
        model = self._lines[number - 1]
        values = _values(model, self._lines[number], word, reply[: reached_at - offset], at - offset)
        # With one value, the reply is only copying.
        if len(values) < 2:
            return None
        rows = []
        for line in self._lines[number : number + _LINES_AHEAD]:
            if not (row := _split(model, values, line)):
                break
            rows.append(row)
        found = _fill(reply, values, rows, reached_at - offset) if rows else None
        return found and (offset + found[0], found[1])


def _fill(reply: bytes, values: list[_Value], rows: list[list[bytes]], word_at: int) -> tuple[int, bytes] | None:
    """Where the first row's record starts in the reply, and the rows' records from there on."""
    order = sorted(range(len(values)), key=lambda place: values[place].written_at)
    # The value that comes first may be only part written: as far as the row's telling word.
    begun = rows[0][order[0]][: len(reply) - word_at - 1]
    start = _find(reply, begun, values[order[-1]].written_end, whole=False)
    if start < 0:
        return None
    next_starts = [*(values[place].written_at for place in order[1:]), start]
    frame = [reply[values[place].written_end : until] for place, until in zip(order, next_starts, strict=True)]
    parts = [part for row in rows for place, after in zip(order, frame, strict=True) for part in (row[place], after)]
    # What follows the last item is not known.
    foreseen = b"".join(parts[:-1])
    return (start, foreseen) if foreseen.startswith(reply[start:]) else None


def _find(text: bytes, part: bytes, start: int = 0, *, last_before: int | None = None, whole: bool = True) -> int:
    """Like `find`, or `rfind` up to `last_before`, but not inside a word."""
    at = text.find(part, start) if last_before is None else text.rfind(part, 0, last_before)
    while at >= 0 and (is_letter(text[at - 1 : at]) or (whole and is_letter(text[at + len(part) :][:1]))):
        at = text.find(part, at + 1) if last_before is None else text.rfind(part, 0, at + len(part) - 1)
    return at


def _values(line: bytes, next_line: bytes, word: bytes, reply: bytes, word_at: int) -> list[_Value]:
    """The longest runs of a line's words that the reply has, around where it wrote the line's telling word."""
    spans = [each.span() for each in _WORD.finditer(line)]
    telling = _find(line, word)
    values: list[_Value] = []
    first = 0
    while first < len(spans):
        start, last = spans[first][0], first
        while last + 1 < len(spans) and _find(reply, line[start : spans[last + 1][1]]) >= 0:
            last += 1
        first, end = last + 1, spans[last][1]
        run = line[start:end]
        later, earlier = _find(reply, run, max(0, word_at - len(run))), _find(reply, run, last_before=word_at)
        if _find(next_line, run) < 0:
            at = later if later >= 0 else earlier
        else:
            # Both lines have it. If it leads, the reply has written it for both by now; else it is only a word.
            at = later if start > telling or later < 0 else earlier
        if at >= 0:
            values.append(_Value(start, end, at))
    by_place = sorted(values, key=lambda value: value.written_at)
    overlap = any(one.written_end > other.written_at for one, other in pairwise(by_place))
    return [] if overlap else values


def _split(model: bytes, values: list[_Value], line: bytes) -> list[bytes] | None:
    """The values of a line that is built like `model`."""
    edges = [0, *(edge for value in values for edge in (value.start, value.end)), len(model)]
    glues = [model[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    # First with the words between the values as they are, then with any others.
    for between in (rb"\d+", LETTER + b"+"):
        patterns = [between.join(map(re.escape, re.split(between, glue))) for glue in glues]
        pattern = patterns[0]
        for value, glue, after in zip(values, glues[1:], patterns[1:], strict=True):
            # Where only a space parts two values, the first has as many words as it had.
            words = rb"\S+ " * model.count(b" ", value.start, value.end) + rb"\S+" if glue == b" " else b".+?"
            # An atomic group never backtracks, so no line can make the match slow.
            pattern += b"(?>(" + words + b")" + after + (rb"\Z)" if value is values[-1] else b")")
        if match := re.match(pattern, line):
            return list(match.groups())
    return None
