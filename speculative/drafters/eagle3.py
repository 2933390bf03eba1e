"""Drafts with EAGLE-3: one layer that guesses a token at a time.

Its entry at position p pairs token p + 1 with the target's fused features at p. In a draft, its own hidden row takes
the features' place.
"""

from collections.abc import Mapping

import numpy as np

from speculative.drafters.base import GoesOn, Guess, ModelDrafter
from speculative.drafters.materials import Materials
from speculative.drafters.model_guess import FEED_ROWS, DraftLimits, unlikely_for_all
from speculative.drafters.trained import TrainedDrafter
from speculative.llama.trained import TrainedContext
from speculative.sequence import Sequence
from speculative.target import Hidden, Span


class Eagle3Drafter(TrainedDrafter):
    name = "draft-eagle3"
    overlap = 1

    def __init__(self, context: TrainedContext, limits: DraftLimits) -> None:
        super().__init__(context, limits, context.model.hidden_width)
        context.give_hidden_rows(outputs_only=True)

    def _draft(self, limits: Mapping[Sequence, int], goes_on: GoesOn) -> dict[Sequence, list[Guess]]:
        drafts: dict[Sequence, list[Guess]] = {sequence: [] for sequence in limits}
        carried = {each: self._places[each.id].rows for each in limits}
        inputs = {each: (each.tokens[each.evaluated], rows[-1]) for each, rows in carried.items() if rows}
        unlikely = unlikely_for_all((each.tokens for each in inputs), self._traits.n_vocab)
        while inputs:
            spans = [
                Span(each.id, self._places[each.id].held + len(drafts[each]), [token], 1)
                for each, (token, _) in inputs.items()
            ]
            results = self._context.draft(spans, np.stack([row for _, row in inputs.values()]), unlikely)
            for sequence, rows in zip(list(inputs), results, strict=True):
                assert rows.hidden is not None
                del inputs[sequence]
                if guess := self._limits.guess(rows, sequence, len(drafts[sequence])):
                    drafts[sequence].append(guess)
                    if len(drafts[sequence]) < limits[sequence]:
                        inputs[sequence] = (guess.token, rows.hidden[0].copy())
            if inputs and not goes_on({each: drafts[each] for each in inputs}):
                break
        return drafts

    def _rows_of(self, seq: int, features: Hidden) -> Hidden:
        # llama.cpp sets aside room for the logits of each row that it encodes.
        step = min(FEED_ROWS, self._traits.n_ubatch)
        return np.vstack([self._context.encode(seq, features[at : at + step]) for at in range(0, len(features), step)])


def make(materials: Materials) -> ModelDrafter | None:
    trained = materials.trained(Eagle3Drafter.name)
    return Eagle3Drafter(trained.make_context(1), DraftLimits.of(materials.settings)) if trained else None
