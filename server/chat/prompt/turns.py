"""Messages on their way to a template: guarded, with their arguments parsed."""

from dataclasses import dataclass
from typing import Any

from server.chat.dialects import Thinking
from server.chat.syntax.arguments.base import from_json
from server.chat.syntax.markers import Guard
from server.request import Message, Role


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    name: str = ""


def read_turn(message: Message, guard: Guard, thought_guard: Guard, thinking: Thinking) -> Turn:
    content, reasoning = message.content, message.reasoning
    if message.role == "assistant" and not reasoning and content.lstrip().startswith(thinking.open):
        # The client keeps thoughts in the content, as `--reasoning-format none` returns them.
        thought, closed, answer = content.lstrip().removeprefix(thinking.open).partition(thinking.close)
        if closed:
            content, reasoning = answer.lstrip("\n"), thought.strip("\n")
    calls = tuple(
        Call(guard.text(call.id), guard.text(call.name), _arguments(call.arguments, guard))
        for call in message.tool_calls
    )
    return Turn(
        message.role,
        guard.text(content),
        thought_guard.text(reasoning),
        calls,
        guard.text(message.tool_call_id),
        guard.text(message.name),
    )


def _arguments(text: str, guard: Guard) -> dict[str, Any]:
    """Broken arguments keep a fixed form: an error would come back on every later turn."""
    try:
        value = from_json(text.strip() or "{}")
        if isinstance(value, str):
            value = from_json(value)
        if value is None or isinstance(value, dict):
            return dict(guard.value(value or {}))
    except (ValueError, RecursionError):
        pass
    return {"raw_arguments": guard.text(text)}
