"""What the drafters that read the target's layers share: a cache with an entry for each of the target's cells."""

import struct
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from speculative.drafters.base import Follower, GoesOn, Guess, always
from speculative.drafters.model_guess import FEED_ROWS, DraftLimits
from speculative.errors import EvaluationError, MemoryFullError
from speculative.llama.trained import TrainedContext
from speculative.sequence import Blob, Sequence
from speculative.target import Hidden, Span

_HEADER = struct.Struct("<Q")


@dataclass
class Place:
    """The cache has entries up to `held`. A row and a token wait for each further cell of the target."""

    held: int = 0
    rows: list[Hidden] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.held + len(self.rows)


class TrainedDrafter(Follower):
    """With an `overlap` of 1, an entry also holds the token after its row, so the last row always waits."""

    # The rows that one sequence takes in a draft's pass.
    _pass_rows = 1

    def __init__(self, context: TrainedContext, limits: DraftLimits, row_width: int) -> None:
        self.n_max = limits.n_max
        self._context = context
        self._traits = context.traits
        self._limits = limits
        self._row_width = row_width
        self._places = [Place() for _ in range(context.traits.n_seq)]

    def propose_all(self, limits: Mapping[Sequence, int], goes_on: GoesOn = always) -> dict[Sequence, list[Guess]]:
        drafts: dict[Sequence, list[Guess]] = {}
        asked = sorted(filter(limits.__getitem__, limits), key=lambda sequence: sequence.id)
        most = self._traits.n_ubatch // self._pass_rows
        with suppress(MemoryFullError):
            self._feed(*(sequence.id for sequence in asked))
            for first in range(0, len(asked), most):
                together = {each: min(limits[each], self.n_max) for each in asked[first : first + most]}
                drafts |= self._draft(together, goes_on)
        for sequence in asked:
            # Even the entries that will be accepted go: they were not made from the target's features.
            self._context.trim(sequence.id, self._places[sequence.id].held)
        return {sequence: self._limits.complete(drafts.get(sequence, [])) for sequence in limits}

    def follow(self, sequence: Sequence, start: int, hidden: Hidden | None) -> None:
        place, tokens = self._places[sequence.id], sequence.tokens[start : sequence.evaluated]
        if hidden is None or (start, len(tokens)) != (place.length, len(hidden)):
            raise EvaluationError("it missed some of the target's features")
        place.rows.extend(self._rows_of(sequence.id, hidden[:, -self._context.feature_width :]))
        # An image's cells have features, but no tokens.
        place.tokens += (token if token < self._traits.n_vocab else 0 for token in tokens)
        if len(place.rows) >= FEED_ROWS:
            self._feed(sequence.id)

    def in_step(self, seq: int, length: int) -> bool:
        place = self._places[seq]
        # A cache is empty after a fault, and a window after a long trim. Both go on from any position.
        return place.length == length and self._context.length(seq) in (place.held, 0)

    def rejoin(self, sequence: Sequence) -> None:
        # The target's features are gone, so it drafts from what comes after them.
        self.trim(sequence.id, 0)
        waiting = min(self.overlap, sequence.evaluated)
        self._wait_at(sequence.id, sequence.evaluated - waiting, np.zeros((waiting, self._row_width), np.float32))

    def resumes(self, seq: int, length: int) -> bool:
        return self._places[seq].held + self.overlap <= length

    def trim(self, seq: int, length: int) -> None:
        place = self._places[seq]
        place.held = min(place.held, length)
        del place.rows[length - place.held :], place.tokens[length - place.held :]
        self._context.trim(seq, place.held)

    def save(self, seq: int, *, partial: bool) -> Blob:
        """How many rows wait, those rows, and the cache, unless trimming can bring that back."""
        self._feed(seq)
        rows = self._places[seq].rows
        has_cache = self._context.length(seq) and (self._traits.n_swa or not partial)
        cache = self._context.save(seq, partial=partial) if has_cache else b""
        return b"".join([_HEADER.pack(len(rows)), *(row.tobytes() for row in rows), cache])

    def load(self, seq: int, length: int, state: Blob, *, partial: bool) -> bool:
        (waiting,) = _HEADER.unpack_from(state)
        rows = np.frombuffer(state, np.float32, waiting * self._row_width, _HEADER.size)
        cache = memoryview(state)[_HEADER.size + rows.nbytes :]
        if cache and not self._context.load(seq, cache, partial=partial):
            return False
        self._wait_at(seq, length - waiting, rows.reshape(waiting, self._row_width).copy())
        return self.in_step(seq, length)

    def close(self) -> None:
        self._context.close()

    @abstractmethod
    def _draft(self, limits: Mapping[Sequence, int], goes_on: GoesOn) -> dict[Sequence, list[Guess]]:
        """For sequences that have been fed, and that fit one pass together."""

    def _rows_of(self, seq: int, features: Hidden) -> Hidden:
        """What the cache's entries are made from. The features last only until the target's next pass."""
        return features.copy()

    def _wait_at(self, seq: int, held: int, rows: Hidden) -> None:
        # No entry holds the token of the first row that waits.
        self._places[seq] = Place(held, list(rows), [0] * len(rows))
        self._context.trim(seq, held)

    def _feed(self, *seqs: int) -> None:
        """Store the rows that wait, in passes that the sequences share."""
        while spans := self._next_feed(seqs):
            rows = [row for span in spans for row in self._places[span.seq].rows[: len(span.tokens)]]
            self._context.store(spans, np.stack(rows), with_tokens=bool(self.overlap))
            for span in spans:
                place, count = self._places[span.seq], len(span.tokens)
                place.held += count
                del place.rows[:count], place.tokens[:count]

    def _next_feed(self, seqs: tuple[int, ...]) -> list[Span]:
        spans, room = [], self._traits.n_ubatch
        for seq in seqs:
            place = self._places[seq]
            if tokens := place.tokens[self.overlap : self.overlap + room]:
                spans.append(Span(seq, place.held, tokens, 0))
                room -= len(tokens)
        return spans
