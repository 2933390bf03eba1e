"""The Responses routes."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from server.api.blocks import Json
from server.api.exchange import EventStream, collect, get_service, owner, read_body, request_id
from server.api.openapi import describe
from server.api.responses.history import History
from server.api.responses.reply import ResponseWriter
from server.api.responses.schema import ResponsesBody
from server.api.responses.store import AFFINITY, ResponseStore, new_response_id
from server.api.responses.translate import translate

router = APIRouter(tags=["Responses"])


def _history(http: Request) -> History:
    state = http.app.state
    if not hasattr(state, "responses"):
        state.responses = ResponseStore(state.settings.responses_store << 20)
    return History(state.responses, owner(http))


@router.post("/v1/responses", openapi_extra=describe(ResponsesBody, streams=True))
@router.post("/responses", include_in_schema=False)
async def create_response(http: Request) -> Response:
    """OpenAI's Responses protocol."""
    service, history = get_service(http), _history(http)
    body = await read_body(http, ResponsesBody)
    items = history.items(body)
    request, toolbox = translate(body, items, request_id(http), owner(http))

    def keep(response: Json) -> None:
        if body.store is not False:
            history.keep(items, response)

    writer = ResponseWriter(new_response_id(http.scope.get(AFFINITY, "")), service.model_name, body, toolbox, keep)
    generation = await service.start(request)
    if body.stream:
        return EventStream(generation, writer)
    [reply] = await collect(http, generation)
    return JSONResponse(writer.whole(reply.events))


@router.post("/v1/responses/input_tokens", openapi_extra=describe(ResponsesBody))
@router.post("/responses/input_tokens", include_in_schema=False)
async def count_response_tokens(http: Request) -> Response:
    """The length of the prompt that this body makes, whether or not it fits."""
    service = get_service(http)
    body = await read_body(http, ResponsesBody)
    request, _ = translate(body, _history(http).items(body), request_id(http), owner(http))
    return JSONResponse({"object": "response.input_tokens", "input_tokens": await service.count_tokens(request)})


@router.get("/v1/responses/{response_id}")
async def get_response(http: Request, response_id: str) -> Response:
    """A stored response."""
    return JSONResponse(_history(http).response(response_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(http: Request, response_id: str) -> Response:
    """Forget a stored response. Later responses keep their own copy of the history."""
    _history(http).delete(response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})
