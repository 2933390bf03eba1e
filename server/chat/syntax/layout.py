"""The white space that a model chose in and before a call, which no client sends back.

A template would write the call in its own way, and the model would have to read it again. So the layout travels at the
end of the call's id. The prompt then still depends on the request alone, and not on what a server remembers.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_LEXEME = re.compile(r'(\s*)("[^"\\]*(?:\\.[^"\\]*)*"|<[^<>\s]*>|\[/?[A-Z_]+\]|\S)')
_INDENTS = ("", " ", "  ", "   ", "    ", "\t")
_MAX_NEWLINES, _MAX_DEPTH = 3, 6
_SUFFIX = re.compile(r"(?<=[0-9a-f]{24}_)([0-3x])([0-5])([0-3][0-9a-f])([st])\Z")


@dataclass(frozen=True)
class Layout:
    """The defaults leave a call as its template writes it."""

    newlines_before: int | None = None
    indent: str = ""
    # A bit for each depth of JSON at which every member has a line of its own.
    broken: int = 0
    # A space follows each comma and colon.
    spaced: bool = True

    @staticmethod
    def of(written: str, newlines_before: int | None) -> "Layout":
        """Of a call's text. JSON whose white space follows no rule keeps the default."""
        if newlines_before is not None and newlines_before > _MAX_NEWLINES:
            newlines_before = None
        gaps = [(depth, last, gap) for depth, last, gap, _ in _gaps(written) if 0 < depth <= _MAX_DEPTH]
        breaks = [(depth, gap) for depth, last, gap in gaps if last in "{[" and "\n" in gap]
        found = Layout(
            newlines_before,
            indent=min(breaks)[1].lstrip("\n") if breaks else "",
            broken=sum({1 << (depth - 1) for depth, _ in breaks}),
            spaced=all(gap for _, last, gap in gaps if last == ":"),
        )
        return found if found.indent in _INDENTS and found.lay_out(written) == written else Layout(newlines_before)

    @staticmethod
    def in_id(call_id: str) -> "Layout":
        if not (match := _SUFFIX.search(call_id[-40:])):
            return Layout()
        newlines, indent, broken, spacing = match.groups()
        return Layout(
            None if newlines == "x" else int(newlines), _INDENTS[int(indent)], int(broken, 16), spacing == "s"
        )

    @property
    def id_suffix(self) -> str:
        newlines = "x" if self.newlines_before is None else self.newlines_before
        suffix = f"_{newlines}{_INDENTS.index(self.indent)}{self.broken:02x}{'s' if self.spaced else 't'}"
        return "" if self == Layout() else suffix

    def lay_out(self, call: str) -> str:
        """Only white space between the parts of its JSON changes."""
        parts: list[str] = []
        for depth, last, gap, lexeme in _gaps(call):
            opened, closes = last in ("{", "["), lexeme in ("}", "]")
            if depth > 0 and self.broken >> (depth - 1) & 1 and (opened != closes or last == ","):
                gap = "\n" + self.indent * ((self.broken % (1 << depth)).bit_count() - closes)
            elif depth > 0:
                gap = " " * (self.spaced and last in (",", ":"))
            parts += gap, lexeme
        return "".join(parts)


def _gaps(text: str) -> Iterator[tuple[int, str, str, str]]:
    """Each stretch of white space, even an empty one: its depth in JSON, the lexeme before it, itself and the next."""
    depth, last = 0, " "
    for match in _LEXEME.finditer(text.rstrip()):
        yield depth, last, match[1], match[2]
        last = match[2]
        depth += (last in ("{", "[")) - (last in ("}", "]"))
