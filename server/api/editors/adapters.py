"""llama-server's routes for the scales of LoRA adapters."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import RootModel

from server.api.editors import shapes
from server.api.exchange import get_service, owner, read_body, refuse_in_cluster
from server.api.inputs.fields import AdapterScale, Items, by_id
from server.api.openapi import describe

router = APIRouter()


class ScalesBody(RootModel[Items[AdapterScale]]):
    pass


@router.get("/lora-adapters", openapi_extra=describe(reply=shapes.Adapters))
async def list_adapters(http: Request) -> Response:
    """The loaded adapters, with their scales for a request that names none."""
    adapters = get_service(http).adapters.of(owner(http))
    return JSONResponse([{"id": at, "path": str(each.path), "scale": each.scale} for at, each in enumerate(adapters)])


@router.post("/lora-adapters", openapi_extra=describe(ScalesBody, shapes.Success))
async def scale_adapters(http: Request) -> Response:
    """Set those scales, for the caller's key. An adapter that is left out gets 0, and open requests keep theirs."""
    service, body = get_service(http), await read_body(http, ScalesBody)
    refuse_in_cluster(http, "set the scales for every client", "Give `lora` in each request.")
    service.adapters.set_default(owner(http), by_id(body.root))
    return JSONResponse({"success": True})
