"""What a chat template can render, and how it wants to be given it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from server.chat.dialects import GENERIC, THINK, Dialect, Thinking
from server.chat.prompt.switches import Switches
from server.chat.prompt.turns import Call, Turn
from server.chat.syntax.arguments.base import to_json

# How a template wants a call's arguments. Given an object, some print its values as Python does.
ArgumentForm = Literal["object", "text", "values as text"]
_UNTRAINED = replace(THINK, native=False)


@dataclass(frozen=True)
class TemplateTraits:
    """The defaults are what the plainest template manages: users and the assistant, strictly in turn."""

    content_as_parts: bool = False
    system: bool = False
    # A system message keeps its place further on in the conversation.
    late_system: bool = False
    # The system text is still there when the conversation ends with a tool's result.
    system_with_results: bool = False
    # One role may speak twice running.
    repeats: bool = False
    # A conversation need not have a user's message first.
    any_start: bool = False
    # It may end with a call that has no result.
    any_end: bool = True
    # What starts the assistant's turn.
    header: str = ""
    # What starts the user's turn, and the assistant's.
    turn_starts: tuple[str, ...] = ()

    thinking: Thinking = _UNTRAINED
    # Other tags with which it may open a thought, as at another effort.
    other_thinking: tuple[Thinking, ...] = ()
    switches: Switches = field(default_factory=Switches)
    # The template knows of thoughts. Otherwise they are only recognised, if a model writes one anyway.
    thinks: bool = False
    # The key of a message under which the template finds its reasoning. Without one, it goes in the content.
    reasoning_key: str | None = None
    # An assistant's message must have that key, even with no reasoning.
    needs_reasoning: bool = False

    dialect: Dialect = GENERIC
    lists_tools: bool = False
    # If not, earlier calls go in the content, in the dialect's form.
    writes_calls: bool = False
    tool_role: bool = False
    quotes_results: bool = False
    arguments: ArgumentForm = "object"
    short_ids: bool = False
    parallel_calls: bool = False
    # An assistant's text stays in front of its calls.
    text_with_calls: bool = False
    user_after_result: bool = False


def template_messages(turns: Iterable[Turn], traits: TemplateTraits) -> list[dict[str, Any]]:
    """Templates ask whether a key is there, so empty ones are left out."""
    messages, reasoning_key = [], traits.reasoning_key or "reasoning_content"
    for turn in turns:
        optional = {
            reasoning_key: turn.reasoning,
            "tool_calls": [_call(call, traits) for call in turn.calls],
            "tool_call_id": _id(turn.call_id, traits) if turn.role == "tool" else "",
            "name": turn.name,
        }
        content = [{"type": "text", "text": turn.content}] if traits.content_as_parts else turn.content
        needed = {reasoning_key: ""} if traits.needs_reasoning and turn.role == "assistant" else {}
        messages.append({"role": turn.role, "content": content} | needed | {k: v for k, v in optional.items() if v})
    return messages


def _call(call: Call, traits: TemplateTraits) -> dict[str, Any]:
    arguments: Any = call.arguments
    if traits.arguments == "text":
        arguments = to_json(arguments)
    elif traits.arguments == "values as text":
        arguments = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
    return {"type": "function", "function": {"name": call.name, "arguments": arguments}, "id": _id(call.id, traits)}


def _id(given: str, traits: TemplateTraits) -> str:
    if not traits.short_ids or (len(given) == 9 and given.isalnum()):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
