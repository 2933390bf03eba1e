"""Keeps the reply's place in a passage that it copies, across small edits."""

import re
from dataclasses import dataclass
from itertools import pairwise

from speculative.drafters.text.index import TokenIndex
from speculative.drafters.text.spelling import LETTER, Spelling

# The longest edit, on either side, that a trail steps over.
REACH = 32
# An unforeseen edit cuts the trust in a trail to that of a match this long.
_RUN_AFTER_EDIT = 8
_CONTEXT = 6
_MOST_RENAMES = 8
_WORD = re.compile(LETTER + b"+")


class Renames:
    """Words that the reply has put in the place of others."""

    def __init__(self) -> None:
        self._new_words: dict[bytes, bytes] = {}
        self._times: dict[bytes, int] = {}

    def __bool__(self) -> bool:
        return bool(self._new_words)

    def learn(self, before: bytes, after: bytes) -> bool:
        """From a stretch of the source and what it became. True if the edit was foreseen."""
        old, new = _WORD.findall(before), _WORD.findall(after)
        if len(old) != len(new):
            return False
        foreseen = old != new
        for old_word, new_word in zip(old, new, strict=True):
            if old_word != new_word and not old_word.isdigit():
                known = self._new_words.pop(old_word, None) == new_word
                self._new_words[old_word] = new_word
                self._times[old_word] = self._times[old_word] + 1 if known else 1
                foreseen &= known
        while len(self._new_words) > _MOST_RENAMES:
            self._forget(min(self._new_words, key=self._times.__getitem__))
        return foreseen

    def kept(self, text: bytes) -> None:
        """The reply has just written this, so its words are not being renamed. Those at its edges may be cut."""
        for word in self._new_words.keys() & _WORD.findall(text)[1:-1]:
            self._times[word] -= 1
            if not self._times[word]:
                self._forget(word)

    def apply(self, text: bytes) -> tuple[bytes, int]:
        """The renamed text, and how often the first rename in it was seen."""
        first = next((word for word in _WORD.findall(text) if word in self._new_words), None)
        if first is None:
            return text, 0
        return _WORD.sub(lambda word: self._new_words.get(word[0], word[0]), text), self._times[first]

    def _forget(self, word: bytes) -> None:
        del self._new_words[word], self._times[word]


@dataclass
class Trail:
    # The source goes on at `position` where the sequence goes on at `at`. The trail is stalled if that is not its end.
    position: int
    at: int
    # Tokens copied.
    run: int

    def advance(self, index: TokenIndex, tokens: list[int], renames: Renames, spelling: Spelling) -> None:
        while self.at < len(tokens):
            source = index.read(self.position, len(tokens) - self.at + REACH)
            same = 0
            while self.at + same < len(tokens) and same < len(source) and source[same] == tokens[self.at + same]:
                same += 1
            if same and renames:
                renames.kept(spelling.text(tokens[max(0, self.at - _CONTEXT) : self.at + same]))
            self.position, self.at, self.run = self.position + same, self.at + same, self.run + same
            edit = _edit(source[same : same + REACH], tokens[self.at : self.at + REACH])
            if edit is None:
                return
            removed, added = edit
            lead = tokens[max(0, self.at - _CONTEXT) : self.at]
            before = spelling.text(lead + source[same : same + removed + 2])
            if not renames.learn(before, spelling.text(lead + tokens[self.at : self.at + added + 2])):
                self.run = min(self.run, _RUN_AFTER_EDIT)
            self.position, self.at = self.position + removed, self.at + added

    def renamed(
        self, index: TokenIndex, tokens: list[int], count: int, renames: Renames, spelling: Spelling
    ) -> tuple[list[int], int]:
        """What follows if the renames go on, and how often the next of them was seen. Nothing if none applies."""
        lead = tokens[max(0, self.at - _CONTEXT) : self.at]
        # The word before the trail's place may be half written. Those before it are past renaming.
        started = re.search(LETTER + rb"*\Z", spelling.text(lead))
        assert started is not None
        text, times = renames.apply(started[0] + spelling.text(index.read(self.position, count)))
        written = started[0] + spelling.text(tokens[self.at :])
        if not times or not text.startswith(written):
            return [], 0
        return spelling.tokens_after(spelling.text(tokens[-_CONTEXT:]), text[len(written) :]), times


def _edit(source: list[int], written: list[int]) -> tuple[int, int] | None:
    """The fewest tokens to skip in each, so that both go on with the same two."""
    if len(written) < 2:
        return None
    pairs = {(source[at], source[at + 1]): at for at in range(len(source) - 2, -1, -1)}
    edits = [(pairs[pair], at) for at, pair in enumerate(pairwise(written)) if pair in pairs]
    return min(edits, key=sum, default=None)
