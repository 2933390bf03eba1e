"""Divides a step's rows into passes that llama.cpp can roll back exactly."""

from dataclasses import dataclass

from speculative.policy.base import Draft
from speculative.rollback import needs_equal_lengths
from speculative.sequence import Sequence
from speculative.target import Span, Traits
from speculative.tiles import PlacedTile


@dataclass(frozen=True)
class Lane:
    """One sequence's part of a step: `known` tokens of its backlog, and a draft if that is all of it."""

    sequence: Sequence
    known: int
    draft: Draft = Draft()  # noqa: RUF009

    @property
    def rows(self) -> int:
        return self.known + len(self.draft.tokens)

    @property
    def tile(self) -> PlacedTile | None:
        """If there is one, all of the rows are its."""
        return self.sequence.tile_at(self.sequence.evaluated)

    @property
    def scored(self) -> int:
        """Rows for the sequence's scorer. They come first among the outputs."""
        unscored = self.sequence.unscored
        return max(0, min(self.sequence.evaluated + self.known, unscored.stop) - unscored.start)

    @property
    def outputs(self) -> int:
        return self.scored + (1 + len(self.draft.tokens) if self.known == self.sequence.backlog else 0)

    def span(self) -> Span:
        start = self.sequence.evaluated
        tokens = [*self.sequence.tokens[start : start + self.known], *self.draft.tokens]
        tile = self.tile
        image = tile.rows(start, self.known) if tile else None
        return Span(self.sequence.id, start, tokens, self.outputs, image, self.sequence.adapters)


def into_passes(lanes: list[Lane], traits: Traits) -> list[list[Lane]]:
    """A lane is never split. Generating sequences come first, so they get the last free cells."""
    if len(lanes) == 1:
        return [lanes]
    rectangular = needs_equal_lengths(traits)
    passes: list[list[Lane]] = []

    def order(lane: Lane) -> tuple[object, ...]:
        reading = lane.known > 1 and not lane.sequence.generating
        return reading, lane.sequence.adapters, lane.rows if rectangular else 0, lane.sequence.id

    for lane in sorted(lanes, key=order):
        if passes and _can_join(passes[-1], lane, traits):
            passes[-1].append(lane)
        else:
            passes.append([lane])
    return passes


def _can_join(lanes: list[Lane], lane: Lane, traits: Traits) -> bool:
    last = lanes[-1]
    if lane.sequence.adapters != last.sequence.adapters:
        return False
    if lane.tile or last.tile or not traits.shares_passes:
        return False
    if needs_equal_lengths(traits):
        neighbours = traits.unified or lane.sequence.id == last.sequence.id + 1
        if lane.rows != last.rows or not neighbours:
            return False
    most_rows = traits.n_ubatch if traits.n_rs_seq else traits.n_batch
    joined = [*lanes, lane]
    return sum(each.rows for each in joined) <= most_rows and sum(each.outputs for each in joined) <= traits.n_outputs
