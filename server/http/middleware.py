"""What every request passes before its route: an id, the site checks, CORS and the key. It also logs the request."""

import logging
import secrets
import time
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server import logs
from server.api.protocols import error_response
from server.errors import RequestError
from server.http.heap import HeapTrimmer
from server.http.keys import Keys
from server.http.open_bytes import OpenBytes
from server.http.prefix import HEALTH_PATHS, strip_prefix
from server.http.sites import Sites
from server.settings.http import HttpSettings

logger = logging.getLogger(__name__)

# Asked for every few seconds by monitors and by the page.
_POLLED_PATHS = (*HEALTH_PATHS, "/status", "/metrics", "/slots")


class FrontMiddleware:
    """Plain ASGI: Starlette's middleware base class would put a task and a queue between each token and its socket."""

    def __init__(self, app: ASGIApp, settings: HttpSettings, keys: Keys) -> None:
        self._app = app
        self._keys = keys
        self._sites = sites = Sites.of(settings)
        self._prefix = settings.api_prefix
        self._open_bytes = OpenBytes(settings.max_open_bytes)
        self._heap = HeapTrimmer()
        # CORS comes before the key, since a preflight carries none and an allowed page must be able to read a 401.
        self._with_cors: ASGIApp = self._admit
        if sites.origins:
            self._with_cors = CORSMiddleware(
                self._admit,
                allow_origins=["*"] if "*" in sites.origins else [],
                allow_origin_regex=sites.origin_pattern,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
                allow_private_network=True,
                expose_headers=["x-request-id", "request-id", "retry-after"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = self._request_id(scope)
        state = scope["state"] = {**scope.get("state", {}), "request_id": request_id, "key_id": ""}
        # OpenAI's SDK reads the first name, and Anthropic's the second.
        headers = [(b"x-request-id", request_id.encode()), (b"request-id", request_id.encode())]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
                message["headers"] = [*message.get("headers", ()), *headers]
            await send(message)

        started = time.perf_counter()
        with logs.for_request(request_id):
            try:
                await self._with_cors(scope, receive, send_with_id)
            finally:
                _log_request(scope, time.perf_counter() - started)
                # Other requests take little memory, and a monitor's never stop.
                if scope["method"] == "POST":
                    self._heap.request_ended()

    def _request_id(self, scope: Scope) -> str:
        return secrets.token_hex(12)

    async def _check(self, scope: Scope) -> None:
        """Finds the request's key, or raises RequestError."""
        strip_prefix(scope, self._prefix)
        if not _is_public(scope):
            headers = Headers(scope=scope)
            self._sites.check_origin(headers)
            if not self._keys:
                self._sites.check_host(headers)
            scope["state"]["key_id"] = self._keys.key_id(headers)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        if self._prefix and scope["path"] == self._prefix:
            # The page's links are relative.
            await RedirectResponse(f"{self._prefix}/")(scope, receive, send)
            return
        try:
            await self._check(scope)
            with self._open_bytes.counting(receive) as counted:
                await self._app(scope, counted, send)
            return
        except RequestError as error:
            # Its traceback holds this frame, and with it the request, which would then wait for a collection.
            state["error"] = error.with_traceback(None)
        except Exception:
            logger.exception("Unexpected error")
            message = f"Internal error. The server's log has the cause, under the request id {state['request_id']}."
            state["error"] = RequestError(message, status=500, code="internal_error")
        if "status" not in state:
            response = error_response(state["error"], scope["path"])
            # A browser takes a preflight's answer from its headers alone. llama-server's status is 200 too.
            if scope["method"] == "OPTIONS" and state["error"].code == "origin_not_allowed":
                response.status_code = 200
            await response(scope, receive, send)


def _is_public(scope: Scope) -> bool:
    path = scope["path"]
    return scope["method"] in ("GET", "HEAD") and (path in ("/", *HEALTH_PATHS) or path.startswith("/static/"))


def _log_request(scope: Scope, seconds: float) -> None:
    """The query string and the error's message stay out: either might hold what a client typed."""
    status, error = scope["state"].get("status", 499), scope["state"].get("error")
    routine = _is_public(scope) or (scope["path"] in _POLLED_PATHS and status == 200)
    # What passes between a router and its child is logged by one of them.
    routine = routine or (scope["state"].get("routine") and not error)
    fields = {"method": scope["method"], "path": quote(scope["path"][:200]), "status": status}
    fields |= {"ms": round(1000 * seconds), "error": (error.code or "invalid_request") if error else None}
    fields["key"] = scope["state"]["key_id"][:8]
    line = "%(method)s %(path)s %(status)d in %(ms)d ms" + (" (%(error)s)" if error else "")
    line += " for key %(key)s" if fields["key"] else ""
    logger.log(logging.DEBUG if routine else logging.INFO, line, fields, extra={"fields": fields})
