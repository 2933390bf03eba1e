"""Reads the start of prompts that have yet to come, in short passes, while no request wants the model."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from server.cache.index import MIN_GAIN
from server.cache.keys import Fingerprint, Key
from server.cache.store import PromptCache
from server.slots import admission, reuse
from server.slots.job import Job, Waiter
from server.slots.pace import Pace
from server.slots.pool import Pool
from server.slots.slot import Slot
from server.slots.stats import Stats
from speculative import DraftHints, Engine, Image, InputError, Work
from speculative.internal import EvaluationError, Logits

logger = logging.getLogger(__name__)

# How many conversations may wait to be read ahead, or for the request that uses what was read.
CONVERSATIONS = 16


class _NoReply:
    """The decoder of a prompt whose last token is never evaluated."""

    def pick(self, logits: Logits) -> int:
        raise RuntimeError("A prompt that is read ahead has no reply.")

    def accept(self, token: int) -> str:
        return "length"

    def remaining(self) -> int:
        return 0

    def forced(self) -> list[int]:
        return []

    def allowed(self, draft: Sequence[int]) -> int:
        return 0


def ahead_job(
    request_id: str,
    tokens: tuple[int, ...],
    boundaries: tuple[int, ...],
    follows: Fingerprint,
    images: tuple[Image, ...],
) -> Job:
    """All but the last token are read, so nothing is sampled. `follows` is the prompt that was last answered."""
    job = Job(request_id, tokens, _NoReply(), Waiter(), boundaries, DraftHints(enabled=False), follows.scope)
    job.images = images
    job.key = replace(job.key, reply_start=max(boundaries, default=0), follows=follows)
    return job


class AheadReader:
    """Belongs to the worker thread, which calls `pause` before it does anything else with the slots."""

    def __init__(self, engine: Engine, pool: Pool, cache: PromptCache, stats: Stats) -> None:
        self._engine = engine
        self._pool = pool
        self._cache = cache
        self._stats = stats
        # The newest first.
        self._waiting: deque[Job] = deque(maxlen=CONVERSATIONS)
        self._slot: Slot | None = None
        self._pace = Pace(engine.traits.n_ubatch)
        # The positions that each job has read, until a request uses them.
        self._unused: deque[tuple[Key, range]] = deque(maxlen=CONVERSATIONS)

    def add(self, job: Job) -> None:
        self._waiting.appendleft(job)

    def turn(self, *, may_copy: bool) -> bool:
        """Run one pass. False if nothing can be read now. A whole state is loaded or forked only if `may_copy`."""
        try:
            slot = self._slot or self._start(may_copy)
        except (MemoryError, EvaluationError, InputError) as error:
            logger.warning("Reading ahead failed: %r", error)
            self._waiting.clear()
            if slot := self._slot:
                self._slot = None
                self._pool.release(slot)
                self._pool.clear(slot)
            return False
        if slot is None or slot.job is None:
            return False
        job = slot.job
        if job.cancelled or not self._read(slot, job):
            self.pause()
            self._waiting.remove(job)
        return True

    def pause(self) -> None:
        """Leave the slot idle, with what has been read in it. The job goes on from there at a later turn."""
        slot, self._slot = self._slot, None
        if slot and (job := slot.job):
            self._pool.release(slot)
            self._unused.append((job.key, range(job.cached, slot.length)))
            logger.info("Slot %d read %d tokens ahead", slot.id, max(0, slot.length - job.cached), extra=job.tag)

    def started(self, request: Job) -> None:
        """Count what a request has reused of the tokens that were read ahead."""
        for key, read in list(self._unused):
            if used := range(read.start, min(read.stop, request.cached, key.common(request.key))):
                self._stats.ahead_tokens_used += len(used)
                self._unused.remove((key, read))

    def _start(self, may_copy: bool) -> Slot | None:
        if not self._waiting:
            return None
        for job in list(self._waiting):
            held = (*(slot.key for slot in self._pool.slots), *self._cache.keys(job.key))
            offers = reuse.offers(job, self._pool.slots, self._cache, self._engine, self._engine.traits.n_ctx_seq)
            found = admission.choose((each for each in offers if not each.file), 0, self._engine.ledger(), ())
            # A conversation that has left the cache may have been erased, and must not come back.
            cached = job.key.follows and any(map(job.key.follows.begins, held))
            if job.cancelled or not (cached and found) or len(job.tokens) - found.reach <= MIN_GAIN:
                self._waiting.remove(job)
            elif self._pool.chooser.has_way(job, found, self._engine.ledger(), may_copy=may_copy):
                self._slot = self._pool.prepare(job, found)
                job.cached = self._pool.begin(self._slot, job)
                return self._slot
        return None

    def _read(self, slot: Slot, job: Job) -> bool:
        """False once there is no more to read."""
        # An encoding cannot be interrupted, so a request that came meanwhile would have to wait for all of it.
        if slot.sequence.tile_at(slot.length):
            return False
        demand = slot.demand()
        rows = min(self._pace.rows, demand.until_stop, demand.backlog - 1)
        began = time.perf_counter()
        [outcome] = self._engine.step([Work(slot.sequence, rows)])
        seconds = max(time.perf_counter() - began, 1e-6)
        self._stats.ahead_tokens += outcome.prompt_rows
        if outcome.error:
            logger.warning("Reading ahead failed: %s", outcome.error, extra=job.tag)
        if outcome.error or outcome.starved:
            return False
        self._pace.timed(outcome.prompt_rows, seconds)
        self._pool.checkpointer.after_step(slot, outcome.prompt_rows / seconds)
        return slot.sequence.backlog > 1
