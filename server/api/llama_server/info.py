"""What the server says about itself."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import psutil
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from server.api.exchange import get_served, owner
from server.api.openai import shapes
from server.api.openai.echoes import generation_settings
from server.api.openapi import describe
from server.service.metrics import CONTENT_TYPE
from server.service.served import Served
from server.service.service import Service

router = APIRouter()


@router.api_route("/v1/health", methods=["GET", "HEAD"], include_in_schema=False)
@router.head("/health", include_in_schema=False)
@router.get("/health", openapi_extra=describe(reply=shapes.Health) | {"security": []})
async def health(http: Request) -> Response:
    """503 while the model loads, and while the server stops."""
    get_served(http)
    return JSONResponse({"status": "ok"})


@router.get("/models", include_in_schema=False)
@router.get("/v1/models", openapi_extra=describe(reply=shapes.ModelList))
async def models(http: Request) -> Response:
    service = get_served(http)
    # llama-server also lists the model in Ollama's shape, and some clients read that.
    named = {"name": service.model_name, "model": service.model_name, "capabilities": _capabilities(service)}
    paging = {"has_more": False, "first_id": service.model_name, "last_id": service.model_name}
    return JSONResponse({"object": "list", "data": [_model(service)], "models": [named], **paging})


@router.get("/v1/models/{name:path}", openapi_extra=describe(reply=shapes.Model))
async def model(http: Request, name: str) -> Response:
    """Any name is the loaded model, as in a request."""
    return JSONResponse(_model(get_served(http)))


def _capabilities(service: Served) -> list[str]:
    names = ["completion"] if isinstance(service, Service) else []
    if isinstance(service, Service) and service.engine.vision:
        names.append("multimodal")
    if service.embedding:
        names.append("rerank" if service.embedding.embedder.pooling == "rank" else "embedding")
    return names


def model_card(names: Sequence[str], tags: Sequence[str], created: int, *, vision: bool) -> dict[str, Any]:
    """What can be said of a model before it is loaded."""
    return {
        "id": names[0],
        "aliases": names,
        "tags": tags,
        "object": "model",
        "created": created,
        "owned_by": "forerun",
        "architecture": {"input_modalities": ["text", *["image"] * vision], "output_modalities": ["text"]},
        # Anthropic's clients read the same route.
        "type": "model",
        "display_name": names[0],
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
    }


def _model(service: Served) -> dict[str, Any]:
    vocabulary, context = service.vocabulary, service.context_limit
    architecture = vocabulary.metadata.get("general.architecture")
    trained = int(vocabulary.metadata.get(f"{architecture}.context_length", context))
    vision = "multimodal" in _capabilities(service)
    return {
        **model_card(service.model_names, service.settings.tags, service.started, vision=vision),
        # Clients look for the usable context under OpenRouter's, vLLM's, Anthropic's or llama-server's name.
        "context_length": context,
        "max_model_len": context,
        "max_input_tokens": context,
        "meta": {"n_ctx": context, "n_ctx_train": trained, "n_vocab": vocabulary.size},
    }


@router.get("/props", openapi_extra=describe(reply=shapes.Props))
async def props(http: Request) -> Response:
    """The settings that are in effect."""
    service = get_served(http)
    vocabulary = service.vocabulary
    return JSONResponse(
        {
            "model_alias": service.model_name,
            "model_path": service.model_path,
            "modalities": {"vision": "multimodal" in _capabilities(service), "video": False, "audio": False},
            "endpoint_metrics": True,
            "bos_token": "" if vocabulary.bos is None else vocabulary.detokenize([vocabulary.bos]),
            "eos_token": "" if vocabulary.eos is None else vocabulary.detokenize([vocabulary.eos]),
            "build_info": f"forerun {http.app.version}",
            "is_sleeping": False,
            "embedding": service.embedding and service.embedding.embedder.description,
            **_writing_props(service),
        }
    )


def _writing_props(service: Served) -> dict[str, Any]:
    if not isinstance(service, Service):
        return {"default_generation_settings": {"n_ctx": service.context_limit, "params": {}}, "total_slots": 0}
    return {
        "default_generation_settings": {"n_ctx": service.context_limit, "params": generation_settings(service)},
        "total_slots": service.engine.traits.n_seq,
        "endpoint_slots": service.settings.slots,
        "chat_template": service.chat.template_source,
        "chat_template_caps": service.chat.capabilities,
        "chat_dialect": service.chat.dialect_name,
        "chat_thinks": service.chat.thinks,
        "engine": service.engine.description,
    }


@router.get("/status", openapi_extra=describe(reply=shapes.Status))
async def status(http: Request) -> Response:
    """The measured price of a pass, memory, and the caller's view of the slots, the queue and the cache."""
    service = get_served(http)
    machine = psutil.virtual_memory()
    return JSONResponse(
        {
            "model": service.model_name,
            "context": service.context_limit,
            "memory": {
                "process_bytes": psutil.Process().memory_info().rss,
                "total_bytes": machine.total,
                "available_bytes": machine.available,
            },
            **_work(service, owner(http)),
        }
    )


def _work(service: Served, caller: str) -> dict[str, Any]:
    if isinstance(service, Service):
        prices = [{"rows": rows, "seconds": seconds} for rows, seconds in sorted(service.engine.prices().items())]
        return {"prices": prices, **service.slots.status(caller)}
    running = service.embedding.open_requests if service.embedding else 0
    queue = {"running": running, "waiting": 0, "parked": 0, "limit": service.settings.max_queue}
    return {"prices": [], "slots": [], "queue": queue, "cache": {}}


class MetricsResponse(Response):
    media_type = CONTENT_TYPE


@router.get("/metrics", response_class=MetricsResponse)
async def metrics(http: Request) -> Response:
    """Prometheus metrics."""
    service = get_served(http)
    response = MetricsResponse(service.metrics.render())
    # In llama-server's own spelling, which `headers` would put in lower case.
    response.raw_headers.append((b"Process-Start-Time-Unix", str(service.started).encode()))
    return response
