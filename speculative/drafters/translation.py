"""Between the target's tokens and a draft model's: as they are if both have one vocabulary, and else as text."""

import codecs
import re
from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Protocol

from speculative.drafters.base import Guess
from speculative.drafters.model_guess import DraftLimits, Leaders
from speculative.drafters.text.spelling import Spelling
from speculative.llama.vocabulary import Vocabulary
from speculative.prefix import UNSETTLED
from speculative.tiles import text_only

# llama-server's tolerances: sizes differ by padding, and the first ids by their special tokens.
_SIZE_TOLERANCE = 128
_FIRST_COMPARED = 5
# Attention parks on a text's first tokens, so a window keeps them.
_SINKS = 4
# A line of one word after a control token, as templates name a speaker.
_ROLE = re.compile(rb"\A\s*\w{1,12}(\n+|\Z)")


class Continuation(Protocol):
    """One draft while it is made."""

    # The draft model's tokens that it goes on from.
    context: list[int]
    # The draft so far, in the target's tokens. The last may still change.
    guesses: list[Guess]

    def take(self, leaders: Leaders) -> int | None:
        """Choose the draft model's next token, or None to end the draft."""


class Translation(Protocol):
    def in_target(self, token: int) -> int:
        """The target's token with which one of the draft model's begins."""

    def opening(self, tokens: list[int], size: int) -> list[int]:
        """At most `size` of the draft model's tokens, for the end of the target's."""

    def extended(self, own: list[int], tokens: list[int]) -> list[int] | None:
        """`own`, and then these tokens of the target. None while they end inside a character."""

    def continuation(self, own: list[int], tokens: list[int]) -> Continuation:
        """`own` ends where the target's `tokens` do."""


def translation_between(target: Vocabulary, draft: Vocabulary, limits: DraftLimits) -> Translation:
    shared = min(target.size, draft.size)
    alike = target.kind == draft.kind and abs(target.size - draft.size) <= _SIZE_TOLERANCE
    if alike and all(target.spelling(token) == draft.spelling(token) for token in range(_FIRST_COMPARED, shared)):
        return SameTokens(shared, limits)
    return ThroughText(target, draft, limits)


class SameTokens:
    def __init__(self, shared_size: int, limits: DraftLimits) -> None:
        self._size = shared_size
        self._limits = limits

    def in_target(self, token: int) -> int:
        return token

    def opening(self, tokens: list[int], size: int) -> list[int]:
        return self.extended([], tokens if len(tokens) <= size else tokens[:_SINKS] + tokens[_SINKS - size :])

    def extended(self, own: list[int], tokens: list[int]) -> list[int]:
        return own + [token if token < self._size else 0 for token in text_only(tokens)]

    def continuation(self, own: list[int], tokens: list[int]) -> Continuation:
        return _TokenDraft(own, self._size, self._limits)


class _TokenDraft:
    def __init__(self, context: list[int], shared_size: int, limits: DraftLimits) -> None:
        self.context = context
        self.guesses: list[Guess] = []
        self._size = shared_size
        self._limits = limits

    def take(self, leaders: Leaders) -> int | None:
        if not (guess := self._limits.graded(*leaders.best(lambda token: token < self._size))):
            return None
        self.guesses.append(guess)
        return guess.token


