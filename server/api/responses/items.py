"""From input items to messages. One assistant turn is several items: its reasoning, its text and each call."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from server.api.inputs.content import Content, read_content, unread_note
from server.api.inputs.custom_tools import custom_arguments
from server.api.inputs.fields import arguments_text
from server.api.responses.schema import Item
from server.api.responses.tools import flat_name
from server.errors import RequestError
from server.request import AttachedImage, Message, ToolCall

# These hold no text for the model. Their tools are offered, or they are traces of tools that another provider ran.
_WORDLESS = (
    "additional_tools",
    "configuration_update",
    "tool_search_output",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
)


@dataclass
class _Turn:
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    images: list[AttachedImage] = field(default_factory=list)

    def takes(self, piece: Message) -> bool:
        """Text after text, and reasoning after an answer, begin the next turn."""
        if piece.reasoning:
            return not (self.text or self.calls)
        return bool(piece.tool_calls or self.calls or not self.text)

    def add(self, piece: Message) -> None:
        self.reasoning += filter(None, [piece.reasoning])
        self.text += filter(None, [piece.content])
        self.calls += piece.tool_calls
        self.images += piece.images

    def message(self) -> Message:
        text, reasoning = "".join(self.text), "\n".join(self.reasoning)
        return Message("assistant", text, reasoning, tuple(self.calls), images=tuple(self.images))


def to_messages(items: Iterable[Item]) -> list[Message]:
    turns: list[Message | _Turn] = []
    for piece in filter(None, map(_piece, items)):
        if piece.role != "assistant":
            turns.append(piece)
            continue
        turn = turns[-1] if turns else None
        if not (isinstance(turn, _Turn) and turn.takes(piece)):
            turns.append(turn := _Turn())
        turn.add(piece)
    return [turn.message() if isinstance(turn, _Turn) else turn for turn in turns]


def _piece(item: Item) -> Message | None:
    kind = item.kind
    if kind == "message":
        if item.role is None:
            raise RequestError("Each message in input needs a role.", param="input")
        return read_content(item.content).message("system" if item.role == "developer" else item.role)
    if kind == "agent_message":
        said = read_content(
            [_opened(part) for part in item.content] if isinstance(item.content, list) else item.content
        )
        return said.message("user", content=f"Message from {item.author or 'another agent'}:\n{said.text}")
    if kind == "reasoning":
        reasoning = read_content(item.content).text or read_content(item.summary).text
        return Message("assistant", reasoning=reasoning) if reasoning else None
    if kind in ("function_call", "custom_tool_call") or (kind.endswith("_call") and item.call_id):
        return Message("assistant", tool_calls=(_call(item),))
    if kind.endswith("_call_output") or (kind == "tool_search_output" and item.call_id):
        return _output(item).message("tool", tool_call_id=item.call_id or item.id or "")
    if kind.endswith("_call") or kind in _WORDLESS:
        return None
    if "compaction" in kind:
        problem = (
            "input holds history that another provider compacted and encrypted, which cannot be read here. "
            "Send the earlier messages or a summary as text, or start a new conversation."
        )
        raise RequestError(problem, param="input", code="unsupported_content")
    if kind.startswith("input_") or kind in ("text", "output_text"):
        raise RequestError("input holds a bare content part. Put it in the content of a message.", param="input")
    note = unread_note("item")
    return note.message("user")


def _opened(part: Mapping[str, Any] | str) -> Mapping[str, Any] | str:
    """Only OpenAI encrypts what agents send each other. Here the field holds the text that our model wrote."""
    hidden = None if isinstance(part, str) else part.get("encrypted_content")
    return hidden if isinstance(hidden, str) else part


def _call(item: Item) -> ToolCall:
    """Besides our own calls, a session that began on OpenAI replays those of its shell and patch tools."""
    if item.kind == "custom_tool_call":
        arguments = custom_arguments(item.input)
    else:
        arguments = arguments_text(item.arguments or item.action or item.operation)
    name = flat_name(item.name or item.kind.removesuffix("_call"), item.namespace)
    return ToolCall(item.call_id or item.id or "", name, arguments)


def _output(item: Item) -> Content:
    output = item.output
    if item.tools is not None:
        return Content(
            f"These tools are now available: {', '.join(tool.name or tool.type for tool in item.listed_tools)}"
        )
    parts = [output] if isinstance(output, dict) else output
    if output is None or isinstance(output, str):
        return Content(output or "")
    if isinstance(parts, list) and all(isinstance(part, dict) and "type" in part for part in parts):
        return read_content(parts)
    return Content(json.dumps(output, ensure_ascii=False))
