"""Saving, restoring and erasing state. Each runs on the worker thread, through the `SlotManager`."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

from server.cache.checkpoints import LIKELY
from server.cache.keys import Fingerprint, Key
from server.cache.store import PromptCache
from server.errors import RequestError
from server.request import Scope, is_scope_of
from server.slots.job import Job, Waiter
from server.slots.pool import Pool
from server.slots.slot import Slot
from server.slots.worker import Worker
from speculative import DraftHints, Engine, SamplingDecoder, SamplingParams, Snapshot
from speculative.internal import has_images

# The deleting of files, if there is a disk cache.
Deletion = Future[None] | None


class SlotActions:
    """To one owner, another's slot is empty."""

    def __init__(self, engine: Engine, pool: Pool, cache: PromptCache, worker: Worker, numbers: Iterator[int]) -> None:
        self._engine = engine
        self._pool = pool
        self._cache = cache
        self._worker = worker
        self._numbers = numbers

    def save(self, slot: Slot, owner: str) -> tuple[Key, Snapshot]:
        held = _conversation(slot, owner)
        if held and slot.length:
            if saved := self._pool.save(slot):
                return held, saved
            raise RequestError("There is no memory for a copy of the slot.", status=507)
        for entry in self._cache.ram:
            if entry.key == held:
                return entry.key, entry.state
        # An empty file could only replace a useful one.
        raise RequestError(f"Slot {slot.id} holds nothing to save. GET /slots shows which do.")

    def erase(self, slot: Slot, owner: str) -> tuple[int, Deletion]:
        """Returns the tokens erased."""
        held = _conversation(slot, owner)
        if held is None:
            return 0, None
        self._pool.clear(slot)
        self._engine.forget(str(held.scope).__eq__)
        # What was read ahead, and the state that it follows, are one conversation.
        twins = [key for key in self._keys() if _follows(key, held) or _follows(held, key)]
        for other in self._pool.idle:
            if other.key in twins:
                self._pool.clear(other)
        return len(held), self._cache.erase(lambda key: any(map(key.leads_to, (held, *twins))))

    def forget(self, prompt: Fingerprint) -> Deletion:
        """Erase each state that holds a prompt, and its earlier stages. A running request keeps its own."""
        self._engine.forget(str(prompt.scope).__eq__)
        held = list(filter(prompt.begins, self._keys()))
        return self._erase_all(lambda key: any(map(key.leads_to, held)))

    def purge(self, owner: str) -> Deletion:
        """Erase all of an owner's state. Its open requests go on, and theirs goes when they end."""
        for job in self._worker.waiting:
            job.purged |= job.key.scope.owner == owner
        for job, slot in self._worker.running:
            if job.key.scope.owner == owner:
                job.purged = True
                slot.purged()
        self._engine.forget(partial(is_scope_of, owner))
        return self._erase_all(lambda key: key.scope.owner == owner, owner)

    def restore(
        self, slot: Slot, scope: Scope, saved: Snapshot, reply_start: int, *, trusted: bool
    ) -> Future[None] | None:
        """If the state is not `trusted`, or is refused, its tokens are evaluated again: wait for the result."""
        length, traits = len(saved.tokens), self._engine.traits
        if length >= traits.n_ctx_seq:
            raise RequestError(f"The file has {length} tokens, and a slot's context holds {traits.n_ctx_seq}.")
        if traits.pools_cells and self._engine.ledger().promised(self._pool.busy) + length > traits.n_ctx:
            raise RequestError("Running requests leave no room to restore the file. Try again soon.", status=409)
        self._pool.evict(slot)
        if trusted and self._pool.restore_file(slot, saved, scope, reply_start):
            return None
        if has_images(saved.tokens):
            problem = "The file holds an image, and its state does not suit this server. Send the conversation again."
            raise RequestError(problem, param="filename")
        waiter = Waiter()
        decoder = SamplingDecoder(self._engine.vocabulary, SamplingParams(temperature=0), saved.tokens, 1)
        job = Job(f"restore-{slot.id}", saved.tokens, decoder, waiter, (), _NO_DRAFTS, scope, slot=slot.id)
        job.number = next(self._numbers)
        job.key = Key.of(scope, saved.tokens, reply_start)
        job.places |= {checkpoint.length: LIKELY for checkpoint in saved.checkpoints}
        self._worker.start(job, slot, None)
        return waiter.done

    def _keys(self) -> list[Key]:
        return [*self._cache.keys(), *(slot.key for slot in self._pool.idle)]

    def _erase_all(self, unwanted: Callable[[Key], bool], owner: str | None = None) -> Deletion:
        for slot in self._pool.idle:
            if (held := slot.conversation) and unwanted(held):
                self._pool.clear(slot)
        return self._cache.erase(unwanted, owner)


def _follows(key: Key, other: Key) -> bool:
    return key.follows is not None and key.follows.begins(other)


def _conversation(slot: Slot, owner: str) -> Key | None:
    held = slot.conversation
    return held if held and held.scope.owner == owner else None


# With a scope that no request has, so that no drafter passes this text on to another owner.
_NO_DRAFTS = DraftHints(scope="restored slots", enabled=False)