class ThroughText:
    """The draft model reads the conversation in its own template, with none of the target's markers."""

    def __init__(self, target: Vocabulary, draft: Vocabulary, limits: DraftLimits) -> None:
        self.target, self.own, self.limits = Spelling(target), Spelling(draft, parse_special=False), limits
        self._markers, self.own_markers = _markers(target), _markers(draft)
        self._controls = frozenset(filter(target.is_control, self._markers))
        self._start = [token for token in (draft.eos if draft.bos is None else draft.bos,) if token is not None]
        before, after = draft.around_a_question() or ("", "")
        self._before = draft.tokenize(before, add_special=True, parse_special=True) if before else self._start
        self._after = draft.tokenize(after, parse_special=True)
        self._in_target: dict[int, int] = {}

    def in_target(self, token: int) -> int:
        if token not in self._in_target:
            self._in_target[token] = next(iter(self.target.tokens_after(b"\x01", self.own.text((token,)))), 0)
        return self._in_target[token]

    def opening(self, tokens: list[int], size: int) -> list[int]:
        tokens = tokens[-size:]
        turns = [self._text(list(run)) for control, run in groupby(tokens, self._controls.__contains__) if not control]
        if self._controls.isdisjoint(tokens):
            return self._within(size, self._start, b"".join(turns))
        turns = [_ROLE.sub(b"", turn) for turn in turns]
        reply = b"" if tokens[-1] in self._controls else turns.pop()
        question = b"\n\n".join(filter(None, map(bytes.strip, turns)))
        answer = self._after + self.own.tokens_after(b"\n", reply)
        if len(self._before) + len(answer) >= size:
            return self._within(size, self._start, reply)
        return self._within(size - len(answer), self._before, question) + answer

    def extended(self, own: list[int], tokens: list[int]) -> list[int] | None:
        text = self._text(tokens)
        if codecs.utf_8_decode(text, "ignore", False)[1] < len(text):
            return None
        start = len(own)
        while start and own[start - 1] not in self.own_markers:
            if len(own) - start >= UNSETTLED and not _is_inside_a_character(self.own.text(own[start:])):
                break
            start -= 1
        before = self.own.text(own[max(0, start - UNSETTLED) : start])
        return own[:start] + self.own.tokens_after(before, self.own.text(own[start:]) + text)

    def continuation(self, own: list[int], tokens: list[int]) -> Continuation:
        return _TextDraft(self, own, self.target.text(tokens[-UNSETTLED:]))

    def _text(self, tokens: list[int]) -> bytes:
        return self.target.text(token for token in tokens if token not in self._markers)

    def _within(self, size: int, head: list[int], text: bytes) -> list[int]:
        tokens = self.own.tokens_after(b"\n", text)
        return head + tokens[max(0, len(head) + len(tokens) - size) :]


class _TextDraft:
    def __init__(self, translation: ThroughText, own: list[int], before: bytes) -> None:
        self._translation = translation
        self._before = before
        # White space may be the start of a longer token of the draft model, such as a line break with its indentation.
        # So the model is asked for that token again, and may only lengthen it.
        last = translation.own.text(own[-1:])
        self._owed = last if last.isspace() and len(own) > 1 else b""
        self.context = own[:-1] if self._owed else own
        self.guesses: list[Guess] = []
        self._text = b""
        # For each of the draft model's tokens: where its part of the text starts, and the confidence in it.
        self._parts: list[tuple[int, float]] = []

    def take(self, leaders: Leaders) -> int | None:
        translation = self._translation
        token, confidence = leaders.best(self._can_follow)
        if confidence < translation.limits.p_min or not confidence or token in translation.own_markers:
            return None
        piece = translation.own.text((token,))
        self._parts.append((len(self._text), confidence))
        self._text, self._owed = self._text + piece[len(self._owed) :], self._owed[len(piece) :]
        self.guesses = self._in_target_tokens()
        return token

    def _can_follow(self, token: int) -> bool:
        piece = self._translation.own.text((token,))
        if self._text or self._owed.startswith(piece):
            return True
        # Text that would have joined the target's last token is what the target has just decided against.
        return piece.startswith(self._owed) and not self._translation.target.joins(
            self._before, piece[len(self._owed) :]
        )

    def _in_target_tokens(self) -> list[Guess]:
        target, guesses = self._translation.target, []
        tokens = target.tokens_after(self._before, self._text)
        edges = list(accumulate((len(target.text((token,))) for token in tokens), initial=0))
        for token, start, end in zip(tokens, edges, edges[1:], strict=False):
            confidence = 1.0
            for at, own in self._parts:
                confidence *= own if start <= at < end else 1
            if not (guess := self._translation.limits.graded(token, confidence)):
                break
            # The last token may be only the start of the one that the target will write, which depends on its ending.
            seam = _ending(self._text[end - 1 : end]) if end == edges[-1] else ""
            guesses.append(Guess(token, (guess.kind, seam), guess.prior))
        return guesses


def _markers(vocabulary: Vocabulary) -> frozenset[int]:
    """Some vocabularies also list runs of white space among their special tokens."""
    return frozenset(token for token in vocabulary.special_tokens.values() if vocabulary.piece(token).strip())


def _is_inside_a_character(text: bytes) -> bool:
    return b"\x80" <= text[:1] < b"\xc0"


def _ending(byte: bytes) -> str:
    kinds: dict[str, Callable[[], bool]] = {"letter": byte.isalpha, "digit": byte.isdigit, "space": byte.isspace}
    return next((kind for kind, holds in kinds.items() if holds()), "sign" if byte.isascii() else "script")
