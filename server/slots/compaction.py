"""Moves a lone request to the lowest cells of a shared cache.

With ggml's attention, on a CPU or on CUDA, a pass pays for every cell up to the highest in use, whoever holds it.
"""

from server.cache.store import PromptCache
from server.slots.job import Job
from server.slots.pool import Pool
from server.slots.slot import Slot, if_copied
from speculative import Engine

# Copying a cell out and in again costs about as much as so many passes pay for it.
PASSES_PER_COPY = 40
# A pass counts once more for each so many prompt rows.
ROWS_PER_PASS = 8
MIN_DEAD_CELLS = 256


def compact_if_due(engine: Engine, pool: Pool, cache: PromptCache, slot: Slot, job: Job, prompt_rows: int) -> None:
    """Call after each step of the only running request. It moves once the dead cells have cost as much as that does."""
    waste, sequence = slot.waste, slot.sequence
    if waste.cells < MIN_DEAD_CELLS or not pool.chooser.clears_idle or sequence.tile_at(slot.length):
        return
    waste.paid += waste.cells * (1 + prompt_rows // ROWS_PER_PASS)
    if waste.paid < PASSES_PER_COPY * sum(each.length for each in pool.slots):
        return
    waste.cells = waste.paid = 0
    if not cache.may_fit_in_ram(slot.length) or any(other.claimed for other in pool.idle):
        return
    for other in pool.idle:
        if pool.chooser.loss(other) and not pool.keep(other):
            # Its cells stay, and if they are shared there may be no room for a copy beside them.
            return
        pool.clear(other, to_make_room=True)
    tokens = list(sequence.tokens)
    if saved := pool.save(slot):
        job.add_counts(sequence.counts)
        # If this fails, the tokens are evaluated again.
        if_copied(slot, lambda: engine.restore(sequence, saved))
        engine.begin(sequence, tokens, job.decoder, job.hints, job.scorer, job.images, job.scope.adapters)
