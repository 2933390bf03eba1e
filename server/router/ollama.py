"""The routes of Ollama's protocol that concern all models, or how long one stays in memory."""

import asyncio
import json
import math
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from server.api.exchange import json_reply, parse, read_body, read_bytes
from server.api.inputs.refusals import unsupported
from server.api.ollama import cards
from server.api.ollama.reply import without_reply
from server.api.ollama.schema import Addressed, ShowBody
from server.models.facts import file_of
from server.router.calls import glance
from server.router.catalog import Entry
from server.router.model import Model
from server.router.relay import relay_to, roster_of

router = APIRouter()


class _Call(Addressed):
    work: Any = Field(None, validation_alias="messages")
    prompt: Any = None
    suffix: Any = None


@router.post("/api/chat")
@router.post("/api/generate")
@router.post("/api/embed")
@router.post("/api/embeddings")
async def call_model(http: Request) -> Response:
    roster, settings, path = roster_of(http), http.app.state.settings, http.scope["path"]
    body = await read_bytes(http, settings)
    roster.check_health()
    call = await parse(body, _Call, settings)
    entry = await roster.find(call.model)
    model = roster.model_of(entry)
    if call.keep_alive == 0 and not (call.work or call.prompt or call.suffix or "embed" in path):
        await _unload_when_idle(http, model)
        return JSONResponse(without_reply(call.model or entry.name, "unload", chat=path == "/api/chat"))
    relayed = relay_to(entry, http, body)
    if call.keep_alive is not None:
        roster.loader.keep_alive(model, call.keep_alive)
    return relayed


async def _unload_when_idle(http: Request, model: Model) -> None:
    if model.pinned:
        raise unsupported(
            "keep_alive", f"a preset has pinned {model.name}. POST /models/unload unloads it all the same"
        )
    if model.child or model.wanted:
        roster_of(http).loader.keep_alive(model, 0)
    if model.child and model.seconds_to_sleep <= 0:
        # Whoever asks wants the memory. If a new request keeps the model busy, the wait must end all the same.
        await asyncio.wait(
            [asyncio.create_task(model.child.exited.wait())], timeout=model.entry.settings.shutdown_timeout
        )


@router.get("/api/tags")
async def tags(http: Request) -> Response:
    roster = roster_of(http)
    roster.check_health()
    await roster.look_again()
    named = {_name(http, entry): entry.settings for entry in roster.entries if entry.listed}
    return await json_reply(lambda: {"models": [cards.tag(name, file_of(each)) for name, each in named.items()]})


@router.post("/api/show")
async def show(http: Request) -> Response:
    roster, body = roster_of(http), await read_body(http, ShowBody)
    entry = await roster.find(body.model or body.name)
    settings, known = entry.settings, roster.model_of(entry).card
    context = known.get("context_length") or (settings.ctx_size or 0) // max(settings.parallel, 1)
    vision = "image" in known["architecture"]["input_modalities"] if known else settings.mmproj is not None
    return await json_reply(lambda: cards.shown_unloaded(file_of(settings), settings, context, vision=vision))


@router.get("/api/ps")
async def running(http: Request) -> Response:
    async def row(model: Model) -> list[dict[str, Any]]:
        answer = await glance(model.running.socket, "/api/ps") if model.running else None
        if not answer or answer.status != 200:
            return []
        name = _name(http, next((each for each in model.entries if each.name == model.asked_as), model.entry))
        seconds = model.seconds_to_sleep if model.seconds_to_sleep < math.inf else model.idle_seconds
        own = {"name": name, "model": name, "expires_at": cards.timestamp(time.time() + seconds)}
        return [json.loads(answer.body)["models"][0] | own]

    rows = await asyncio.gather(*map(row, roster_of(http).models))
    return JSONResponse({"models": [each for own in rows for each in own]})


def _name(http: Request, entry: Entry) -> str:
    roster = roster_of(http)
    return str(roster.serving) if roster.single else entry.name
