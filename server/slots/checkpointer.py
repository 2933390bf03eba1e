"""Takes the slots' checkpoints, and keeps them within their count and their bytes."""

from bisect import insort

from server.cache.checkpoints import LIKELY, REPLY_STRIDE, plan_marks, thin
from server.cache.settings import CacheSettings
from server.cache.shelf import MIN_GAIN
from server.slots.run import Slot
from speculative import Engine


class Checkpointer:
    def __init__(self, engine: Engine, slots: list[Slot], settings: CacheSettings, byte_limit: float) -> None:
        self._engine = engine
        self._slots = slots
        wanted = engine.traits.needs_checkpoints and settings.cache_prompt and byte_limit > 0
        self._limit = settings.ctx_checkpoints if wanted else 0
        self._min_step = settings.checkpoint_min_step
        self._byte_limit = byte_limit

    @property
    def nbytes(self) -> int:
        return sum(map(_bytes, self._slots))

    def begin(self, slot: Slot, parting: int) -> None:
        """Plan for the rest of a prompt, which was seen to part from another at `parting`."""
        slot.marks, slot.next_reply_mark = [], 0
        if not self._limit:
            return
        if parting:
            slot.places[parting] = LIKELY
        # This is the end of the last reply. Until now the state itself stood there, and needed no checkpoint.
        if _since_checkpoint(slot) >= MIN_GAIN:
            self._take(slot)
        slot.marks = plan_marks(
            slot.places,
            slot.length,
            len(slot.sequence.tokens),
            limit=self._limit,
            n_ubatch=self._engine.traits.n_ubatch,
            min_step=self._min_step,
        )

    def stop_at(self, slot: Slot, length: int) -> None:
        """Another request waits to fork from this slot at `length`."""
        if self._engine.traits.needs_checkpoints and length not in slot.marks:
            slot.places[length] = LIKELY
            insort(slot.marks, length)

    def after_step(self, slot: Slot) -> None:
        if slot.marks and slot.length >= slot.marks[0]:
            del slot.marks[0]
            self._take(slot)
        elif self._limit and slot.sequence.generating and slot.length >= slot.next_reply_mark:
            # A reply that comes back as history may be split into other tokens anywhere.
            if _since_checkpoint(slot) >= REPLY_STRIDE:
                self._take(slot)
            slot.next_reply_mark = slot.length + REPLY_STRIDE - _since_checkpoint(slot) % REPLY_STRIDE

    def enforce(self) -> None:
        for slot in self._slots:
            _thin(slot, self._limit)
        while self.nbytes > self._byte_limit:
            largest = max(self._slots, key=_bytes)
            _thin(largest, len(largest.sequence.checkpoints) - 1)

    def _take(self, slot: Slot) -> None:
        if self._limit:
            self._engine.checkpoint(slot.sequence)
            self.enforce()


def _bytes(slot: Slot) -> int:
    return sum(checkpoint.nbytes for checkpoint in list(slot.sequence.checkpoints))


def _since_checkpoint(slot: Slot) -> int:
    checkpoints = slot.sequence.checkpoints
    return slot.length - (checkpoints[-1].length if checkpoints else 0)


def _thin(slot: Slot, limit: int) -> None:
    checkpoints = slot.sequence.checkpoints
    if len(checkpoints) > limit:
        # Places not yet reached will have checkpoints of their own.
        places = {place: weight for place, weight in slot.places.items() if place <= slot.length}
        kept = thin([checkpoint.length for checkpoint in checkpoints], places | {slot.length: LIKELY}, limit)
        checkpoints[:] = [checkpoint for checkpoint in checkpoints if checkpoint.length in kept]
