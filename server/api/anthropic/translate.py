"""From a Messages body to the internal request."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from server.api.anthropic.history import deferred_tools, managed, since_compaction, still_shown, with_thought
from server.api.anthropic.schema import MessagesBody, OutputConfig, ToolChoice, ToolResult, ToolUse, Turn
from server.api.inputs.content import Content, GivenContent, read_content, refuse_unread, thinking_text
from server.api.inputs.fields import arguments_text, stop_strings
from server.api.inputs.refusals import unknown_tool_type
from server.errors import RequestError
from server.request import Conversation, GenerationRequest, Message, OutputFormat, Tool, ToolCall

logger = logging.getLogger(__name__)

# Claude Code opens its system text with a line of billing fields that changes, and so would defeat the cache.
_NONCE = re.compile(r"\A\s*x-anthropic-billing-header:(?:[ \t]*[\w.-]+=(?:[^;\n]*;|\S*))*\s*", re.IGNORECASE)
_THINKING = {"enabled": True, "disabled": False}


def translate(body: MessagesBody, request_id: str, owner: str) -> GenerationRequest:
    config = body.output_config or OutputConfig()
    output = config.format or body.output_format
    configs = (config, *(turn.output_config for turn in body.messages))
    return GenerationRequest(
        id=request_id,
        input=_conversation(body, next((each.effort for each in reversed(configs) if each and each.effort), None)),
        max_tokens=body.token_limit(),
        stop=stop_strings(body.stop_sequences),
        output_format=OutputFormat(output.json_schema) if output else None,
        **body.engine_options(owner),
    )


def without_nonce(system: str) -> str:
    return _NONCE.sub("", system)


def _conversation(body: MessagesBody, effort: str | None) -> Conversation:
    system = _read(body.system)
    opening = [system.message("system", content=text)] if (text := without_nonce(system.text)) else []
    said = [message for turn in still_shown(since_compaction(body.messages)) for message in _messages(turn)]
    messages = (*opening, *managed(said, body.context_management))
    refuse_unread(messages, "messages")
    choice = body.tool_choice or ToolChoice()
    if choice.type == "tool" and not choice.name:
        raise RequestError("tool_choice.name: a choice of type tool must name the tool.", param="tool_choice.name")
    return Conversation(
        messages=messages,
        tools=tuple(_tools(body)),
        tool_choice="required" if choice.type in ("any", "tool") else choice.type,
        named_tool=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        template_kwargs=body.chat_template_kwargs or {},
        thinking=_THINKING.get(body.thinking.type) if body.thinking else None,
        thinks_unasked=body.thinking is not None or effort is not None,
        reasoning_effort=effort,
        reasoning_budget=body.thinking.budget_tokens if body.thinking else None,
    )


def _tools(body: MessagesBody) -> Iterator[Tool]:
    deferred = deferred_tools(body)
    for index, tool in enumerate(body.tools or []):
        if tool.type not in (None, "custom"):
            if tool.input_schema is not None or tool.type == "function":
                raise unknown_tool_type(f"tools[{index}].type")
            logger.debug("Skipped a tool that only Anthropic's models know")
        elif not tool.name:
            raise RequestError(f"tools[{index}].name: a tool needs a name.", param=f"tools[{index}].name")
        elif tool.name not in deferred:
            yield Tool(tool.name, tool.description or "", tool.input_schema or {}, bool(tool.strict))


def _messages(turn: Turn) -> list[Message]:
    if not isinstance(turn.content, list):
        return [Message(turn.role, turn.content or "")]
    parts = [with_thought(block) for block in turn.content if isinstance(block, dict)]
    calls = tuple(ToolCall(b.id, b.name, arguments_text(b.input)) for b in turn.content if isinstance(b, ToolUse))
    results = [_result(block) for block in turn.content if isinstance(block, ToolResult)]
    content = _read(parts)
    if turn.role == "assistant":
        return [content.message("assistant", reasoning=thinking_text(parts), tool_calls=calls), *results]
    if calls:
        raise RequestError("A tool_use block belongs in an assistant message.", param="messages")
    # Results come first whatever their place, because templates want them straight after the calls.
    return [*results, content.message(turn.role)] if content.text or not results else results


def _result(block: ToolResult) -> Message:
    content = _read(block.content)
    text = content.text or ("Error" if block.is_error else "")
    return content.message("tool", content=text, tool_call_id=block.tool_use_id)


def _read(content: GivenContent) -> Content:
    if content is None or isinstance(content, str):
        return read_content(content)
    return read_content([inner for part in content for inner in ([part] if isinstance(part, str) else _opened(part))])


def _opened(part: Mapping[str, Any]) -> Sequence[Mapping[str, Any] | str]:
    """The parts inside the blocks that only this protocol has. Any other block is returned as it is."""
    labels = [label for key in ("title", "source", "context") if isinstance(label := part.get(key), str)]
    match part:
        case {"type": "document", "source": {"type": "text", "data": inner} | {"type": "content", "content": inner}} | {
            "type": "search_result" | "compaction",
            "content": inner,
        }:
            inner = inner if isinstance(inner, list) else [inner]
            return [*labels, *inner] if all(isinstance(item, str | dict) for item in inner) else [part]
        case {"type": "document"}:
            return [*labels, part]
        case {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):
            # A trace of a tool that Anthropic ran. What it found is in the text that follows.
            return []
    return [part]
