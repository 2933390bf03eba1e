"""Takes the slots' checkpoints, and keeps them within their count and their bytes."""

import math
import time
from bisect import insort
from collections import deque

from server.cache.budget import MIB
from server.cache.checkpoints import LIKELY, REPLY_STRIDE, Places, affordable, align_marks, plan_marks, thin
from server.cache.index import MIN_GAIN
from server.settings.cache import CacheSettings
from server.slots.slot import Slot, if_copied
from speculative import Engine

# The shares of the time for a prompt, and for a reply, that may go on copying checkpoints.
PROMPT_SHARE = 0.02
REPLY_SHARE = 0.005
# Whatever they cost: the end of the system text, the last message, and the generation prompt.
ALWAYS_AFFORDED = 3
# A smaller copy counts as free: its time would say more of the machine's load than of the copy.
TIMED_BYTES = 4 * MIB
# With experts on the CPU, each pass of 32 rows or more sends all of them to the card, however short it is.
# Ending a pass early for a checkpoint counts as costly if that adds so many seconds, and this share of a chunk's time.
COSTLY_ROWS, COSTLY_SECONDS, COSTLY_SHARE = 32, 0.05, 0.2
_TIMED_STOPS = 5


class Checkpointer:
    def __init__(self, engine: Engine, slots: list[Slot], settings: CacheSettings, byte_limit: float) -> None:
        self._engine = engine
        self._slots = slots
        wanted = engine.traits.needs_checkpoints and settings.cache_prompt and byte_limit > 0
        self._limit = settings.ctx_checkpoints if wanted else 0
        self._min_step = settings.checkpoint_min_step
        self._byte_limit = byte_limit
        # The fastest copy so far, which a busy moment does not spoil, and by that what a checkpoint now costs.
        self._seconds_per_byte = math.inf
        self._seconds = 0.0
        self._costly_stops: deque[bool] = deque(maxlen=_TIMED_STOPS)

    @property
    def nbytes(self) -> int:
        return sum(map(_bytes, self._slots))

    def begin(self, slot: Slot, places: Places, parting: int) -> None:
        """Plan for the rest of a prompt, which was seen to part from another at `parting`."""
        checkpoints = slot.sequence.checkpoints
        plan = slot.plan
        plan.places, plan.marks = dict(places), []
        plan.length, plan.time = checkpoints[-1].length if checkpoints else 0, time.perf_counter()
        if not self._limit:
            return
        if parting:
            plan.places[parting] = LIKELY
        # This is the end of the last reply. Until now the state itself stood there, and needed no checkpoint.
        if slot.length - plan.length >= MIN_GAIN:
            self._take(slot)
        marks = plan_marks(
            plan.places,
            slot.length,
            len(slot.sequence.tokens),
            limit=self._limit,
            n_ubatch=self._engine.traits.n_ubatch,
            min_step=self._min_step,
        )
        marks = self._aligned(slot, marks)
        # A new question about the last image would otherwise encode it again.
        ends = [tile.cells.stop for tile in slot.sequence.tiles[-1:] if tile.cells.stop > slot.length]
        plan.places |= dict.fromkeys(ends, LIKELY)
        plan.marks = sorted({*ends, *(_past_tile(slot, mark) for mark in marks)})

    def stop_at(self, slot: Slot, length: int) -> None:
        """Another request waits to fork from this slot at `length`."""
        if self._engine.traits.needs_checkpoints and length not in slot.plan.marks:
            slot.plan.places[length] = LIKELY
            insort(slot.plan.marks, length)

    def after_step(self, slot: Slot, prompt_rate: float) -> None:
        """`prompt_rate` is in tokens a second."""
        if slot.plan.marks and slot.length >= slot.plan.marks[0]:
            self._take(slot)
            reading = slot.sequence.backlog / prompt_rate
            limit = max(ALWAYS_AFFORDED, affordable(self._seconds, PROMPT_SHARE * reading, len(slot.plan.marks)))
            marks = self._aligned(slot, thin(slot.plan.marks[1:], slot.plan.places, limit, floor=slot.length))
            slot.plan.marks = sorted({_past_tile(slot, mark) for mark in marks})
        elif self._limit and slot.sequence.generating and slot.length - slot.plan.length >= REPLY_STRIDE:
            # A reply that comes back as history may be split into other tokens anywhere.
            writing = time.perf_counter() - slot.plan.time
            if affordable(self._seconds, REPLY_SHARE * writing, 1):
                self._take(slot)

    def timed_chunk(self, rows: int, seconds: float, prompt_rate: float) -> None:
        """A short chunk shows what a pass costs apart from its rows, which each checkpoint adds to a prompt."""
        chunk = self._engine.traits.n_chunk
        if COSTLY_ROWS <= rows <= chunk // 2:
            extra = seconds - rows / prompt_rate
            self._costly_stops.append(extra > max(COSTLY_SECONDS, COSTLY_SHARE * chunk / prompt_rate))

    def enforce(self) -> None:
        for slot in self._slots:
            _thin(slot, self._limit)
        while self.nbytes > self._byte_limit:
            largest = max(self._slots, key=_bytes)
            _thin(largest, len(largest.sequence.checkpoints) - 1)

    def _aligned(self, slot: Slot, marks: list[int]) -> list[int]:
        if 2 * sum(self._costly_stops) < _TIMED_STOPS:
            return marks
        return align_marks(marks, slot.plan.places, slot.length, self._engine.traits.n_chunk)

    def _take(self, slot: Slot) -> None:
        if not self._limit:
            return
        began = time.perf_counter()
        checkpoint = if_copied(slot, lambda: self._engine.checkpoint(slot.sequence))
        slot.plan.time = time.perf_counter()
        # Even if thinning drops it at once, the next is not due for a whole stride.
        slot.plan.length = slot.length
        if checkpoint and checkpoint.nbytes >= TIMED_BYTES:
            self._seconds_per_byte = min(self._seconds_per_byte, (slot.plan.time - began) / checkpoint.nbytes)
            self._seconds = self._seconds_per_byte * checkpoint.nbytes
        self.enforce()


def _past_tile(slot: Slot, length: int) -> int:
    """No checkpoint can be inside one."""
    tile = slot.sequence.tile_at(length - 1)
    return tile.cells.stop if tile else length


def _bytes(slot: Slot) -> int:
    return sum(checkpoint.nbytes for checkpoint in list(slot.sequence.checkpoints))


def _thin(slot: Slot, limit: int) -> None:
    checkpoints = slot.sequence.checkpoints
    if len(checkpoints) > limit:
        # Places not yet reached will have checkpoints of their own.
        places = {place: weight for place, weight in slot.plan.places.items() if place <= slot.length}
        kept = thin([checkpoint.length for checkpoint in checkpoints], places | {slot.length: LIKELY}, limit)
        checkpoints[:] = [checkpoint for checkpoint in checkpoints if checkpoint.length in kept]
