"""Tokenises a rendered prompt: the template's markers become special tokens, and all between them is plain text."""

import re
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from server.chat.recent import Recent
from server.chat.syntax.markers import GUARD, Guard, any_of, unguard
from speculative import Vocabulary
from speculative.internal import tokenize_continuation

_ENTRY_OVERHEAD = 200
_C_SPACE = " \t\n\v\f\r"


class PromptTokenizer:
    """With no guarded text in it, a prompt gets exactly the tokens that llama.cpp gives it as a whole."""

    def __init__(
        self, vocabulary: Vocabulary, template_source: str, spellings: Iterable[str], cached_characters: int
    ) -> None:
        """`spellings` are the markers of the model's replies, whether or not they are tokens."""
        self._vocabulary = vocabulary
        spellings = set(spellings)
        known = "\n".join((template_source, *spellings))
        self._markers = {
            text: token
            for text, token in vocabulary.special_tokens.items()
            if text and (vocabulary.is_control(token) or _is_structure(text, known))
        }
        self._marker = re.compile(f"({any_of(self._markers)})(?!{GUARD})")
        # llama.cpp finds user-defined tokens even when it is told to parse no special ones.
        self._always_found = re.compile(
            any_of(text for text, token in self._markers.items() if not vocabulary.is_control(token))
        )
        self._texts: Recent[array[int]] = Recent(cached_characters)
        self._strips = cache(self._find_strips)
        self._guarded = {*self._markers, *spellings}

    def guard(self, sparing: Iterable[str] = ()) -> Guard:
        """A control token is never spared."""
        is_control, tokens = self._vocabulary.is_control, self._markers
        return Guard(self._guarded - {text for text in sparing if text in tokens and not is_control(tokens[text])})

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        self._texts.forget(unwanted)

    def tokenize(self, rendered: str, offsets: Sequence[int], scope: str) -> tuple[list[int], list[int]]:
        """The tokens, and for each of the ascending offsets into `rendered`, how many tokens lie wholly before it."""
        parts = self._marker.split(rendered)
        tokens: list[int] = []
        positions: list[int] = []
        waiting, start = deque(offsets), 0
        for index, part in enumerate(parts):
            inside = []
            while waiting and waiting[0] < start + len(part):
                inside.append(waiting.popleft() - start)
            start += len(part)
            if index % 2:
                positions += [len(tokens)] * len(inside)
                tokens.append(self._markers[part])
                continue
            text = unguard(part)
            if index > 0 and self._strips(parts[index - 1])[1]:
                text = text.lstrip(_C_SPACE)
            skipped = len(unguard(part)) - len(text) if inside else 0
            if index + 1 < len(parts) and self._strips(parts[index + 1])[0]:
                text = text.rstrip(_C_SPACE)
            plain = self._cached(text, scope)
            positions += [len(tokens) + count for count in self._count_before(plain, part, inside, skipped)]
            tokens += plain
        return tokens, positions + [len(tokens)] * len(waiting)

    def _cached(self, text: str, scope: str) -> Sequence[int]:
        if not text:
            return ()
        return self._texts.get((scope, text), len(text) + _ENTRY_OVERHEAD, lambda: array("i", self._plain(text)))

    def _plain(self, text: str) -> list[int]:
        cuts: list[int] = []
        while match := self._always_found.search(text, cuts[-1] if cuts else 0):
            cuts.append(match.start() + 1)
        first, *rest = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
        tokens = list(self._vocabulary.tokenize(first))
        for piece in rest:
            tokens += tokenize_continuation(self._vocabulary, piece)
        return tokens

    def _count_before(self, tokens: Sequence[int], part: str, offsets: list[int], skipped: int) -> list[int]:
        counts, count, previous = [], 0, 0
        room = -skipped
        # SentencePiece puts a space in front.
        if offsets and tokens and self._vocabulary.piece(tokens[0]).startswith(b" ") and part[skipped] != " ":
            room += 1
        for offset in offsets:
            room += len(unguard(part[previous:offset]).encode())
            previous = offset
            while count < len(tokens) and (size := len(self._vocabulary.piece(tokens[count]))) <= room:
                room -= size
                count += 1
            counts.append(count)
        return counts

    def _find_strips(self, marker: str) -> tuple[bool, bool]:
        """Whether the token swallows the white space before it, and after it."""
        before, after = (
            list(self._vocabulary.tokenize(text, parse_special=True)) == [self._markers[marker]]
            for text in ("\t" + marker, marker + "\t")
        )
        return before, after


def _is_structure(spelling: str, template_text: str) -> bool:
    """Some vocabularies also have user-defined tokens for ordinary text, such as runs of spaces and HTML tags."""
    bracketed = len(spelling) > 2 and any(bracket in spelling for bracket in "<[｜")
    return bracketed and (spelling in template_text or "|" in spelling or "｜" in spelling)
