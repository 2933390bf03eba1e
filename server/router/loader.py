"""Decides which models are in memory.

Models load one at a time, in the order in which they were asked for. A request holds its model from before the load to
its last byte, and a model that is held never leaves to make room. If all are held, one takes no new requests until it
is idle, so no model starves.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from server.errors import RequestError, check_queue
from server.router.calls import ChildGoneError, ask
from server.router.memory import Need
from server.router.model import WATCHED_PATHS, Model
from server.router.process import Child
from server.service.threads import shutting_down
from speculative.internal import host_memory

logger = logging.getLogger(__name__)

# For a load that a signal ends. A model that refuses to load is not tried again unasked.
_TRIES = 3
_SEE_THE_LOG = "The server's log has the cause."
_LONGEST_WAIT = 3600.0


class Loader:
    """Only the event loop uses it."""

    def __init__(self, most: int, on_status: Callable[[Model], None]) -> None:
        """`most` is 0 for no limit. `on_status` is called when a model's status may have changed."""
        self._most = most
        self._on_status = on_status
        self._queue: dict[Model, None] = {}
        self._resident: dict[Model, Child] = {}
        self._sleepers: dict[Model, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._stopping = False
        # What was free when no model was loaded. The system counts mapped weights as free, so it cannot be asked later.
        self._host_bytes = 0

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        self._stopping = True
        self._task.cancel()
        children = list(self._resident.values())
        for model in [*self._queue, *self._resident]:
            self.unload(model, shutting_down())
        for child in children:
            await child.exited.wait()

    @asynccontextmanager
    async def holding(self, model: Model, owner: str) -> AsyncIterator[Child]:
        """Raises RequestError if the model cannot be loaded."""
        if model.open and model.child:
            model.holders += 1
            child = model.child
        else:
            child = await self._wait_for(model, owner)
        try:
            yield child
        finally:
            self._release(model)

    def request(self, model: Model) -> None:
        """Load it, with no request to wait for that."""
        if not model.running:
            self._enqueue(model)
            model.requested = True
            self._on_status(model)

    def unload(self, model: Model, refusal: RequestError | None = None) -> None:
        """With a `refusal` for the requests that wait, it stays unloaded. Without, they load it again."""
        if refusal:
            self._refuse(model, refusal)
        model.asleep = None
        self._dismiss(model)

    def keep_alive(self, model: Model, seconds: float) -> None:
        model.keep_alive = seconds
        self._changed.set()

    async def _wait_for(self, model: Model, owner: str) -> Child:
        check_queue(len(model.waiting), model.entry.settings.max_queue, owner, model.waiting.values())
        self._enqueue(model)
        ticket: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        model.waiting[ticket] = owner
        self._on_status(model)
        try:
            return await ticket
        except asyncio.CancelledError:
            if not ticket.cancelled() and not ticket.exception():
                self._release(model)
            model.waiting.pop(ticket, None)
            self._changed.set()
            self._on_status(model)
            raise

    def _enqueue(self, model: Model) -> None:
        if self._stopping:
            raise shutting_down()
        self._queue.setdefault(model)
        self._changed.set()

    def _release(self, model: Model) -> None:
        model.holders -= 1
        model.last_used = time.monotonic()
        self._changed.set()

    def _tickets(self, model: Model) -> list[asyncio.Future[Child]]:
        """Ends the wait for a model."""
        tickets = [ticket for ticket in model.waiting if not ticket.cancelled()]
        model.waiting, model.requested = {}, False
        self._queue.pop(model, None)
        self._changed.set()
        self._on_status(model)
        return tickets

    def _open(self, model: Model, child: Child) -> None:
        model.open = True
        for ticket in self._tickets(model):
            model.holders += 1
            ticket.set_result(child)

    def _refuse(self, model: Model, error: RequestError) -> None:
        for ticket in self._tickets(model):
            ticket.set_exception(RequestError(error.message, status=error.status, code=error.code))

    def _dismiss(self, model: Model) -> None:
        model.open = False
        if model.child:
            model.child.stop()
        self._on_status(model)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _run(self) -> None:
        while True:
            while not self._queue:
                await self._next_change()
            model = next(iter(self._queue))
            try:
                await self._bring(model)
            except Exception:
                logger.exception("%s could not be started", model.name)
                self._dismiss(model)
            message = f"The model {model.name} could not be loaded. {model.cause or _SEE_THE_LOG}"
            self._refuse(model, RequestError(message, status=500, code="model_failed"))

    async def _bring(self, model: Model) -> None:
        """Whoever still waits afterwards has waited in vain."""
        killed = 0
        while model.wanted and killed < _TRIES:
            if model.child:
                await model.child.exited.wait()
                continue
            if not self._resident:
                self._host_bytes = host_memory()[0]
            child = Child(model.entries, model.responses, partial(self._exited, model))
            model.child = self._resident[model] = child
            model.exit_code, model.cause = None, ""
            logger.info("Loading %s in process %d", model.name, child.pid)
            try:
                await self._load(model, child)
            except ChildGoneError:
                if not child.stopping:
                    killed += 1 if (child.exit_code or 0) < 0 else _TRIES

    async def _load(self, model: Model, child: Child) -> None:
        # It starts before any model leaves, so a missing or damaged file costs no other its place.
        await child.introduce()
        while (others := self._in_the_way(model, await child.measure())) and model.wanted:
            await self._remove_one(others, model)
        if not model.wanted:
            self._dismiss(model)
            return
        await child.load(model.scales)
        model.card, model.asleep, model.last_used = child.card or {}, None, time.monotonic()
        model.loads += 1
        self._open(model, child)
        self._sleepers[model] = asyncio.create_task(self._sleep_when_idle(model, child))

    def _in_the_way(self, model: Model, need: Need) -> list[Model]:
        """The models of which one must leave."""
        others = {other: child for other, child in self._resident.items() if other is not model}
        movable = [other for other in others if not other.pinned]
        if not model.pinned and 0 < self._most <= len(movable):
            return movable
        unplanned = self._host_bytes - sum(child.host_bytes for child in others.values())
        lacking = need.lacks(min(unplanned, host_memory()[0]))
        return [other for other in movable if others[other].places & lacking]

    async def _remove_one(self, others: list[Model], newcomer: Model) -> None:
        """Returns when one has exited, or when the newcomer no longer needs that."""
        closed = None
        while newcomer.wanted and all(each.child for each in (newcomer, *others)):
            if all(other.running for other in others):
                first = min(others, key=lambda other: (other.holders, other.last_used))
                if not first.holders:
                    logger.info("Unloading %s to make room for %s", first.name, newcomer.name)
                    self._dismiss(first)
                elif closed is None:
                    closed, first.open = first, False
            await self._next_change()
        if closed and closed.running:
            self._open(closed, closed.running)

    def _exited(self, model: Model) -> None:
        child = self._resident.pop(model)
        model.child, model.open, model.responses = None, False, child.responses
        if sleeper := self._sleepers.pop(model, None):
            sleeper.cancel()
        if not model.wanted:
            model.keep_alive = None
        if not child.stopping:
            model.exit_code, model.cause, model.asleep = child.exit_code, child.cause, None
            model.failures += 1
            logger.error("The process of %s has ended with status %s", model.name, child.exit_code)
        self._changed.set()
        self._on_status(model)

    async def _sleep_when_idle(self, model: Model, child: Child) -> None:
        while True:
            if model.seconds_to_sleep <= 0:
                answers = {path: answer for path in WATCHED_PATHS if (answer := await ask(child.socket, path))}
                if model.seconds_to_sleep <= 0:
                    logger.info("%s is idle, and sleeps until the next request", model.name)
                    model.asleep = answers
                    self._dismiss(model)
                    return
            with suppress(TimeoutError):
                async with asyncio.timeout(min(model.seconds_to_sleep, _LONGEST_WAIT)):
                    await self._next_change()
