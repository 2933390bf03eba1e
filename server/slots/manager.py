"""The slot manager's thread, and the calls that other threads make to it."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from server.cache.budget import choose_budget
from server.cache.format import remove_partial_files
from server.cache.origin import Origin
from server.cache.store import PromptCache
from server.errors import QueueFullError, RequestError, check_queue
from server.request import Scope
from server.settings.server import ServerSettings
from server.slots.actions import SlotActions
from server.slots.backups import Backups
from server.slots.job import Job
from server.slots.pool import Pool
from server.slots.slot import Slot
from server.slots.status import describe_index, describe_slot
from server.slots.worker import Worker, report_failure
from speculative import Engine

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# How long stopping may spend on the disk cache, after the requests have drained.
SAVE_SECONDS = 60.0
# A server that has had no pause for so long writes to its disk cache between steps.
OVERDUE_SECONDS = 30.0


class SlotManager:
    """Owns the engine from `start` to `stop`. Every method may be called from any thread."""

    def __init__(self, engine: Engine, settings: ServerSettings, on_death: Callable[[BaseException], None]) -> None:
        """`on_death` is called on the worker thread, after every open job has been failed."""
        self._engine = engine
        self._settings = settings
        self._on_death = on_death
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._main, name="slot-worker", daemon=True)

        # The lock guards these four.
        self._lock = threading.Lock()
        self._open: set[Job] = set()
        self._actions: list[tuple[Slot | None, Callable[[], Any], Future[Any]]] = []
        self._numbers = itertools.count()
        self._refusal: RequestError | None = None
        # When draining must end, once it has begun.
        self._deadline: float | None = None
        # When the disk cache last lacked nothing.
        self._written_at = time.monotonic()

        if settings.slot_save_path:
            remove_partial_files(settings.slot_save_path)
        budget = choose_budget(settings, engine.facts.spare_ram, engine.facts.kv_bytes / engine.traits.n_ctx)
        self.origin = Origin(engine.identity, engine.vocabulary.size)
        self._cache = PromptCache(settings, budget, self.origin, engine.traits, self._wake)
        self._pool = Pool(engine, self._cache, settings, budget)
        self._backups = Backups(self._pool, self._cache, settings, budget.bytes_per_token)
        self._worker = Worker(engine, self._pool, self._cache, self._forget, self._wake)
        self.stats = self._worker.stats
        self.actions = SlotActions(engine, self._pool, self._cache, self._worker, self._numbers)

    def start(self) -> None:
        self._thread.start()

    @property
    def has_jobs(self) -> bool:
        return bool(self._open)

    def check_room(self, jobs: int, scope: Scope) -> None:
        """Raises QueueFullError if so many more would be refused now."""
        waiting, owners = len(self._open) + jobs - len(self._pool.slots), (job.scope.owner for job in list(self._open))
        check_queue(waiting, self._settings.max_queue, scope.owner, owners)

    def submit(self, jobs: Sequence[Job], *, admitted: bool = False) -> None:
        """All or none. Raises a 503 once it has stopped, and QueueFullError unless their request was `admitted`."""
        for job in jobs:
            job.number = next(self._numbers)
        with self._lock:
            self._check_open()
            if not admitted:
                self.check_room(len(jobs), jobs[0].scope)
            self._open.update(jobs)
            self._inbox.put(partial(self._worker.add, list(jobs)))

    def read_ahead(self, job: Job) -> None:
        """Read it while there are no requests. Setting its `cancelled` withdraws it."""
        self._inbox.put(partial(self._worker.ahead.add, job))

    def cancel(self, job: Job) -> None:
        """Its slot is free once the present step ends. Harmless if the job has ended."""
        with self._lock:
            if job in self._open:
                self._open.remove(job)
                job.cancelled = True
                self._inbox.put(partial(self._worker.cancel, job))

    def when_idle(self, slot_id: int, action: Callable[[Slot], Result]) -> Future[Result]:
        """Run one of `actions` on the worker thread, as soon as the slot has no request."""
        if not 0 <= slot_id < len(self._pool.slots):
            raise RequestError(f"There is no slot {slot_id}: ids run from 0 to {len(self._pool.slots) - 1}.")
        slot = self._pool.slots[slot_id]
        return self._queue_action(slot, partial(action, slot))

    def between_steps(self, action: Callable[[], Result]) -> Future[Result]:
        """Run one of `actions` that waits for no slot."""
        return self._queue_action(None, action)

    def stop(self, timeout: float) -> None:
        """Let open jobs run for `timeout` seconds more, fail the rest, and save the cache. Blocks until done."""
        with self._lock:
            self._refusal = self._refusal or _stopping()
            self._deadline = time.monotonic() + timeout
        self._wake()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def status(self, owner: str = "") -> dict[str, Any]:
        """The slots, the queue and the cache as JSON, with no text, and no detail of another owner's slots."""
        traits, disk, waiting = self._engine.traits, self._cache.disk, list(self._worker.waiting)
        running = len(self._worker.running)
        return {
            "slots": [describe_slot(slot, owner, traits.n_ctx_seq) for slot in self._pool.slots],
            "queue": {
                "running": running,
                "waiting": max(0, len(self._open) - running),
                "parked": sum(job.preempted for job in waiting),
                "limit": self._settings.max_queue,
            },
            "cache": {
                "cells_used": min(traits.n_ctx, self._engine.ledger().used),
                "cells_total": traits.n_ctx,
                "checkpoint_bytes": self._pool.checkpointer.nbytes,
                "ram": describe_index(self._cache.ram),
                "disk": describe_index(disk.files) if disk else None,
            },
        }

    def _queue_action(self, slot: Slot | None, action: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._check_open()
            if len(self._actions) > self._settings.max_queue:
                raise QueueFullError(self._settings.max_queue)
            self._actions.append((slot, action, future))
        self._wake()
        return future

    def _check_open(self) -> None:
        if self._refusal:
            raise RequestError(self._refusal.message, status=503, code="unavailable")

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._open.discard(job)

    def _main(self) -> None:
        try:
            self._serve()
            self._worker.fail_all(_stopping())
            self._fail_open(_stopping())
            self._save_cache()
        except BaseException as error:
            logger.critical("The worker has died", exc_info=error)
            self._fail_open(RequestError("The server's worker has died.", status=500))
            self._on_death(error)
        finally:
            if self._cache.disk:
                self._cache.disk.close()

    def _serve(self) -> None:
        worker, quiet_since = self._worker, time.monotonic()
        while True:
            while not self._inbox.empty():
                self._obey(self._inbox.get())
            if self._deadline is not None:
                drained = not worker.has_jobs and self._inbox.empty()
                worker.ahead.pause()
                if drained or time.monotonic() >= self._deadline:
                    return
            if self._actions:
                worker.ahead.pause()
                self._run_actions()
            had_jobs = worker.has_jobs
            busy = worker.turn()
            if had_jobs:
                quiet_since = time.monotonic()
                if quiet_since - self._written_at > max(OVERDUE_SECONDS, self._settings.cache_write_delay):
                    self._write_next()
            if not busy:
                with suppress(Empty):
                    self._obey(self._inbox.get(timeout=self._rest(quiet_since)))

    def _obey(self, command: Callable[[], None]) -> None:
        self._worker.ahead.pause()
        command()
        self._worker.changed = True
        if self._cache.disk and self._cache.disk.busy and not self._cache.disk.settle():
            self._backups.offer_again()

    def _rest(self, quiet_since: float) -> float | None:
        """Use a pause to read ahead and to copy states. Returns how long to sleep if no command comes."""
        if self._deadline is not None:
            return max(0.0, self._deadline - time.monotonic()) if self._worker.has_jobs else 0.0
        if self._worker.has_jobs:
            return None
        # A copy cannot be interrupted, so it waits until the pause looks like a long one.
        delay = quiet_since + self._settings.cache_write_delay - time.monotonic()
        if self._worker.ahead.turn(may_copy=delay <= 0) or (delay <= 0 and self._backups.copy_next()):
            return 0.0
        disk = self._cache.disk
        if (delay := max(delay, disk.retry_at - time.monotonic() if disk else 0)) > 0:
            return min(delay, threading.TIMEOUT_MAX)
        return 0.0 if self._write_next() else None

    def _write_next(self) -> bool:
        disk = self._cache.disk
        if disk is None or disk.busy or disk.retry_at > time.monotonic():
            return False
        if not (writes := self._backups.write_next(exactly=False)):
            self._written_at = time.monotonic()
        return writes

    def _run_actions(self) -> None:
        for item in list(self._actions):
            slot, action, future = item
            preempted = (self._pool.pinned(job) for job in self._worker.waiting if job.preempted)
            if slot and (slot.job or slot in preempted) and not future.cancelled():
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except RequestError as error:
                    future.set_exception(error)
                except MemoryError:
                    future.set_exception(RequestError("There is no memory for this action.", status=507))
            with self._lock:
                self._actions.remove(item)

    def _save_cache(self) -> None:
        disk, deadline = self._cache.disk, time.monotonic() + SAVE_SECONDS
        # A pause passes over states that add only a few tokens to a file.
        self._cache.offer_again()
        while disk and (disk.busy or self._backups.write_next(exactly=True)):
            disk.settle(max(0.0, deadline - time.monotonic()))
            if time.monotonic() >= deadline:
                logger.warning("The rest of the cache is not saved: %.0f seconds have passed", SAVE_SECONDS)
                return

    def _fail_open(self, error: RequestError) -> None:
        """Touches neither the engine nor the slots, which may be broken."""
        with self._lock:
            self._refusal = error
            jobs = {*self._open, *(job for job, _ in self._worker.running)}
            actions, self._actions, self._open = self._actions, [], set()
        for job in jobs:
            if not job.cancelled:
                report_failure(job, error)
        for _, _, future in actions:
            if not future.done():
                future.set_exception(error)


def _stopping() -> RequestError:
    return RequestError("The server is stopping.", status=503, code="unavailable")
