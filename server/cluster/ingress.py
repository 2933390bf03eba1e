"""The one address. It names each request's conversation for Ray's router, and relays the replica's reply."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from server import logs
from server.api.exchange import AFFINITY, read_bytes
from server.api.protocols import error_response, framing_of, is_stream
from server.cluster.affinity import routing_key
from server.cluster.replica import Head
from server.errors import ClientGoneError, RequestError
from server.http.merged_metrics import merge
from server.http.prefix import HEALTH_PATHS, strip_prefix
from server.service.metrics import CONTENT_TYPE
from server.settings.server import ServerSettings

logger = logging.getLogger(__name__)

_SCOPE_KEYS = (
    "type",
    "asgi",
    "http_version",
    "method",
    "scheme",
    "path",
    "query_string",
    "headers",
    "client",
    "server",
)
RAY_ERRORS = (RayError, RayServeException)
# A replica that is up answers a question about itself well within this.
_ANSWER_SECONDS = 2
_LOADING = RequestError("Loading model", status=503, code="loading")
_LOST = RequestError("The replica that had this request has stopped. Send it again.", status=503, code="replica_lost")


class Ingress:
    def __init__(self, replicas: Any, settings: ServerSettings) -> None:
        """`replicas` is Ray's handle to the deployment."""
        logs.configure(settings)
        self._replicas = replicas
        self._settings = settings
        self._loaded = False

    async def __call__(self, http: Request) -> Response:
        try:
            strip_prefix(http.scope, self._settings.api_prefix)
        except RequestError as error:
            return error_response(error, "")
        path = http.scope["path"]
        if (path in HEALTH_PATHS or not self._loaded) and not await self._ready():
            return error_response(_LOADING, path)
        body: bytes | RequestError
        try:
            body = await read_bytes(http, self._settings)
        except ClientGoneError as error:
            return error_response(error, path)
        except RequestError as error:
            body = error
        return await self._forward(http, body)

    async def _forward(self, http: Request, body: bytes | RequestError) -> Response:
        path = http.scope["path"]
        key = await asyncio.to_thread(routing_key, path, http.headers, body if isinstance(body, bytes) else b"")
        scope = {name: http.scope.get(name) for name in _SCOPE_KEYS} | {AFFINITY: key}
        pieces = self._replicas.options(stream=True, session_id=key).respond.remote(scope, body)
        try:
            head: Head = await anext(pieces)
            if is_stream(head.headers):
                response: Response = StreamingResponse(_relay(pieces, path), head.status)
            else:
                response = Response(b"".join([piece async for piece in pieces]), head.status)
        except RAY_ERRORS as error:
            return error_response(_lost(error), path)
        except asyncio.CancelledError:
            pieces.cancel()
            raise
        if path == "/metrics" and head.status == 200:
            # That replica has checked the key.
            return Response(merge("replica", await self._ask_all("metrics") or []), media_type=CONTENT_TYPE)
        response.raw_headers = head.headers
        return response

    async def _ready(self) -> bool:
        """At first every replica must be up, or the quickest would get all conversations. After that, one will do."""
        wanted = await self._ask_all("wanted_replicas")
        if wanted and len(wanted) >= max(wanted):
            self._loaded = True
        return self._loaded and wanted != []

    async def _ask_all(self, method: str) -> list[Any] | None:
        """The answer of each replica that is up, or None if one of them is too slow."""
        try:
            answers = await self._replicas.broadcast(method).results_async(
                timeout_s=_ANSWER_SECONDS, return_exceptions=True
            )
        except TimeoutError:
            return None
        except RAY_ERRORS:
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]


async def _relay(pieces: Any, path: str) -> AsyncIterator[bytes]:
    """Each piece is whole events, so an error event can follow any of them."""
    try:
        async for piece in pieces:
            yield piece
    except RAY_ERRORS as error:
        yield framing_of(path).error_event(_lost(error)).encode()
    finally:
        pieces.cancel()


def _lost(cause: Exception) -> RequestError:
    logger.warning("A request was lost with its replica (%s)", type(cause).__name__)
    return _LOST
