"""OpenAI's chat completions."""

from collections.abc import Sequence

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from server.api import shapes
from server.api.chat_body import ChatBody
from server.api.chunks import ChunkWriter, Json, envelope, whole_reply
from server.api.exchange import EventStream, collect, get_service, owner, read_body, request_id
from server.api.openapi import describe
from server.api.replies import Reply, token_logprob
from server.events import CallArguments, CallStart, Event, Reasoning, Text, TokenLogprob

router = APIRouter()


@router.post("/chat/completions", include_in_schema=False)
@router.post("/v1/chat/completions", openapi_extra=describe(ChatBody, shapes.ChatCompletion, streams=True))
async def chat_completions(http: Request) -> Response:
    """Answer a conversation, through the model's own chat template."""
    service = get_service(http)
    body = await read_body(http, ChatBody)
    request = body.translate(request_id(http), owner(http))
    generation = await service.start(request)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = envelope(f"chatcmpl-{request.id}", kind, service.model_name)
    if body.stream:
        return EventStream(generation, ChatWriter(head, body), merge=not body.return_sources)
    replies = await collect(http, generation)
    choices = [_choice(index, reply, request.logprobs is not None) for index, reply in enumerate(replies)]
    return JSONResponse(whole_reply(head, choices, replies, request.n))


def _choice(index: int, reply: Reply, with_logprobs: bool) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in reply.calls]
    logprobs = _logprobs(reply.logprobs) if with_logprobs else None
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reply.finished.reason}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(tokens: Sequence[TokenLogprob]) -> Json:
    return {"content": [token_logprob(token) for token in tokens]}


class ChatWriter(ChunkWriter):
    def __init__(self, head: Json, body: ChatBody) -> None:
        super().__init__(head, body)
        self._choices = body.choices
        self._with_sources = body.return_sources

    def open(self) -> str:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return "".join(self.chunk(choice, opening) for choice in range(self._choices))

    def content(self, choice: int, event: Event) -> str:
        match event:
            case Text(text, source) | Reasoning(text, source):
                fields = {"delta": {"content" if isinstance(event, Text) else "reasoning_content": text}}
                return self.chunk(choice, fields, source=source) if self._with_sources else self.chunk(choice, fields)
            case CallStart(index, call_id, name):
                call = {"index": index, **_call(call_id, name, "")}
            case CallArguments(index, text):
                call = {"index": index, "function": {"arguments": text}}
            case _:
                return ""
        return self.chunk(choice, {"delta": {"tool_calls": [call]}})

    def nothing(self) -> Json:
        return {"delta": {}}

    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json:
        return _logprobs(tokens)
