"""What the router answers itself, with llama-server's names."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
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
from server.router.calls import ask
from server.router.model import Model
from server.router.relay import Named, not_loaded, relay, roster_of, switch
from server.service.metrics import CONTENT_TYPE

router = APIRouter()
_STARTED = int(time.time())
_METRICS_SECONDS = 3


@router.get("/models")
@router.get("/v1/models")
async def list_models(http: Request) -> Response:
    roster = roster_of(http)
    if switch(http, "reload"):
        await roster.reload()
    cards = [_card(model) for model in roster.models.values() if model.entry.listed]
    names = [card["id"] for card in cards] or [None]
    return JSONResponse(
        {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    )


@router.get("/v1/models/{name:path}")
async def show_model(http: Request, name: str) -> Response:
    try:
        return JSONResponse(_card(roster_of(http).find(name)))
    except RequestError as error:
        error.status = 404
        raise


def _card(model: Model) -> dict[str, Any]:
    """What only a load can tell, such as the context, is there after the first one."""
    failure = {} if model.exit_code is None else {"failed": True, "exit_code": model.exit_code}
    settings = model.entry.settings
    return {
        **model_card(settings.alias, settings.tags, _STARTED, vision=settings.mmproj is not None),
        **({"context_length": settings.ctx_size} if settings.ctx_size and settings.parallel <= 1 else {}),
        **model.card,
        "source": model.entry.source,
        "status": {"value": model.status, "args": model.entry.args, **failure},
    }


@router.post("/models/load")
async def load_model(http: Request) -> dict[str, bool]:
    roster = roster_of(http)
    roster.loader.request(roster.find((await read_body(http, Named)).model))
    return {"success": True}


@router.post("/models/unload")
async def unload_model(http: Request) -> dict[str, bool]:
    roster = roster_of(http)
    model = roster.find((await read_body(http, Named)).model)
    if model.status == "unloaded":
        raise not_loaded(model)
    refusal = RequestError(f"The model {model.name} was unloaded.", status=503, code="model_unloaded")
    roster.loader.unload(model, refusal)
    return {"success": True}


@router.api_route("/models", methods=["POST", "DELETE"])
async def change_store() -> None:
    message = "A request cannot download or delete a model. Use `forerun pull` or `forerun rm`, then /models?reload=1."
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
        own = (model.asleep or {}).get("/metrics")
        # A child that hangs must not hide the others' figures.
        with suppress(TimeoutError):
            own = (
                await asyncio.wait_for(ask(model.running.socket, "/metrics"), _METRICS_SECONDS)
                if model.running
                else own
            )
        return model.name, generate_latest(_Figures(model)) + (own.body if own and own.status == 200 else b"")

    pages = await asyncio.gather(*map(page, roster_of(http).models.values()))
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
