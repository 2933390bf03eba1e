"""OpenAI's chat completions."""

from fastapi import APIRouter, Request, Response

from server.api.exchange import (
    EventStream,
    collect,
    get_service,
    json_reply,
    owner,
    read_body,
    request_id,
    while_connected,
)
from server.api.inputs.custom_tools import custom_input
from server.api.openai import shapes
from server.api.openai.chat_body import ChatBody
from server.api.openai.chunks import ChunkWriter, Json, envelope, whole_reply
from server.api.openai.echoes import verbose
from server.api.openai.framing import FRAMING
from server.api.openapi import describe
from server.api.replies import Reply, token_logprob
from server.events import CallArguments, CallEnd, CallStart, Event, Finished, Reasoning, Text, TokenLogprob
from server.request import ToolCall
from server.service.submission import Submission

router = APIRouter()


@router.post("/chat/completions", include_in_schema=False)
@router.post("/v1/chat/completions", openapi_extra=describe(ChatBody, shapes.ChatCompletion, streams=True))
async def chat_completions(http: Request) -> Response:
    """Answer a conversation, through the model's own chat template."""
    service = get_service(http)
    body = await read_body(http, ChatBody)
    request = body.translate(request_id(http), owner(http))
    submission = await while_connected(http, service.start(request))
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = envelope(f"chatcmpl-{request.id}", kind, service)
    extra = await verbose(service, body.verbose, [request], submission)
    if body.stream:
        return EventStream(
            submission, ChatWriter(head, body, submission, extra), FRAMING, merge=not body.return_sources
        )
    replies = await collect(http, submission)
    choices = [_choice(index, reply, body, request.logprobs is not None) for index, reply in enumerate(replies)]
    return await json_reply(lambda: whole_reply(head, choices, replies, request.n) | extra)


def _choice(index: int, reply: Reply, body: ChatBody, with_logprobs: bool) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls and body.functions:
        message["function_call"] = _call(reply.calls[0])["function"]
    elif reply.calls:
        message["tool_calls"] = [_custom(c) if c.name in body.custom_names else _call(c) for c in reply.calls]
    logprobs = {"content": map(token_logprob, reply.logprobs)} if with_logprobs else None
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": _reason(reply.finished, body)}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _custom(call: ToolCall) -> Json:
    return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": custom_input(call.arguments)}}


def _reason(finished: Finished, body: ChatBody) -> str:
    return "function_call" if body.functions and finished.reason == "tool_calls" else finished.reason


class ChatWriter(ChunkWriter):
    def __init__(self, head: Json, body: ChatBody, submission: Submission, last: Json) -> None:
        super().__init__(head, body, submission, last)
        self._chat = body
        self._custom_names = body.custom_names
        # By choice. A custom tool's input is known only once the JSON around it is whole.
        self._custom_calls: dict[int, tuple[CallStart, list[str]]] = {}

    def open(self) -> str:
        opening = {"delta": {"role": "assistant", "content": None}}
        return "".join(self.chunk(choice, opening) for choice in range(self._chat.choices))

    def content(self, choice: int, event: Event) -> str:
        match event:
            case Text(text, source) | Reasoning(text, source):
                fields = {"delta": {"content" if isinstance(event, Text) else "reasoning_content": text}}
                return self.chunk(choice, fields, **({"source": source} if self._chat.return_sources else {}))
            case CallStart(name=name) if name in self._custom_names:
                self._custom_calls[choice] = event, []
                return ""
            case CallArguments(_, text) if choice in self._custom_calls:
                self._custom_calls[choice][1].append(text)
                return ""
            case CallEnd(index) if choice in self._custom_calls:
                start, fragments = self._custom_calls.pop(choice)
                call = {"index": index, **_custom(ToolCall(start.id, start.name, "".join(fragments)))}
            case CallStart(index, call_id, name):
                self._custom_calls.pop(choice, None)
                call = {"index": index, **_call(ToolCall(call_id, name, ""))}
            case CallArguments(index, text):
                call = {"index": index, "function": {"arguments": text}}
            case _:
                return ""
        delta = {"function_call": call["function"]} if self._chat.functions else {"tool_calls": [call]}
        return self.chunk(choice, {"delta": delta})

    def finish_reason(self, finished: Finished) -> str:
        return _reason(finished, self._chat)

    def nothing(self) -> Json:
        return {"delta": {}}

    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json:
        return {"content": [token_logprob(token) for token in tokens]}
