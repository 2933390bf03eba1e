"""What the router answers itself, with llama-server's names."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from server.api.exchange import read_body
from server.api.framing import sse
from server.api.llama_server.info import model_card
from server.errors import NotServedError, RequestError
from server.http.merged_metrics import merge
from server.router.calls import glance
from server.router.catalog import Entry
from server.router.model import Model
from server.router.relay import Named, not_loaded, relay, roster_of, switch
from server.service.metrics import CONTENT_TYPE

router = APIRouter()
_STARTED = int(time.time())
_OF_A_PRESET = ("id", "aliases", "tags", "display_name")


@router.get("/models")
@router.get("/v1/models")
async def list_models(http: Request) -> Response:
    roster = roster_of(http)
    await (roster.reload() if switch(http, "reload") else roster.look_again())
    cards = [_card(entry, roster.model_of(entry)) for entry in roster.entries if entry.listed]
    names = [card["id"] for card in cards] or [None]
    return JSONResponse(
        {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    )


@router.get("/v1/models/{name:path}")
async def show_model(http: Request, name: str) -> Response:
    try:
        entry = await roster_of(http).find(name, or_default=False)
        return JSONResponse(_card(entry, roster_of(http).model_of(entry)))
    except RequestError as error:
        error.status = 404
        raise


def _card(entry: Entry, model: Model) -> dict[str, Any]:
    """What only a load can tell, such as the context, is there after the first one."""
    failure = {} if model.exit_code is None else {"failed": True, "exit_code": model.exit_code}
    settings = entry.settings
    own = model_card(settings.alias, settings.tags, _STARTED, vision=settings.mmproj is not None)
    return {
        **own,
        **({"context_length": settings.ctx_size} if settings.ctx_size and settings.parallel <= 1 else {}),
        **{name: value for name, value in model.card.items() if name not in _OF_A_PRESET},
        "source": entry.source,
        "status": {"value": model.status, "args": entry.args, **failure},
    }


async def _named_model(http: Request) -> Model:
    roster = roster_of(http)
    return roster.model_of(await roster.find((await read_body(http, Named)).model, or_default=False))


@router.post("/models/load")
async def load_model(http: Request) -> dict[str, bool]:
    roster_of(http).loader.request(await _named_model(http))
    return {"success": True}


@router.post("/models/unload")
async def unload_model(http: Request) -> dict[str, bool]:
    roster, model = roster_of(http), await _named_model(http)
    if model.status == "unloaded":
        raise not_loaded(model)
    refusal = RequestError(f"The model {model.name} was unloaded.", status=503, code="model_unloaded")
    roster.loader.unload(model, refusal)
    return {"success": True}


@router.api_route("/models", methods=["POST", "DELETE"])
async def change_store() -> None:
    message = "A request cannot download or delete a model. Use `forerun pull` or `forerun rm`."
    raise NotServedError(message)


@router.get("/models/sse")
async def model_events(http: Request) -> Response:
    async def stream() -> AsyncIterator[str]:
        with roster_of(http).events() as events:
            yield ": listening\n\n"
            while event := await events.get():
                yield sse(event)

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(stream(), media_type="text/event-stream", headers=headers)


@router.get("/props")
async def props(http: Request) -> Response:
    if http.query_params.get("model"):
        return await relay(http)
    settings = http.app.state.settings
    limits = {"max_instances": settings.models_max, "models_autoload": settings.models_autoload}
    return JSONResponse({"role": "router", **limits, "build_info": f"forerun {http.app.version}"})


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    if http.query_params.get("model"):
        return await relay(http)

    async def page(model: Model) -> tuple[str, bytes]:
        own = await glance(model.running.socket, "/metrics") if model.running else (model.asleep or {}).get("/metrics")
        return model.name, generate_latest(_Figures(model)) + (own.body if own and own.status == 200 else b"")

    pages = await asyncio.gather(*map(page, roster_of(http).models))
    return Response(merge("model", pages), media_type=CONTENT_TYPE)


class _Figures:
    def __init__(self, model: Model) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        model = self._model
        yield GaugeMetricFamily("forerun:model_loaded", "Whether the model is in memory.", model.status == "loaded")
        yield GaugeMetricFamily("forerun:model_waiting", "Requests that wait for the model's load.", len(model.waiting))
        yield CounterMetricFamily("forerun:model_loads", "Times that the model was loaded.", model.loads)
        yield CounterMetricFamily("forerun:model_failures", "Times that its process ended unasked.", model.failures)
