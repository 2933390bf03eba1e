"""Drafts with DFlash: one pass over the newest token and a row of masks guesses a whole block.

Its cache holds nothing but the target's features, each at its own position.
"""

from collections.abc import Iterator, Mapping
from itertools import islice, takewhile

from speculative.drafters.base import GoesOn, Guess, ModelDrafter
from speculative.drafters.materials import Materials, Trained
from speculative.drafters.model_guess import DraftLimits, Leaders, unlikely_for_all
from speculative.drafters.trained import TrainedDrafter
from speculative.errors import LoadError
from speculative.sequence import Sequence
from speculative.settings.speculation import SpeculationSettings
from speculative.target import Rows, Span

_USUAL_BLOCK = 16


class DFlashDrafter(TrainedDrafter):
    name = "draft-dflash"
    drafts_blocks = True
    # The first row of a block that holds a guess, and whether guesses are read from logits.
    _first_guess = 1
    _reads_logits = True

    def __init__(self, trained: Trained, settings: SpeculationSettings) -> None:
        block = int(trained.model.metadata.get("dflash.block_size", _USUAL_BLOCK))
        # Rows see each other, so the block keeps its length whatever is asked of it.
        self._pass_rows = min(block, settings.longest_block + self._first_guess, trained.n_ubatch)
        if (n_max := self._pass_rows - self._first_guess) < 1:
            raise LoadError(f"{self.name} needs a block and a micro-batch (-ub) of at least 2 tokens.")
        context = trained.make_context(self._pass_rows if self._reads_logits else 0)
        if (mask := context.mask_token) is None:
            raise LoadError(f"The draft model {trained.model.path.name} names no mask token. Convert it again.")
        self._masks = [mask] * (self._pass_rows - 1)
        limits = DraftLimits(n_max, min(settings.spec_draft_n_min, n_max), settings.spec_draft_p_min)
        super().__init__(context, limits, context.feature_width)

    def _draft(self, limits: Mapping[Sequence, int], goes_on: GoesOn) -> dict[Sequence, list[Guess]]:
        outputs = self._pass_rows if self._reads_logits else 0
        spans = [Span(each.id, each.evaluated, [each.tokens[each.evaluated], *self._masks], outputs) for each in limits]
        unlikely = unlikely_for_all((each.tokens for each in limits), self._traits.n_vocab)
        results = self._context.draft(spans, None, unlikely)
        drafts = {}
        for (sequence, limit), rows in zip(limits.items(), results, strict=True):
            guesses = (self._limits.graded(*choice) for choice in islice(self._choices(rows), limit))
            drafts[sequence] = [guess for guess in takewhile(bool, guesses) if guess]
        return drafts

    def _choices(self, rows: Rows) -> Iterator[tuple[int, float]]:
        """Each guessed token of a block, and the drafter's confidence in it."""
        return (Leaders.of(rows, row).best() for row in range(self._first_guess, self._pass_rows))


def make(materials: Materials) -> ModelDrafter | None:
    trained = materials.trained(DFlashDrafter.name)
    return DFlashDrafter(trained, materials.settings) if trained else None
