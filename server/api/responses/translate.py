"""From a Responses body to the internal request."""

from dataclasses import replace

from server.api.content import refuse_unread
from server.api.fields import json_format, token_limit
from server.api.responses.items import to_messages
from server.api.responses.schema import Format, Item, ResponsesBody, ToolChoice
from server.api.responses.tools import Toolbox, flat_name
from server.errors import RequestError
from server.request import Conversation, GenerationRequest, Message

_UNSUPPORTED = {
    "background": "stream the response instead",
    "conversation": "send previous_response_id, or the whole history",
    "prompt": "send its text as instructions",
    "response_format": "send it as text.format",
    "top_logprobs": "use /v1/chat/completions",
}


def translate(body: ResponsesBody, items: list[Item], request_id: str, owner: str) -> tuple[GenerationRequest, Toolbox]:
    """`items` is the whole history, with the stored part put in."""
    for name, advice in _UNSUPPORTED.items():
        if getattr(body, name):
            raise RequestError(f"{name} is not supported: {advice}.", param=name, code="unsupported_parameter")
    toolbox = Toolbox([*(body.tools or []), *(tool for item in items for tool in item.tools or [])])
    opening = [Message("system", body.instructions)] if body.instructions else []
    conversation = Conversation(
        messages=(*opening, *to_messages(items)),
        tools=tuple(toolbox.tools.values()),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        template_kwargs=body.chat_template_kwargs or {},
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )
    if not conversation.messages:
        raise RequestError("input: there is no message to answer.", param="input")
    refuse_unread(conversation.messages, "input")
    if isinstance(body.tool_choice, ToolChoice):
        conversation = _choose(conversation, body.tool_choice)
    elif body.tool_choice:
        conversation = replace(conversation, tool_choice=body.tool_choice)
    wanted = (body.text and body.text.format) or Format()
    request = GenerationRequest(
        id=request_id,
        input=conversation,
        max_tokens=token_limit(body.max_output_tokens),
        output_format=json_format(wanted.type, wanted.json_schema, "text.format.schema"),
        owner=owner,
        **body.engine_options(),
    )
    return request, toolbox


def _choose(conversation: Conversation, choice: ToolChoice) -> Conversation:
    if choice.type == "allowed_tools":
        allowed = {flat_name(tool.name, tool.namespace) for tool in choice.tools or [] if tool.name}
        tools = tuple(tool for tool in conversation.tools if tool.name in allowed)
        return replace(conversation, tools=tools, tool_choice=choice.mode or "auto")
    if choice.type not in ("function", "custom") or not choice.name:
        raise RequestError("tool_choice must name a function or a custom tool.", param="tool_choice")
    return replace(conversation, tool_choice="required", named_tool=flat_name(choice.name, choice.namespace))
