"""Between tokens and their text."""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from speculative.llama.vocabulary import Vocabulary

# Every byte of a character beyond ASCII counts as a letter.
LETTER = rb"[\w\x80-\xff]"
# Enough of the text before a place for the tokenizer to split the text after it as usual.
_CONTEXT_BYTES = 24

_Shape = tuple[tuple[int, int, int], int]


class Role(IntEnum):
    """A token's part in the text. Copies seldom stop inside a word, and often where a line starts."""

    INSIDE_WORD = 0
    WORD = 1
    DIGIT = 2
    PUNCTUATION = 3
    SPACE = 4
    LINE_START = 5


def is_letter(byte: bytes) -> bool:
    return byte.isalnum() or byte == b"_" or byte >= b"\x80"


class Spelling:
    def __init__(self, vocabulary: "Vocabulary", *, parse_special: bool = True) -> None:
        self._parse_special = parse_special
        self._vocabulary = vocabulary
        self.end_tokens = vocabulary.end_tokens
        piece, size = cache(vocabulary.piece), vocabulary.size
        shape = cache(lambda token: _shape(piece(token)))
        # The stand-ins for an image's cells have no text, and are too many to keep.
        self._piece: Callable[[int], bytes] = lambda token: piece(token) if token < size else b""
        self._shape: Callable[[int], _Shape] = lambda token: shape(token) if token < size else _shape(b"")

    def text(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self._piece, tokens))

    def lines(self, tokens: Iterable[int]) -> bytes:
        """The text, with a line break for each end token: a template puts one straight after a message's last word."""
        return b"".join([b"\n" if token in self.end_tokens else self._piece(token) for token in tokens])

    def tokens(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize(text.decode(errors="ignore"), parse_special=self._parse_special)

    def tokens_after(self, before: bytes, text: bytes) -> list[int]:
        """How a model that has written `before` would spell `text`. Tokenizers treat the start of a text apart."""
        # If a token straddles the two, the second context forces a split.
        return self._split_from(before, text) or self._split_from(b"\x01", text) or []

    def joins(self, before: bytes, text: bytes) -> bool:
        """Whether one token would hold both the end of `before` and the start of `text`."""
        return self._split_from(before, text) is None

    def _split_from(self, before: bytes, text: bytes) -> list[int] | None:
        text = text.decode(errors="ignore").encode()
        tokens = self.tokens(before[-_CONTEXT_BYTES:] + text)
        start, missing = len(tokens), len(text)
        while start and missing > 0:
            start -= 1
            missing -= len(self._piece(tokens[start]))
        return None if missing else tokens[start:]

    def roles(self, previous: int, tokens: list[int]) -> Iterator[int]:
        ending = self._shape(previous)[1]
        for token in tokens:
            roles, next_ending = self._shape(token)
            yield roles[ending]
            ending = next_ending


_IN_WORD, _BETWEEN_WORDS, _NEW_LINE = range(3)


def _shape(piece: bytes) -> _Shape:
    """A token's role after each kind of ending, and its own kind of ending."""
    first = piece.lstrip()[:1]
    if not first:
        return (Role.SPACE, Role.SPACE, Role.SPACE), _NEW_LINE if b"\n" in piece or len(piece) > 1 else _BETWEEN_WORDS
    role = Role.DIGIT if first.isdigit() else Role.WORD if is_letter(first) else Role.PUNCTUATION
    continued = Role.INSIDE_WORD if role is Role.WORD and is_letter(piece[:1]) else role
    last = piece[-1:]
    ending = _NEW_LINE if last == b"\n" else _IN_WORD if is_letter(last) or last == b"\\" else _BETWEEN_WORDS
    return (continued, role, Role.LINE_START), ending
