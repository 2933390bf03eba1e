"""One turn of the worker: admit, step, report, and relieve pressure. It has no thread of its own."""

import logging
import time
from bisect import insort
from collections.abc import Callable
from dataclasses import replace

from server.cache.store import PromptCache
from server.errors import RequestError
from server.slots import admission, lookup, scheduler
from server.slots.admission import Tier
from server.slots.lookup import Found
from server.slots.pool import Pool
from server.slots.run import Fetch, Run, Slot
from server.slots.stats import Stats
from speculative import Engine, InputError, Outcome, Work

logger = logging.getLogger(__name__)


class Worker:
    """Requests start in the order of their arrival and the oldest is never parked, so none starves."""

    def __init__(
        self, engine: Engine, pool: Pool, cache: PromptCache, caching: bool, on_leave: Callable[[Run], None]
    ) -> None:
        self.stats = Stats()
        # Both are ordered by arrival.
        self.waiting: list[Run] = []
        self.running: list[tuple[Run, Slot]] = []
        # Whether anything has happened that could let a waiting request start.
        self.changed = False
        self._engine = engine
        self._pool = pool
        self._cache = cache
        self._caching = caching
        self._on_leave = on_leave
        # Whether the last step lacked room. What is freed then is for those that run, and not for a newcomer.
        self._starved = False
        # Tokens a second.
        self._prompt_rate = 1.0

    @property
    def has_jobs(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, runs: list[Run]) -> None:
        for run in runs:
            insort(self.waiting, run, key=lambda run: run.number)

    def turn(self) -> bool:
        """False if there is nothing to do until something changes."""
        if self.changed and not (self._starved and self.running):
            self.changed = False
            self._admit()
        if self.running:
            self._step()
        return bool(self.running) or self.changed

    def start(self, run: Run, slot: Slot, found: Found | None) -> None:
        """Begin in an idle slot that has been prepared. `found` is None if the cache was not asked."""
        first = run.started is None
        run.started = run.started or time.perf_counter()
        parting = found.common if found and found.common < min(found.known, len(run.job.prompt)) else 0
        try:
            reused = self._pool.begin(slot, run, parting)
        except Exception as error:
            self._pool.release(slot)
            self._pool.clear(slot)
            self.fail(run, error)
            return
        insort(self.running, (run, slot), key=lambda pair: pair[0].number)
        run.parked, run.slot_id = False, slot.id
        if not first:
            logger.info("Resumed with %d of %d tokens", reused, len(run.tokens), extra=run.tag)
            return
        run.cached = reused
        self.stats.started(run.usage(), found.tier if found else Tier.NONE)
        logger.info("Slot %d %s", slot.id, lookup.explain(run, found, reused), extra=run.tag)
        self._tell(run, run.job.listener.progress, run.progress(reused))

    def cancel(self, run: Run) -> None:
        self._leave(run, "cancelled")

    def fail(self, run: Run, error: Exception) -> None:
        if isinstance(error, InputError):
            error = RequestError(str(error))
        if not isinstance(error, RequestError):
            logger.error("Generation failed", exc_info=error, extra=run.tag)
            error = RequestError("Generation failed; the server's log has the cause.", status=500)
        if self._leave(run, "failed"):
            report_failure(run, error)

    def fail_all(self, error: RequestError) -> None:
        for run in (*self.waiting, *(run for run, _ in self.running)):
            self.fail(run, error)

    def _admit(self) -> None:
        # A request that waits for a file or for another's prompt keeps a slot free for itself.
        reserved = 0
        for run in list(self.waiting):
            pinned = self._pool.pinned(run)
            if run.cancelled or (pinned and pinned.run):
                continue
            try:
                if len(self._pool.idle) <= reserved or not self._try_start(run):
                    return
            except MemoryError as error:
                self.fail(run, error)
            reserved += run in self.waiting

    def _try_start(self, run: Run) -> bool:
        """False if there is no room for it, and then nobody may pass it."""
        ledger, running = self._engine.ledger(), self._pool.busy
        cached, offers = run.parked or (self._caching and run.job.cache_prompt), [Found()]
        if cached:
            self._note_failed_read(run)
            offers = lookup.offers(run, self._pool.slots, self._cache, self._engine, ledger.room_to_restore(running))
        found = admission.choose(offers, len(run.tokens), ledger, running)
        # With no room it follows only older requests, or a stream of newer ones could keep passing it.
        leaders = [slot for other, slot in self.running if found or other.number < run.number]
        if cached and (leader := lookup.find_leader(run, leaders, found or offers[0])):
            self._pool.checkpointer.stop_at(*leader)
            return True
        if found is None:
            return False
        if found := self._fetched(run, found):
            slot = self._pool.prepare(run, found)
            self.waiting.remove(run)
            run.fetch = None
            self.start(run, slot, found if cached else None)
        return True

    def _note_failed_read(self, run: Run) -> None:
        disk, fetch = self._cache.disk, run.fetch
        if disk and fetch and fetch.snapshot.done() and isinstance(error := fetch.snapshot.result(), Exception):
            disk.read_failed(fetch.entry, error)
            run.unread.add(fetch.entry)
            run.fetch = None

    def _fetched(self, run: Run, found: Found) -> Found | None:
        """None while its file is being read."""
        disk = self._cache.disk
        if not (disk and found.file):
            return found
        if not run.fetch or run.fetch.entry is not found.file:
            others = (other.fetch for other in self.waiting if other.fetch and other.fetch.entry is found.file)
            run.fetch = next(others, None) or Fetch(found.file, disk.read(found.file))
        if not run.fetch.snapshot.done():
            return None
        snapshot = run.fetch.snapshot.result()
        if isinstance(snapshot, Exception):
            # The reader may have woken the worker before this request joined the read.
            self.changed = True
            return None
        return replace(found, saved=self._cache.entry(found.file.key, snapshot))

    def _step(self) -> None:
        demands = [slot.demand() for _, slot in self.running]
        shares = scheduler.share_rows(demands, self._engine.traits.n_ubatch, self._prompt_rate)
        batch = [(run, slot, rows) for (run, slot), rows in zip(self.running, shares, strict=True) if rows]
        began = time.perf_counter()
        outcomes = self._engine.step([Work(slot.sequence, rows) for _, slot, rows in batch])
        now = time.perf_counter()

        if prompt_rows := sum(outcome.prompt_rows for outcome in outcomes):
            self.changed = True
            self.stats.prompt_tokens += prompt_rows
            self._time_prompt(prompt_rows, now - began)
        for (run, slot, _), outcome in zip(batch, outcomes, strict=True):
            self._report(run, slot, outcome, now)
        self._starved = any(outcome.starved for outcome in outcomes)
        if self._starved:
            self.changed = True
            # A request that has just ended may have made the room.
            if len(self.running) == len(shares):
                self._relieve()
        elif len(self.running) == 1:
            run, slot = self.running[0]
            self._pool.pack_if_due(slot, run, prompt_rows)

    def _report(self, run: Run, slot: Slot, outcome: Outcome, now: float) -> None:
        listener = run.job.listener
        if outcome.prompt_rows and not run.emitted:
            self._tell(run, listener.progress, run.progress(min(slot.length, len(run.job.prompt))))
        if outcome.tokens:
            run.emitted += len(outcome.tokens)
            run.last_token = now
            if run.first_token is None:
                run.first_token = now
                self.stats.answered(run.usage())
            self._tell(run, listener.emitted, outcome.tokens, outcome.sources)
        if outcome.error:
            self.fail(run, outcome.error)
        elif outcome.finish:
            if self._leave(run, "finished"):
                try:
                    listener.finished(outcome.finish, run.usage())
                except Exception:
                    logger.exception("The reply could not be completed", extra=run.tag)
                    report_failure(run, RequestError("The reply could not be completed.", status=500))
        elif slot.run is run:
            self._pool.checkpointer.after_step(slot, self._prompt_rate)

    def _time_prompt(self, rows: int, seconds: float) -> None:
        # A short chunk is slow for each row. Were it believed, the next would be shorter still.
        rate = rows / max(seconds, 1e-6)
        if rate > self._prompt_rate or 2 * rows >= self._engine.traits.n_ubatch:
            self._prompt_rate = rate

    def _relieve(self) -> None:
        """The engine has already given up drafts. Next go the idle caches, then the youngest request."""
        if self._pool.evict_oldest():
            return
        run, slot = self.running[-1]
        if len(self.running) == 1:
            self.fail(run, RuntimeError("llama.cpp has no room for a sequence that is alone in its context"))
            return
        logger.info("Parked at %d tokens: the shared context is full", slot.length, extra=run.tag)
        self.running.pop()
        self._pool.park(slot, run)
        self.add([run])
        self.stats.parkings += 1

    def _leave(self, run: Run, how: str) -> bool:
        """Returns whether its listener should be told: not if it has left before, or was cancelled."""
        slot = next((slot for each, slot in self.running if each is run), None)
        if slot:
            self.running.remove((run, slot))
            self._pool.release(slot)
            self.stats.longest_sequence = max(self.stats.longest_sequence, len(slot.sequence.tokens))
        elif run in self.waiting:
            self.waiting.remove(run)
        if run.purged and slot:
            self._pool.clear(slot)
        if run.purged:
            # It may have been parked.
            self._cache.erase(lambda key: key.leads_to(run.key))
        if run.ended:
            return False
        run.ended = self.changed = True
        run.fetch = None
        self.stats.ended(run.usage(), how)
        self._on_leave(run)
        return not run.cancelled

    def _tell(self, run: Run, method: Callable[..., None], *arguments: object) -> None:
        if run.cancelled or run.ended:
            return
        try:
            method(*arguments)
        except Exception as error:
            self.fail(run, error)


def report_failure(run: Run, error: RequestError) -> None:
    try:
        run.job.listener.failed(error)
    except Exception:
        logger.exception("The client could not be told of the failure", extra=run.tag)
