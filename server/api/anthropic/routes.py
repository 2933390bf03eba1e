"""The Messages routes."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from server.api.anthropic.framing import FRAMING
from server.api.anthropic.history import check_edits
from server.api.anthropic.reply import MessageWriter
from server.api.anthropic.schema import MessagesBody
from server.api.anthropic.translate import translate
from server.api.exchange import EventStream, collect, get_service, owner, read_body, request_id, while_connected
from server.api.openapi import describe

router = APIRouter(tags=["Messages"])


@router.post("/v1/messages", openapi_extra=describe(MessagesBody, streams=True))
async def create_message(http: Request) -> Response:
    """Anthropic's Messages protocol."""
    service = get_service(http)
    body = await read_body(http, MessagesBody)
    check_edits(body.context_management, service.context_limit)
    submission = await while_connected(http, service.start(translate(body, request_id(http), owner(http))))
    writer = MessageWriter(service.model_name, body, submission.prompt_tokens, service.context_limit)
    if body.stream:
        return EventStream(submission, writer, FRAMING)
    [reply] = await collect(http, submission)
    return JSONResponse(writer.whole(reply.events))


@router.post("/v1/messages/count_tokens", openapi_extra=describe(MessagesBody))
async def count_message_tokens(http: Request) -> Response:
    """The length of the prompt that this body makes, whether or not it fits."""
    service = get_service(http)
    request = translate(await read_body(http, MessagesBody), request_id(http), owner(http))
    return JSONResponse({"input_tokens": await service.count_tokens(request)})
