"""What the server says of itself and of its model, in Ollama's words."""

import math
from pathlib import Path

from fastapi import APIRouter, Request, Response

from server.api.exchange import get_served, json_reply, read_body
from server.api.ollama import cards
from server.api.ollama.schema import ShowBody
from server.api.openapi import describe
from server.chat.prompt.infill import can_infill
from server.errors import NotServedError, RequestError
from server.service.served import Served
from server.service.service import Service

# The release whose protocol this is. Clients compare it with the least that they need.
_VERSION = "0.24.0"
_COMMANDS = {
    "pull": "Run `forerun pull OWNER/REPO`, or `ollama pull` with Ollama itself",
    "delete": "Run `forerun rm NAME`, or `ollama rm` with Ollama itself",
    **dict.fromkeys(("create", "copy"), "Add a section to the file of --models-preset"),
    "push": "Use Ollama itself",
}

router = APIRouter()
# These need no model, so a router answers them itself.
about_the_server = APIRouter()


@about_the_server.get("/api/version")
async def version() -> dict[str, str]:
    return {"version": _VERSION}


@about_the_server.api_route("/", methods=["HEAD", "GET"], include_in_schema=False)
async def alive(http: Request) -> Response:
    """Reached only when there is no page. Ollama's command still looks for a server with HEAD."""
    if http.method == "GET":
        raise RequestError("The page is turned off by --no-webui.", status=404)
    return Response()


async def change_store(http: Request) -> None:
    advice = _COMMANDS.get(http.scope["path"].removeprefix("/api/"), _COMMANDS["create"])
    raise NotServedError(f"A request cannot fetch, make or delete a model. {advice}.")


for name in (*_COMMANDS, "blobs/{digest}"):
    about_the_server.add_api_route(f"/api/{name}", change_store, methods=["POST", "DELETE"], include_in_schema=False)


@router.get("/api/tags")
async def tags(http: Request) -> Response:
    served = get_served(http)
    return await json_reply(lambda: {"models": [cards.tag(served.model_name, _path(served))]})


@router.post("/api/show", openapi_extra=describe(ShowBody))
async def show(http: Request) -> Response:
    """The model's header and capabilities. Its `context_length` is the one that a request can use."""
    served, writer, vision = get_served(http), None, False
    await read_body(http, ShowBody)
    if isinstance(served, Service):
        writer = cards.Writer(served.chat.template_source, served.chat.thinks, can_infill(served.vocabulary))
        vision = served.engine.vision is not None
    return await json_reply(
        lambda: cards.shown(_path(served), served.settings, served.context_limit, writer, vision=vision)
    )


@router.get("/api/ps")
async def running(http: Request) -> Response:
    served = get_served(http)

    def row() -> cards.Json:
        listed = cards.tag(served.model_name, _path(served))
        del listed["modified_at"]
        facts = (
            served.engine.facts if isinstance(served, Service) else served.embedding and served.embedding.embedder.facts
        )
        sizes = {"size": facts.total_bytes, "size_vram": facts.device_bytes} if facts else {}
        return listed | sizes | {"expires_at": cards.timestamp(math.inf), "context_length": served.context_limit}

    return await json_reply(lambda: {"models": [row()]})


def _path(served: Served) -> Path:
    return served.vocabulary.model.path
