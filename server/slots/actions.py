"""Saving, restoring and erasing one slot. Each runs on the worker thread, through `SlotManager.when_idle`."""

from collections.abc import Iterator
from concurrent.futures import Future

from server.cache.checkpoints import LIKELY
from server.cache.keys import Scope
from server.cache.store import PromptCache
from server.errors import RequestError
from server.events import Progress, Usage
from server.slots.job import Job
from server.slots.pool import Pool
from server.slots.run import Run, Slot
from server.slots.worker import Worker
from speculative import DraftHints, Engine, SamplingDecoder, SamplingParams, Snapshot


class SlotActions:
    """`owner` is a digest, as in a scope. To one owner, another's slot is empty."""

    def __init__(self, engine: Engine, pool: Pool, cache: PromptCache, worker: Worker, numbers: Iterator[int]) -> None:
        self._engine = engine
        self._pool = pool
        self._cache = cache
        self._worker = worker
        self._numbers = numbers

    def save(self, slot: Slot, owner: str) -> tuple[Scope, Snapshot]:
        if not slot.length or slot.key.scope.owner != owner:
            # An empty file could only replace a useful one.
            raise RequestError(f"Slot {slot.id} holds nothing to save. GET /slots shows which do.")
        snapshot = self._pool.save(slot)
        if snapshot is None:
            raise RequestError("There is no memory for a copy of the slot.", status=507)
        return slot.key.scope, snapshot

    def erase(self, slot: Slot, owner: str) -> int:
        """Returns the tokens erased."""
        length = slot.length if slot.key.scope.owner == owner else 0
        if length:
            self._cache.erase(slot.key)
            self._pool.clear(slot)
        return length

    def restore(self, slot: Slot, scope: Scope, snapshot: Snapshot, *, trusted: bool) -> Future[None] | None:
        """If the state is not `trusted`, or is refused, its tokens are evaluated again: wait for the result."""
        length, traits = len(snapshot.tokens), self._engine.traits
        if length >= traits.n_ctx_seq:
            raise RequestError(f"The file has {length} tokens, and a slot's context holds {traits.n_ctx_seq}.")
        in_use = sum(len(busy.sequence.tokens) for _, busy in self._worker.running)
        if traits.unified and in_use + length > traits.n_ctx:
            raise RequestError("Running requests leave no room to restore the file. Try again soon.", status=409)
        self._pool.evict(slot)
        if trusted and self._pool.with_room(lambda: self._engine.restore(slot.sequence, snapshot)):
            self._pool.holds(slot, scope)
            self._pool.checkpointer.enforce()
            return None
        waiter = _Waiter()
        decoder = SamplingDecoder(self._engine.vocabulary, SamplingParams(temperature=0), snapshot.tokens, 1)
        job = Job(f"restore-{slot.id}", snapshot.tokens, decoder, waiter, hints=_NO_DRAFTS)
        run = Run(job, next(self._numbers), scope)
        run.places |= {checkpoint.length: LIKELY for checkpoint in snapshot.checkpoints}
        self._worker.start(run, slot, None)
        return waiter.done


# With a scope that no request has, so that no drafter passes this text on to another owner.
_NO_DRAFTS = DraftHints(scope="restored slots", enabled=False)


class _Waiter:
    """A listener that cares only for the end."""

    def __init__(self) -> None:
        self.done: Future[None] = Future()
        # Nobody can cancel it now, so setting its result cannot fail.
        self.done.set_running_or_notify_cancel()

    def progress(self, progress: Progress) -> None:
        pass

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        pass

    def finished(self, reason: str, usage: Usage) -> None:
        self.done.set_result(None)

    def failed(self, error: RequestError) -> None:
        self.done.set_exception(error)
