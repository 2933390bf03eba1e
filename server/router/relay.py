"""A model's routes: the router finds the model, and passes the request and the reply on."""

import asyncio
import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, RootModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.api.exchange import owner, parse, read_bytes, request_id
from server.api.protocols import framing_of, is_stream
from server.api.responses.store import affinity_of
from server.errors import ClientGoneError, RequestError
from server.router.calls import ChildGoneError, NotTakenError, call
from server.router.catalog import Entry
from server.router.model import WATCHED_PATHS, Model
from server.router.process import SCALES_PATH, Child
from server.router.roster import Roster
from server.service.metrics import CONTENT_TYPE
from speculative.internal import SWITCH_WORDS

_TRIES = 3
# From a child's last byte to the news of its exit.
_EXIT_SECONDS = 5


class Named(BaseModel):
    model: str | None = None


class _AnyBody(RootModel[Named | list[Any]]):
    """A list has no place for a name."""


def roster_of(http: Request) -> Roster:
    roster: Roster = http.app.state.runtime
    return roster


def switch(http: Request, name: str, default: bool = False) -> bool:
    word = SWITCH_WORDS.get(http.query_params.get(name, "").lower())
    return word == "on" if word else default


def not_loaded(model: Model) -> RequestError:
    message = f"The model {model.name} is not loaded. POST /models/load loads it."
    return RequestError(message, param="model", code="model_not_loaded")


async def relay(http: Request) -> Response:
    body = await read_bytes(http, http.app.state.settings)
    roster_of(http).check_health()
    return relay_to(await _entry_of(http, body), http, body)


def relay_to(entry: Entry, http: Request, body: bytes) -> Response:
    roster, path = roster_of(http), http.scope["path"]
    model = roster.model_of(entry)
    watching = http.method == "GET" and path in WATCHED_PATHS
    if watching and model.running:
        return _Relayed(http, body, entry, model, model.running)
    if watching and model.asleep and path in model.asleep:
        return _as_before_sleep(path, *model.asleep[path])
    # A monitor that polls one model must not keep pushing the others out.
    polling = watching and path != "/props"
    if not (roster.single or switch(http, "autoload", http.app.state.settings.models_autoload and not polling)):
        if model.status == "unloaded" or (model.status == "loaded" and not model.running):
            raise not_loaded(model)
        if polling:
            raise RequestError("Loading model", status=503, code="loading")
    model.asked_as = entry.name
    return _Relayed(http, body, entry, model)


async def _entry_of(http: Request, body: bytes) -> Entry:
    roster, settings, name = roster_of(http), http.app.state.settings, None
    if body.strip() and not roster.single:
        fields = (await parse(body, _AnyBody, settings)).root
        name = fields.model if isinstance(fields, Named) else None
    name = name or http.query_params.get("model")
    if not name and (response_id := http.scope["path"].partition("/responses/resp_")[2]):
        return roster.by_affinity(affinity_of(f"resp_{response_id}"))
    return await roster.find(name)


def _as_before_sleep(path: str, status: int, answer: bytes) -> Response:
    if path == "/props":
        answer = json.dumps(json.loads(answer) | {"is_sleeping": True}).encode()
    return Response(answer, status, media_type=CONTENT_TYPE if path == "/metrics" else "application/json")


class _Relayed(Response):
    """With `child`, it is asked at once, and its model is not held."""

    def __init__(self, http: Request, body: bytes, entry: Entry, model: Model, child: Child | None = None) -> None:
        self.background = None
        self._http = http
        self._body = body
        self._entry = entry
        self._model = model
        self._child = child

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        work = asyncio.create_task(self._answer(send))
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await work
        except asyncio.CancelledError:
            if not watcher.done():
                raise
            # A child that has the request logs its end.
            if not scope["state"].get("routine"):
                raise ClientGoneError from None
        finally:
            watcher.cancel()

    async def _answer(self, send: Send) -> None:
        state = self._http.scope["state"]
        with suppress(ChildGoneError):
            await (self._pass_on(self._child, send) if self._child else self._hold_and_pass_on(send))
            return
        message = f"The process of the model {self._model.name} ended during this request. Send it again."
        error = RequestError(message, status=503, code="model_lost")
        if "status" not in state:
            raise error
        state["error"] = error
        ending = framing_of(self._http.scope["path"]).error_event(error)
        await send({"type": "http.response.body", "body": ending.encode()})

    async def _hold_and_pass_on(self, send: Send) -> None:
        for _ in range(_TRIES):
            async with roster_of(self._http).loader.holding(self._model, owner(self._http)) as child:
                with suppress(NotTakenError):
                    return await self._pass_on(child, send)
            with suppress(TimeoutError):
                await asyncio.wait_for(child.exited.wait(), _EXIT_SECONDS)
        raise ChildGoneError

    async def _pass_on(self, child: Child, send: Send) -> None:
        http, scope = self._http, self._http.scope
        target = quote(scope["path"]).encode() + b"?" + scope["query_string"]
        # The child writes the request's line in the log.
        scope["state"]["routine"] = True
        asking = call(
            child.socket,
            http.method,
            target,
            scope["headers"],
            self._body,
            http.state.key_id,
            request_id(http),
            self._entry.name,
        )
        async with asking as reply:
            if (http.method, scope["path"], reply.status) == ("POST", SCALES_PATH, 200):
                self._model.scales[http.state.key_id] = self._body
            # Until a whole reply is here, an error can still take its place.
            piece = b"" if is_stream(reply.headers) else await reply.read()
            await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
            while not reply.ended:
                if piece:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await reply.read()
            await send({"type": "http.response.body", "body": piece})
