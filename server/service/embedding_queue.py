"""Fills each pass of an embedder from all the open requests. API keys take turns, and so do one key's requests."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from itertools import chain

from server.errors import check_queue
from server.service.threads import shutting_down
from server.slots.scheduler import MIN_CHUNK, rows_beside_streams
from speculative import Embedder
from speculative.internal import Passage, Vector

# Runs a pass on the thread that computes.
Runner = Callable[[Callable[[], list[Vector] | Exception]], Future[list[Vector] | Exception]]


class _Request:
    def __init__(self, passages: list[Passage]) -> None:
        self.passages = passages
        # The indexes of those that have had no pass, the longest first.
        self.waiting = deque(sorted(range(len(passages)), key=lambda index: -len(passages[index])))
        self.results: dict[int, Vector] = {}
        self.done: Future[list[Vector]] = Future()


class EmbeddingQueue:
    """It lives on the event loop."""

    def __init__(
        self, embedder: Embedder, runner: Runner, max_queue: int, writing: Callable[[], bool] = lambda: False
    ) -> None:
        """While the model is `writing` too, passes are as short as those of a prompt."""
        self.embedder = embedder
        self.tokens = self.passes = 0
        self.seconds = 0.0
        self._runner = runner
        self._writing = writing
        # Tokens a second, in the last pass that was long enough to tell.
        self._rate = 0.0
        self._max_queue = max_queue
        # By owner, in the order in which they fill the next pass.
        self._open: dict[str, deque[_Request]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def open_requests(self) -> int:
        return sum(map(len, self._open.values()))

    def check_room(self, owner: str) -> None:
        if self._closed:
            raise shutting_down()
        check_queue(self.open_requests, self._max_queue, owner, self._open)

    def submit(self, passages: list[Passage], owner: str) -> Future[list[Vector]]:
        """They have passed `Embedder.check`. To cancel the result spares those that have had no pass."""
        self.check_room(owner)
        request = _Request(passages)
        self._open.setdefault(owner, deque()).append(request)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return request.done

    async def close(self, timeout: float) -> None:
        """Give open requests `timeout` seconds, fail the rest, and free the embedder."""
        self._closed = True
        if self._pump:
            await asyncio.wait([self._pump], timeout=timeout)
            for request in chain(*self._open.values()):
                _fail(request, shutting_down())
            await self._pump
        self.embedder.close()

    async def _run(self) -> None:
        while chosen := self._choose():
            try:
                results = await self._in_pieces(chosen)
            except Exception as error:
                for request, _ in chosen:
                    _fail(request, error)
                continue
            for (request, index), result in zip(chosen, results, strict=False):
                request.results[index] = result
                if len(request.results) == len(request.passages) and not request.done.done():
                    request.done.set_result([result for _, result in sorted(request.results.items())])

    async def _in_pieces(self, chosen: list[tuple[_Request, int]]) -> list[Vector]:
        """Nothing, if nobody waits for them any more."""
        passages, start = [request.passages[index] for request, index in chosen], 0
        while not all(request.done.done() for request, _ in chosen):
            piece = self.embedder.next_piece(passages, start, self._most_rows())
            results = await asyncio.wrap_future(self._runner(partial(self._evaluate, passages, piece)))
            if isinstance(results, Exception):
                raise results
            if piece.stop is None:
                return results
            start = piece.stop
        return []

    def _most_rows(self) -> int:
        return min(self.embedder.rows, rows_beside_streams(self._rate)) if self._writing() else self.embedder.rows

    def _choose(self) -> list[tuple[_Request, int]]:
        """A request's longest texts while they fit, and its shortest in the room that those leave."""
        self._take_turns()
        chosen: list[tuple[_Request, int]] = []
        passages: list[Passage] = []
        rows = self._most_rows()
        for request in chain(*self._open.values()):
            for end in (0, -1):
                while request.waiting and self.embedder.fits(passages, request.passages[request.waiting[end]], rows):
                    chosen.append((request, request.waiting[end]))
                    passages.append(request.passages[request.waiting[end]])
                    del request.waiting[end]
        return chosen

    def _take_turns(self) -> None:
        """Drops the requests that have ended."""
        turns = deque((owner, deque(each for each in own if not each.done.done())) for owner, own in self._open.items())
        turns.rotate(-1)
        self._open = {owner: own for owner, own in turns if own}
        next(iter(self._open.values()), deque()).rotate(-1)

    def _evaluate(self, passages: list[Passage], piece: slice) -> list[Vector] | Exception:
        """An error that was raised here would end the slots' worker."""
        started, rows = time.perf_counter(), sum(len(passage.tokens[piece]) for passage in passages)
        try:
            results = self.embedder.evaluate(passages, piece)
        except Exception as error:
            return error
        seconds = time.perf_counter() - started
        self.passes, self.tokens, self.seconds = self.passes + 1, self.tokens + rows, self.seconds + seconds
        self._rate = rows / seconds if rows >= MIN_CHUNK else self._rate
        return results


def _fail(request: _Request, error: Exception) -> None:
    with suppress(InvalidStateError):
        request.done.set_exception(error)
