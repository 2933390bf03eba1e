"""What every protocol shares: who is asking, reading the body, and sending the reply until the client leaves.

A route raises RequestError to refuse a request, and the app gives it the protocol's shape:

    @router.post("/v1/things", openapi_extra=describe(ThingBody))
    async def things(http: Request) -> Response:
        body = await read_body(http, ThingBody)
        request = translate(body, request_id(http), owner(http))
        submission = await while_connected(http, get_service(http).start(request))
        if body.stream:
            return EventStream(submission, ThingWriter(), FRAMING)
        [reply] = await collect(http, submission)
        return JSONResponse(...)
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.api.framing import Framing
from server.api.inputs.body import Model, parse_body
from server.api.replies import Reply, assemble, merge_text
from server.errors import ClientGoneError, NotServedError, RequestError
from server.events import Event
from server.request import digest
from server.service.limits import over_limit
from server.service.served import Served
from server.service.service import Service
from server.service.submission import Submission
from server.settings.http import HttpSettings

Result = TypeVar("Result")

# Where a cluster's replica finds, in the ASGI scope, the key by which the request was routed.
AFFINITY = "forerun.affinity"
# Where a router's child finds which preset a request has named. No other server has this.
PRESET = "forerun.preset"
# A larger body is parsed in a thread, so that it does not stall other streams.
_INLINE_BYTES = 64 << 10


def get_served(http: Request) -> Served:
    """Raises a 503 while the model is loading, and once the server is stopping."""
    served: Served = http.app.state.runtime.require(http.scope.get(PRESET, ""))
    return served


def get_service(http: Request) -> Service:
    """As `get_served`, for a route that needs a model that writes."""
    if not isinstance(served := get_served(http), Service):
        ranks = served.embedding and served.embedding.embedder.pooling == "rank"
        kind, route = ("a reranker", "/v1/rerank") if ranks else ("an embedding model", "/v1/embeddings")
        raise NotServedError(f"{served.model_name} is {kind}, and cannot write text. Use {route}.")
    return served


def refuse_in_cluster(http: Request, action: str, advice: str = "") -> None:
    """For a request that is meant for the whole server."""
    if AFFINITY in http.scope:
        raise NotServedError(f"A cluster cannot {action}: this would reach one replica. {advice}".rstrip())


def owner(http: Request) -> str:
    """Whose stored state the caller may use. Files name their owner by this value, so it must never change."""
    return digest(http.state.key_id)


def request_id(http: Request) -> str:
    """Unique and unguessable. It is also in the `x-request-id` header and in the log."""
    return str(http.state.request_id)


async def read_body(http: Request, model: type[Model]) -> Model:
    settings: HttpSettings = http.app.state.settings
    return await parse(await read_bytes(http, settings), model, settings)


async def parse(data: bytes, model: type[Model], settings: HttpSettings) -> Model:
    if len(data) <= _INLINE_BYTES:
        return parse_body(data, model, settings)
    return await asyncio.to_thread(parse_body, data, model, settings)


async def read_bytes(http: Request, settings: HttpSettings) -> bytes:
    def check_size(size: int) -> None:
        if size > settings.max_body_bytes:
            raise over_limit("Too many bytes in the body", settings.max_body_bytes, "max_body_bytes", status=413)

    if http.headers.get("content-encoding", "identity").lower() != "identity":
        raise RequestError("Compressed request bodies are not supported.", status=415, code="unsupported_encoding")
    if (declared := http.headers.get("content-length", "")).isdecimal():
        check_size(int(declared))
    chunks, size = [], 0
    try:
        async with asyncio.timeout(settings.timeout) as deadline:
            async for chunk in http.stream():
                size += len(chunk)
                check_size(size)
                chunks.append(chunk)
                deadline.reschedule(asyncio.get_running_loop().time() + settings.timeout)
    except TimeoutError:
        raise over_limit("Too many seconds with no more of the body", settings.timeout, "timeout", status=408) from None
    except ClientDisconnect:
        raise ClientGoneError from None
    return b"".join(chunks)


async def collect(http: Request, submission: Submission) -> list[Reply]:
    """Wait for the whole reply of each choice. A client that leaves cancels them."""
    events: list[list[Event]] = [[] for _ in range(submission.choices)]
    submission.outbox.streamed = False
    with _until_disconnect(http.receive, submission):
        while batch := await submission.next_batch():
            for choice, event in merge_text(batch):
                events[choice].append(event)
    replies = []
    for own in events:
        replies.append(assemble(own))
        # Many long choices together would hold up the other streams.
        await asyncio.sleep(0)
    return replies


async def while_connected(http: Request, work: Future[Result] | Awaitable[Result]) -> Result:
    """A client that leaves cancels the work. In another thread, that spares only what has not begun."""
    task = asyncio.wrap_future(work) if isinstance(work, Future) else asyncio.ensure_future(work)
    with _until_disconnect(http.receive, work if isinstance(work, Future) else task):
        await asyncio.wait([task])
    if task.cancelled():
        raise ClientGoneError
    return task.result()


async def json_reply(content: Callable[[], Any]) -> Response:
    """For one that may run to megabytes. Other streams get turns wherever it holds an iterator in place of a list."""
    body = await asyncio.to_thread(lambda: pydantic_core.to_json(content(), inf_nan_mode="null"))
    return Response(body, media_type="application/json")


class StreamWriter(Protocol):
    """A protocol's side of a stream. Each method returns whole events, or "" to send nothing."""

    def open(self) -> str: ...

    def write(self, choice: int, event: Event) -> str:
        """This runs for every token: build plain dicts, not pydantic models."""

    def close(self) -> str:
        """Every choice has finished."""

    def fail(self, error: RequestError) -> str:
        """Called in place of `close`."""


class EventStream(Response):
    """Sends all the events that have come in one write, and `KeepAlive` after a silence.

    With `merge`, neighbouring pieces of text become one event, and so lose their separate sources.
    """

    def __init__(self, submission: Submission, writer: StreamWriter, framing: Framing, *, merge: bool = True) -> None:
        self.status_code, self.media_type = 200, framing.stream_type
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._submission = submission
        self._writer = writer
        self._merge = merge
        self._written_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(errors="replace"), "more_body": more})
            self._written_at = loop.time()

        self._written_at = loop.time()
        pings = asyncio.create_task(self._keep_alive(scope["app"].state.settings.sse_ping_interval))
        try:
            with _until_disconnect(receive, self._submission):
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                await write(self._writer.open())
                while batch := await self._submission.next_batch():
                    events = merge_text(batch) if self._merge else batch
                    if text := "".join([self._writer.write(choice, event) for choice, event in events]):
                        await write(text)
                ending = self._writer.close()
        except RequestError as error:
            scope["state"]["error"] = error
            ending = self._writer.fail(error)
        finally:
            pings.cancel()
        await write(ending, more=False)

    async def _keep_alive(self, interval: float) -> None:
        """Wakes once an interval, however many tokens pass: no timer is set or cleared for a token."""
        loop = asyncio.get_running_loop()
        while interval > 0:
            wait = self._written_at + interval - loop.time()
            if wait <= 0:
                self._submission.outbox.keep_alive()
            await asyncio.sleep(wait if wait > 0 else interval)


@contextmanager
def _until_disconnect(receive: Receive, work: Submission | Future[Any] | asyncio.Future[Any]) -> Iterator[None]:
    """Cancel the work if the client leaves, or if the block ends before it does."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        work.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        work.cancel()
