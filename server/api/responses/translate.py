"""From a Responses body to the internal request."""

from dataclasses import replace

from server.api.inputs.content import keep_thoughts, refuse_unread
from server.api.inputs.fields import json_format, with_verbosity
from server.api.inputs.refusals import unsupported
from server.api.responses.items import to_messages
from server.api.responses.schema import Format, Item, ResponsesBody, ToolChoice
from server.api.responses.tools import Toolbox, flat_name
from server.errors import RequestError
from server.request import Conversation, GenerationRequest, Message


def translate(body: ResponsesBody, items: list[Item], request_id: str, owner: str) -> tuple[GenerationRequest, Toolbox]:
    """`items` is the whole history, with the stored part put in."""
    toolbox = Toolbox(body.tools or [], [tool for item in items for tool in item.listed_tools])
    context = body.reasoning and body.reasoning.context
    thoughts = {"preserve_reasoning": True} if context == "all_turns" else {}
    opening = [Message("system", body.instructions)] if body.instructions else []
    messages = (*opening, *to_messages(items))
    conversation = Conversation(
        messages=keep_thoughts(messages, 1) if context == "current_turn" else messages,
        tools=tuple(toolbox.tools.values()),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        template_kwargs=thoughts | (body.chat_template_kwargs or {}),
        reasoning_effort=_effort(body, items),
        reasoning_budget=body.reasoning_budget_tokens,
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
        input=with_verbosity(conversation, body.text.verbosity if body.text else None),
        max_tokens=body.token_limit(body.max_output_tokens),
        logprobs=body.logprobs,
        output_format=json_format(wanted.type, wanted.json_schema, "text.format.schema", wanted.strict),
        **body.engine_options(owner),
    )
    return request, toolbox


def _effort(body: ResponsesBody, items: list[Item]) -> str | None:
    """The last update's, or else the request's."""
    updates = [item for item in items if item.kind == "configuration_update"]
    if any(update.text or update.tools for update in updates):
        raise unsupported("configuration_update", "it can change only reasoning, so send text and tools in the request")
    configs = (body.reasoning, *(update.reasoning for update in updates))
    return next((config.effort for config in reversed(configs) if config and config.effort), None)


def _choose(conversation: Conversation, choice: ToolChoice) -> Conversation:
    if choice.type == "allowed_tools":
        allowed = {flat_name(tool.name, tool.namespace) for tool in choice.tools or [] if tool.name}
        tools = tuple(tool for tool in conversation.tools if tool.name in allowed)
        return replace(conversation, tools=tools, tool_choice=choice.mode or "auto")
    if choice.type not in ("function", "custom") or not choice.name:
        raise RequestError("tool_choice must name a function or a custom tool.", param="tool_choice")
    return replace(conversation, tool_choice="required", named_tool=flat_name(choice.name, choice.namespace))
