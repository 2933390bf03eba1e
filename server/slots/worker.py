"""One turn of the worker: admit, step, report, and relieve pressure. It has no thread of its own."""

import logging
import time
from bisect import insort
from collections.abc import Callable
from dataclasses import replace

from server.cache.store import PromptCache
from server.errors import RequestError
from server.slots import admission, report, reuse, scheduler
from server.slots.admission import Tier
from server.slots.ahead import AheadReader
from server.slots.compaction import compact_if_due
from server.slots.encodings import Encodings
from server.slots.job import Fetch, Job
from server.slots.pool import Pool
from server.slots.reuse import Found
from server.slots.slot import Slot
from server.slots.stats import Stats
from server.slots.turns import Turns
from speculative import Engine, InputError, Outcome, Work

logger = logging.getLogger(__name__)


class Worker:
    """Requests start in their turn and the oldest that runs is never preempted, so none starves."""

    def __init__(
        self,
        engine: Engine,
        pool: Pool,
        cache: PromptCache,
        on_leave: Callable[[Job], None],
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.stats = Stats()
        self._encodings = Encodings(engine, wake)
        self.ahead = AheadReader(engine, pool, cache, self.stats)
        # In the order of their turns.
        self.waiting: list[Job] = []
        # In the order of their arrival.
        self.running: list[tuple[Job, Slot]] = []
        # Whether anything has happened that could let a waiting request start.
        self.changed = False
        self._engine = engine
        self._pool = pool
        self._cache = cache
        self._caching = pool.chooser.caching
        self._on_leave = on_leave
        self._turns = Turns()
        # Whether the last step lacked room. What is freed then is for those that run, and not for a newcomer.
        self._starved = False
        # Tokens a second.
        self._prompt_rate = 1.0

    @property
    def has_jobs(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, jobs: list[Job]) -> None:
        for job in jobs:
            if not job.preempted:
                job.round = self._turns.next_round(job, self.waiting)
            insort(self.waiting, job, key=lambda job: (job.round, job.number))

    def turn(self) -> bool:
        """False if there is nothing to do until something changes."""
        if self.changed and not (self._starved and self.running):
            self.changed = False
            self._admit()
        if ready := [(job, slot) for job, slot in self.running if not self._encodings.hold_up(slot)]:
            self._step(ready)
        return bool(ready) or (self.changed and not (self._starved and self.running))

    def start(self, job: Job, slot: Slot, found: Found | None) -> None:
        """Begin in an idle slot that has been prepared. `found` is None if the cache was not asked."""
        first = job.started is None
        job.started = job.started or time.perf_counter()
        parting = found.common if found and found.common < min(found.known, len(job.prompt)) else 0
        try:
            reused = self._pool.begin(slot, job, parting)
        except Exception as error:
            self._pool.release(slot)
            self._pool.clear(slot)
            self.fail(job, error)
            return
        insort(self.running, (job, slot), key=lambda pair: pair[0].number)
        job.preempted, job.slot_id = False, slot.id
        if not first:
            logger.info("Resumed with %d of %d tokens", reused, len(job.tokens), extra=job.tag)
            return
        job.cached = reused
        self._turns.started(job)
        self.stats.started(job.usage(), found.tier if found else Tier.NONE)
        self.ahead.started(job)
        job.reuse = report.explain_reuse(job, found)
        self._tell(job, job.listener.progress, job.progress(reused))

    def cancel(self, job: Job) -> None:
        self._leave(job, "cancelled")

    def fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, InputError):
            error = RequestError(str(error))
        if not isinstance(error, RequestError):
            logger.error("Generation failed", exc_info=error, extra=job.tag)
            error = RequestError("Generation failed; the server's log has the cause.", status=500)
        if self._leave(job, "failed"):
            report_failure(job, error)

    def fail_all(self, error: RequestError) -> None:
        for job in (*self.waiting, *(job for job, _ in self.running)):
            self.fail(job, error)

    def _admit(self) -> None:
        # A request that waits for a file or for another's prompt keeps a slot free for itself.
        reserved = 0
        for job in list(self.waiting):
            pinned = self._pool.pinned(job)
            if job.cancelled or (pinned and pinned.job):
                continue
            try:
                if len(self._pool.idle) <= reserved or not self._try_start(job):
                    return
            except MemoryError as error:
                self.fail(job, error)
            reserved += job in self.waiting

    def _try_start(self, job: Job) -> bool:
        """False if there is no room for it, and then nobody may pass it."""
        ledger, running = self._engine.ledger(), self._pool.busy
        cached, offers = job.preempted or (self._caching and job.cache_prompt), [Found()]
        if cached:
            self._note_failed_read(job)
            offers = reuse.offers(job, self._pool.slots, self._cache, self._engine, ledger.room_to_restore(running))
        found = admission.choose(offers, len(job.tokens), ledger, running)
        # With no room it follows only older requests, or a stream of newer ones could keep passing it.
        leaders = [slot for other, slot in self.running if found or other.number < job.number]
        if cached and (leader := reuse.find_leader(job, leaders, found or offers[0])):
            self._pool.checkpointer.stop_at(*leader)
            return True
        if found is None:
            return False
        if found := self._fetched(job, found):
            slot = self._pool.prepare(job, found)
            self.waiting.remove(job)
            job.fetch = None
            self.start(job, slot, found if cached else None)
        return True

    def _note_failed_read(self, job: Job) -> None:
        disk, fetch = self._cache.disk, job.fetch
        if disk and fetch and fetch.saved.done() and isinstance(error := fetch.saved.result(), Exception):
            disk.read_failed(fetch.entry, error)
            job.unread.add(fetch.entry)
            job.fetch = None

    def _fetched(self, job: Job, found: Found) -> Found | None:
        """None while its file is being read."""
        disk = self._cache.disk
        if not (disk and found.file):
            return found
        if not job.fetch or job.fetch.entry is not found.file:
            others = (other.fetch for other in self.waiting if other.fetch and other.fetch.entry is found.file)
            job.fetch = next(others, None) or Fetch(found.file, disk.read(found.file))
        if not job.fetch.saved.done():
            return None
        saved = job.fetch.saved.result()
        if isinstance(saved, Exception):
            # The reader may have woken the worker before this request joined the read.
            self.changed = True
            return None
        return replace(found, saved=self._cache.entry(found.file.key, saved))

    def _step(self, ready: list[tuple[Job, Slot]]) -> None:
        running, demands = len(self.running), [slot.demand() for _, slot in ready]
        shares = scheduler.share_rows(demands, self._engine.traits.n_chunk, self._prompt_rate)
        batch = [(job, slot, rows) for (job, slot), rows in zip(ready, shares, strict=True) if rows]
        began = time.perf_counter()
        outcomes = self._engine.step([Work(slot.sequence, rows) for _, slot, rows in batch])
        now = time.perf_counter()

        if prompt_rows := sum(outcome.prompt_rows for outcome in outcomes):
            self.changed = True
            self.stats.prompt_tokens += prompt_rows
            self._time_prompt(prompt_rows, now - began)
            self._pool.checkpointer.timed_chunk(prompt_rows, now - began, self._prompt_rate)
        for (job, slot, _), outcome in zip(batch, outcomes, strict=True):
            self._report(job, slot, outcome, now)
        self._starved = any(outcome.starved for outcome in outcomes)
        if self._starved:
            self.changed = True
            # A request that has just ended may have made the room.
            if len(self.running) == running:
                self._relieve()
        elif len(self.running) == 1:
            job, slot = self.running[0]
            compact_if_due(self._engine, self._pool, self._cache, slot, job, prompt_rows)

    def _report(self, job: Job, slot: Slot, outcome: Outcome, now: float) -> None:
        listener = job.listener
        if outcome.prompt_rows and not job.emitted:
            job.read += outcome.prompt_rows
            self._tell(job, listener.progress, job.progress(min(slot.length, len(job.prompt))))
        if outcome.tokens:
            job.emitted += len(outcome.tokens)
            job.last_token = now
            if job.first_token is None:
                job.first_token = now
                self.stats.answered(job.usage())
            self._tell(job, listener.emitted, outcome.tokens, outcome.sources)
        if outcome.error:
            self.fail(job, outcome.error)
        elif outcome.finish:
            if self._leave(job, "finished"):
                try:
                    listener.finished(outcome.finish, job.usage())
                except Exception:
                    logger.exception("The reply could not be completed", extra=job.tag)
                    report_failure(job, RequestError("The reply could not be completed.", status=500))
        elif slot.job is job:
            self._pool.checkpointer.after_step(slot, self._prompt_rate)

    def _time_prompt(self, rows: int, seconds: float) -> None:
        # A short chunk is slow for each row. Were it believed, the next would be shorter still.
        rate = rows / max(seconds, 1e-6)
        if rate > self._prompt_rate or 2 * rows >= self._engine.traits.n_chunk:
            self._prompt_rate = rate

    def _relieve(self) -> None:
        """The engine has already given up drafts. Next go the idle caches, then the youngest request."""
        if self._pool.evict_oldest():
            return
        job, slot = self.running[-1]
        if len(self.running) == 1:
            self.fail(job, RuntimeError("llama.cpp has no room for a sequence that is alone in its context"))
            return
        logger.info("Preempted at %d tokens: the shared context is full", slot.length, extra=job.tag)
        self.running.pop()
        self._pool.preempt(slot, job)
        self.add([job])
        self.stats.preemptions += 1

    def _leave(self, job: Job, how: str) -> bool:
        """Returns whether its listener should be told: not if it has left before, or was cancelled."""
        slot = next((slot for each, slot in self.running if each is job), None)
        if slot:
            self.running.remove((job, slot))
            self._pool.release(slot)
            self.stats.longest_sequence = max(self.stats.longest_sequence, len(slot.sequence.tokens))
        elif job in self.waiting:
            self.waiting.remove(job)
        if job.purged and slot:
            self._pool.clear(slot)
        if job.purged:
            # It may have been preempted.
            self._cache.erase(lambda key: key.leads_to(job.key))
            self._engine.forget(job.hints.scope.__eq__)
        if job.ended:
            return False
        job.ended = self.changed = True
        job.fetch = None
        self.stats.ended(job.usage(), how)
        if job.started:
            report.log_ending(job, how)
        self._on_leave(job)
        return not job.cancelled

    def _tell(self, job: Job, method: Callable[..., None], *arguments: object) -> None:
        if job.cancelled or job.ended:
            return
        try:
            method(*arguments)
        except Exception as error:
            self.fail(job, error)


def report_failure(job: Job, error: RequestError) -> None:
    try:
        job.listener.failed(error)
    except Exception:
        logger.exception("The client could not be told of the failure", extra=job.tag)
