"""The Responses routes."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from server.api.erasing import erase
from server.api.exchange import (
    AFFINITY,
    EventStream,
    collect,
    get_service,
    owner,
    read_body,
    request_id,
    while_connected,
)
from server.api.inputs.refusals import unsupported
from server.api.openapi import describe
from server.api.replies import RunningTimings
from server.api.responses.framing import FRAMING
from server.api.responses.history import history_of
from server.api.responses.reply import ResponseWriter
from server.api.responses.schema import ResponsesBody
from server.api.responses.store import new_response_id
from server.api.responses.translate import translate
from server.api.responses.truncation import start_truncated

router = APIRouter(tags=["Responses"])


@router.post("/v1/responses", openapi_extra=describe(ResponsesBody, streams=True))
@router.post("/responses", include_in_schema=False)
async def create_response(http: Request) -> Response:
    """OpenAI's Responses protocol."""
    service, history = get_service(http), history_of(http)
    body = await read_body(http, ResponsesBody)
    items = history.items(body)
    request, toolbox = translate(body, items, request_id(http), owner(http))

    submission = await while_connected(
        http, start_truncated(service, request) if body.truncation == "auto" else service.start(request)
    )
    storing = body.store is not False and service.settings.responses_store
    keep = partial(history.keep, items, prompt=submission.fingerprint) if storing else None
    writer = ResponseWriter(new_response_id(http.scope.get(AFFINITY, "")), service.model_name, body, toolbox, keep)
    if body.stream:
        writer.running = RunningTimings(submission) if body.timings_per_token else None
        return EventStream(submission, writer, FRAMING)
    [reply] = await collect(http, submission)
    return JSONResponse(writer.whole(reply.events))


@router.post("/v1/responses/input_tokens", openapi_extra=describe(ResponsesBody))
@router.post("/responses/input_tokens", include_in_schema=False)
async def count_response_tokens(http: Request) -> Response:
    """The length of the prompt that this body makes, whether or not it fits."""
    service = get_service(http)
    body = await read_body(http, ResponsesBody)
    request, _ = translate(body, history_of(http).items(body), request_id(http), owner(http))
    return JSONResponse({"object": "response.input_tokens", "input_tokens": await service.count_tokens(request)})


@router.get("/v1/responses/{response_id}")
async def get_response(http: Request, response_id: str, stream: bool = False) -> Response:
    """A stored response."""
    if stream:
        raise unsupported("stream", "only the finished response is stored, not its events")
    return JSONResponse(history_of(http).response(response_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(http: Request, response_id: str) -> Response:
    """Forget a stored response and its cached prompt. Later responses keep their history."""
    service, history = get_service(http), history_of(http)
    await erase(service, partial(service.slots.actions.forget, history.prompt(response_id)))
    history.delete(response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})
