"""Drafts with a multi-token-prediction head: inside the target's file (Qwen3.5), or an assistant (Gemma 4).

The head's entry at position p pairs token p with the target's hidden row p - 1. So the last row is carried from one
pass to the next, and travels with every checkpoint. An assistant reads the target's cache and has only that row.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from speculative.drafters.base import Follower, GoesOn, Guess, ModelDrafter, always
from speculative.drafters.materials import Materials
from speculative.drafters.model_guess import FEED_ROWS, DraftLimits, unlikely_for_all
from speculative.errors import EvaluationError, LoadError, MemoryFullError
from speculative.llama.context import Context
from speculative.llama.model import Model
from speculative.sequence import Blob, Sequence
from speculative.target import Hidden, Rows, Span

log = logging.getLogger(__name__)


def check_head(target: Model, head: Model) -> None:
    """llama.cpp crashes on a head that was made for another model."""
    made_for = (head.architecture.removesuffix("-assistant"), head.hidden_width, head.n_vocab)
    if made_for != (target.architecture, target.hidden_width, target.n_vocab):
        raise LoadError(f"The MTP head in {head.path.name} was not made for the model {target.path.name}.")


# A token, and the hidden row before it.
Entry = tuple[int, Hidden]


class MtpDrafter(Follower):
    name = "draft-mtp"

    def __init__(self, head: Context, limits: DraftLimits) -> None:
        self._chain = 1 if head.shares_cache else head.model.n_heads_chained
        self.n_max = min(limits.n_max, self._chain) if self._chain > 1 else limits.n_max
        # Trimming loses the carried row. A head keeps one entry more than the target, whose next pass gives it back.
        self.overlap = 0 if head.shares_cache else 1
        self._head = head
        self._limits = limits
        self._first_row = np.zeros((1, head.model.hidden_width), np.float32)
        self._lengths = [0] * head.traits.n_seq
        self._carried: list[Hidden | None] = [self._first_row] * head.traits.n_seq
        # Entries that the head has yet to evaluate.
        self._waiting: list[list[Entry]] = [[] for _ in range(head.traits.n_seq)]

    def propose_all(self, limits: Mapping[Sequence, int], goes_on: GoesOn = always) -> dict[Sequence, list[Guess]]:
        drafts: dict[Sequence, list[Guess]] = {sequence: [] for sequence in limits}
        # What the next pass takes of each sequence that is still drafting.
        inputs = {
            sequence: [(sequence.tokens[sequence.evaluated], carried[0])]
            for sequence in sorted(limits, key=lambda sequence: sequence.id)
            if (carried := self._carried[sequence.id]) is not None and limits[sequence]
        }
        unlikely = unlikely_for_all((each.tokens for each in inputs), self._head.traits.n_vocab)
        with suppress(MemoryFullError):
            # Not within the first draft pass: beside rows that are no outputs, many heads give the wrong hidden row.
            self._feed(*(sequence.id for sequence in inputs))
            for ahead in range(self.n_max):
                for sequence, rows in self._draft_pass(inputs, ahead, unlikely):
                    entries = inputs.pop(sequence)
                    if guess := self._limits.guess(rows, sequence, ahead):
                        drafts[sequence].append(guess)
                    if guess and ahead + 1 < limits[sequence] and rows.hidden is not None:
                        # Each head of a chain has its own layer of the cache, and so must see the whole draft.
                        inputs[sequence] = [*(entries if self._chain > 1 else ()), (guess.token, rows.hidden[0].copy())]
                if not inputs or not goes_on({each: drafts[each] for each in inputs}):
                    break
        for sequence in limits:
            # Even the entries that will be accepted go: they were made from the head's rows, not the target's.
            self._trim_head(sequence.id, self._entries(sequence.id))
        return {sequence: self._limits.complete(guesses) for sequence, guesses in drafts.items()}

    def follow(self, sequence: Sequence, start: int, hidden: Hidden | None) -> None:
        seq, tokens = sequence.id, sequence.tokens[start : sequence.evaluated]
        if hidden is None or start != self._lengths[seq]:
            raise EvaluationError("it missed some of the target's hidden rows")
        # A trained drafter's features may follow in each row.
        rows, carried = hidden[:, : self._head.model.hidden_width].copy(), self._carried[seq]
        # A chain's heads each go over the same cells, and none can go back into a tile. They leave it out.
        tile = sequence.tile_at(start) if self._chain == 1 and not self._head.shares_cache else None
        if tile and carried is not None:
            self._feed(seq)
            span = Span(seq, start, tokens, 0, tile.rows(start, len(tokens)))
            self._head.evaluate([span], np.concatenate([carried, rows[:-1]]))
        elif not self._head.shares_cache:
            first = [] if carried is None else [(tokens[0], carried[0])]
            self._waiting[seq] += [*first, *zip(tokens[1:], rows, strict=False)]
        self._lengths[seq], self._carried[seq] = start + len(tokens), rows[-1:].copy() if len(rows) else None
        if len(self._waiting[seq]) >= FEED_ROWS:
            self._feed(seq)

    def in_step(self, seq: int, length: int) -> bool:
        complete = self._head.shares_cache or self._head.length(seq) + len(self._waiting[seq]) == self._entries(seq)
        return complete and self._lengths[seq] == length

    def rejoin(self, sequence: Sequence) -> None:
        # The target's rows are gone, and to evaluate the tokens again would cost more than drafts could win back.
        seq, blank = sequence.id, self._first_row[0]
        self.trim(seq, 0)
        self._lengths[seq] = sequence.evaluated
        if not self._head.shares_cache:
            self._waiting[seq] = [(token, blank) for token in sequence.tokens[: sequence.evaluated]]

    def resumes(self, seq: int, length: int) -> bool:
        return self._lengths[seq] == length and self._carried[seq] is not None

    def trim(self, seq: int, length: int) -> None:
        self._stand_at(seq, length, None if length else self._first_row)

    def save(self, seq: int, *, partial: bool) -> Blob:
        """A byte that says whether a row is carried, the row, and in a snapshot the head's cache."""
        self._feed(seq)
        carried = self._carried[seq]
        row = self._first_row if carried is None else carried
        cache = b"" if partial or self._head.shares_cache else self._head.save(seq, partial=False)
        return b"".join([bytes([carried is not None]), row.tobytes(), cache])

    def load(self, seq: int, length: int, state: Blob, *, partial: bool) -> bool:
        view, row_end = memoryview(state), 1 + self._first_row.nbytes
        has_cache = not partial and not self._head.shares_cache
        if len(view) < row_end or (has_cache and not self._head.load(seq, view[row_end:], partial=False)):
            return False
        row = np.frombuffer(view[1:row_end], np.float32).reshape(1, -1).copy()
        self._stand_at(seq, length, row if view[0] else None)
        return self.in_step(seq, length)

    def close(self) -> None:
        self._head.close()

    def _entries(self, seq: int) -> int:
        return self._lengths[seq] + (self._carried[seq] is None)

    def _stand_at(self, seq: int, length: int, carried: Hidden | None) -> None:
        self._lengths[seq], self._carried[seq] = length, carried
        self._trim_head(seq, self._entries(seq))
        del self._waiting[seq][max(0, self._entries(seq) - self._head.length(seq)) :]

    def _draft_pass(
        self, inputs: Mapping[Sequence, list[Entry]], ahead: int, unlikely: range
    ) -> list[tuple[Sequence, Rows]]:
        if not inputs:
            return []
        if self._chain > 1:
            self._head.use_head(ahead)
            for sequence in inputs:
                self._trim_head(sequence.id, sequence.evaluated)
        results = self._evaluate({sequence.id: own for sequence, own in inputs.items()}, 1, unlikely)
        return list(zip(inputs, results, strict=True))

    def _feed(self, *seqs: int) -> None:
        rows = self._head.traits.n_batch // max(1, len(seqs))
        while entries := {seq: self._waiting[seq][:rows] for seq in seqs if self._waiting[seq]}:
            starts = {seq: self._head.length(seq) for seq in entries}
            for index in range(self._chain):
                self._head.use_head(index)
                for seq, start in starts.items():
                    self._head.trim(seq, start)
                self._evaluate(entries, 0)
            for seq in entries:
                del self._waiting[seq][:rows]

    def _evaluate(self, entries: Mapping[int, list[Entry]], outputs: int, unlikely: range = range(0)) -> list[Rows]:
        # An assistant stores nothing, so all of its guesses stand at the target's length.
        spans = [
            Span(seq, self._head.length(seq), [token for token, _ in own], outputs) for seq, own in entries.items()
        ]
        return self._head.evaluate(spans, np.stack([row for own in entries.values() for _, row in own]), unlikely)

    def _trim_head(self, seq: int, entries: int) -> None:
        if not self._head.shares_cache:
            self._head.trim(seq, entries)


def make(materials: Materials) -> ModelDrafter | None:
    models, asked = materials.models, materials.settings.wants(MtpDrafter.name)
    assert models
    target = models.target
    if not models.head:
        if asked:
            raise LoadError(
                f"--spec-type draft-mtp needs an MTP head or an assistant (-md): {target.model.path.name} has no head."
            )
        return None
    check_head(target.model, models.head)
    try:
        return MtpDrafter(models.make_context(models.head, target), DraftLimits.of(materials.settings))
    except LoadError as error:
        # Some files have a head for which llama.cpp has no graph.
        if asked or models.head is not target.model:
            raise
        log.warning("Not using the model's MTP head. %s", error)
        return None
