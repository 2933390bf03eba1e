"""The library's door for models that embed texts, or rank them against a query."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from speculative.engine.embedder_loading import EmbedderParts, load_parts, only_embeds
from speculative.engine.pairs import PairFormat
from speculative.errors import InputError
from speculative.llama.embedding import Passage, Vector
from speculative.settings.embedding import EmbedderSettings

if TYPE_CHECKING:
    from speculative.engine.engine import Engine


class Embedder:
    """Any thread may call it. Passes run one at a time."""

    def __init__(self, parts: EmbedderParts) -> None:
        self.vocabulary = parts.vocabulary
        self.pooling = parts.pooling
        self.width = parts.context.width
        # The most tokens in one text, and in a pass that several share.
        self.longest = parts.sizes.longest
        self.rows = parts.sizes.rows
        self.description = parts.description
        self.facts = parts.facts
        self._parts = parts
        self._pairs = PairFormat(parts.vocabulary)
        self._lock = threading.Lock()

    @staticmethod
    def load(settings: EmbedderSettings | None = None, *, beside: "Engine | None" = None) -> "Embedder":
        """`beside` is an engine of the same model, whose weights it then shares. Raises LoadError."""
        return Embedder(load_parts(settings or EmbedderSettings(), beside.vocabulary if beside else None))

    @staticmethod
    def is_only_use(settings: EmbedderSettings) -> bool:
        """Whether the model is one that cannot write, or is asked to rank. Reads only its header."""
        return only_embeds(settings)

    def embed(self, texts: Iterable[str]) -> list[Vector]:
        """The model's vectors, not normalised. With no pooling, each has a row for each token."""
        if isinstance(texts, str):
            raise InputError("embed takes a list of texts.")
        tokens = (self.vocabulary.tokenize(text, add_special=True, parse_special=True) for text in texts)
        return self.run([Passage(own) for own in tokens])

    def rank(self, query: str, documents: Iterable[str]) -> list[float]:
        """A score for each document. A higher one answers the query better."""
        return [float(score[0]) for score in self.run(self.pairs(query, documents))]

    def pairs(
        self, query: str, documents: Iterable[str], per_document: int | None = None, in_all: int | None = None
    ) -> list[Passage]:
        """A document's end is cut off, to keep it or its whole passage within so many tokens."""
        if self.pooling != "rank":
            raise InputError("This model gives vectors, and cannot rank.")
        if per_document or in_all:
            return [self._pairs.cut_passage(query, each, per_document, in_all) for each in documents]
        return self._pairs.passages(query, list(documents))

    def cut(self, passage: Passage, most: int) -> Passage:
        """Its first tokens. A closing control token stays, since some models pool there."""
        if len(passage) <= most:
            return passage
        closing = [token for token in passage.tokens[-1:] if self.vocabulary.is_control(token)]
        return Passage([*passage.tokens[: most - len(closing)], *closing])

    def check(self, passages: Sequence[Passage]) -> None:
        """Raises InputError for the first that cannot be evaluated. llama.cpp would abort on some."""
        for index, passage in enumerate(passages):
            if not passage:
                raise InputError(f"Text {index} is empty.")
            if len(passage) > self.longest:
                size = f"it has {len(passage)} tokens, and the most is {self.longest}"
                raise InputError(f"Text {index} is too large: {size}. Split it.")
            self.vocabulary.check((min(passage.tokens), max(passage.tokens)))

    def fits(self, chosen: Sequence[Passage], passage: Passage, most_rows: float = math.inf) -> bool:
        """Whether it can share a pass with those. A long one has a pass to itself."""
        sizes = self._parts.sizes
        rows = sum(map(len, chosen)) + len(passage)
        return not chosen or (len(chosen) < sizes.texts and rows <= min(sizes.rows, most_rows))

    def run(self, passages: Sequence[Passage]) -> list[Vector]:
        """A result for each, from as many passes as it takes."""
        self.check(passages)
        waiting, results = deque(passages), []
        while waiting:
            chosen: list[Passage] = []
            while waiting and self.fits(chosen, waiting[0]):
                chosen.append(waiting.popleft())
            results += self.evaluate(chosen)
        return results

    def next_piece(self, passages: Sequence[Passage], start: int, most_rows: int) -> slice:
        """Of passages that fit one pass. It is all of them, unless one text alone can be read in pieces."""
        in_pieces = self._parts.sizes.in_pieces and len(passages) == 1
        return slice(start, start + most_rows if in_pieces and start + most_rows < len(passages[0]) else None)

    def evaluate(self, passages: Sequence[Passage], piece: slice = slice(None)) -> list[Vector]:
        """The results count after the last piece. Nothing else may be evaluated between a text's pieces."""
        with self._lock:
            self._parts.check_weights()
            return self._parts.context.evaluate(passages, piece)

    def close(self) -> None:
        with self._lock:
            self._parts.context.close()
            self._parts.on_close()

    def __enter__(self) -> "Embedder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
