"""Finds markers and stop strings in text that arrives in pieces."""

import re
from collections.abc import Iterable


class Finder:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = sorted(set(filter(None, words)), key=len, reverse=True)
        self._longest = max(map(len, self._words), default=0)
        self._first = re.compile("|".join({re.escape(word[0]) for word in self._words}) or "(?!)")

    def find(self, text: str) -> tuple[int, str | None]:
        """Where the first word is, and which. With none: where one may be starting at the end, or else the end."""
        if not self._first.search(text):
            return len(text), None
        found = [(index, word) for word in self._words if (index := text.find(word)) >= 0]
        if found:
            return min(found, key=lambda match: match[0])
        for match in self._first.finditer(text, max(0, len(text) - self._longest + 1)):
            tail = text[match.start() :]
            if any(word.startswith(tail) for word in self._words):
                return match.start(), None
        return len(text), None


class StopFilter:
    """Passes text on up to the first stop string, holding back only what could be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._finder = Finder(stops)
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        if self.matched:
            return ""
        text = self._held + text
        end, self.matched = self._finder.find(text)
        self._held = "" if self.matched else text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
