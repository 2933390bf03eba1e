"""From Ollama's bodies to the internal request."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from server.api.inputs.content import read_content
from server.api.inputs.fields import arguments_text, stop_strings
from server.api.inputs.refusals import unsupported
from server.api.ollama.context import from_context
from server.api.ollama.schema import ChatBody, ChatMessage, GenerateBody, Options, Writing
from server.errors import RequestError
from server.request import Conversation, GenerationRequest, Message, OutputFormat, Scope, Tool, ToolCall


def chat_input(body: ChatBody) -> Conversation:
    tools = tuple(tool.function.translate() for tool in body.tools or ())
    return _conversation(body, list(_paired(body.messages or ())), tools)


def generate_input(body: GenerateBody) -> Conversation | str:
    if body.raw or body.suffix:
        # Front ends send a system text with every request, and an infill prompt has no place for one.
        for name in ("images", "context", *["system", "suffix"] * bool(body.raw)):
            if getattr(body, name):
                raise unsupported(name, f"it cannot go together with {'raw' if body.raw else 'suffix'}")
        return body.prompt or ""
    messages = from_context(body.context or ())
    if body.system:
        messages = [Message("system", body.system), *(each for each in messages if each.role != "system")]
    return _conversation(body, [*messages, _message(ChatMessage(role="user", content=body.prompt, images=body.images))])


def translate(body: Writing, source: Conversation | str, request_id: str, owner: str) -> GenerationRequest:
    options = body.options or Options.model_validate({})
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    schema = {"type": "object"} if body.format == "json" else body.format
    return GenerationRequest(
        request_id,
        source,
        sampling=options.sampling(),
        max_tokens=options.num_predict if (options.num_predict or 0) > 0 else None,
        stop=stop_strings(options.stop),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        # Ollama's grammars keep a schema's order, and prompts rely on that.
        output_format=OutputFormat(schema, ordered=True) if isinstance(schema, dict) else None,
        scope=Scope(owner),
    )


def _conversation(body: Writing, messages: Sequence[Message], tools: tuple[Tool, ...] = ()) -> Conversation:
    thinking, effort = (True, body.think) if isinstance(body.think, str) else (body.think, None)
    return Conversation(tuple(messages), tools, thinking=thinking, reasoning_effort=effort)


def _message(given: ChatMessage) -> Message:
    content = read_content([*({"type": "image", "data": data} for data in given.images or ()), given.content or ""])
    return content.message(given.role, reasoning=given.thinking or "", name=given.tool_name or "")


def _paired(messages: Sequence[ChatMessage]) -> Iterator[Message]:
    """Most clients keep no ids. A result then answers the first open call to the tool that it names, or to any."""
    numbers, waiting, queues = count(), set[str](), defaultdict[str | None, deque[str]](deque)

    def first_open(name: str | None) -> str:
        queue = queues[name]
        while queue and queue[0] not in waiting:
            queue.popleft()
        return queue[0] if queue else ""

    for given in messages:
        message = _message(given)
        if given.role == "tool":
            own = given.tool_call_id or ""
            answered = own if own in waiting else first_open(given.tool_name) or first_open(None) or own
            waiting.discard(answered)
            yield replace(message, tool_call_id=answered)
            continue
        calls = tuple(
            ToolCall(call.id or f"call{next(numbers):05}", call.function.name, arguments_text(call.function.arguments))
            for call in given.tool_calls or ()
        )
        waiting = {call.id for call in calls}
        queues.clear()
        for call in calls:
            queues[call.name].append(call.id)
            queues[None].append(call.id)
        yield replace(message, tool_calls=calls)
