"""Which turns, thoughts and tools of a Messages request the model gets to see."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from server.api.anthropic.schema import ContextManagement, MessagesBody, ToolResult, ToolUse, Trigger, Turn
from server.api.inputs.content import keep_thoughts, referenced_tools
from server.api.inputs.refusals import unsupported
from server.request import Message

# Clients replay unsigned thinking as ordinary text. Nothing is checked when it comes back.
SIGNATURE = "forerun"
_CARRYING = f"{SIGNATURE}:"


def signature_holding(thought: str) -> str:
    """For a thought that is not displayed. The next prompt needs it, and the server keeps nothing."""
    return _CARRYING + base64.b64encode(thought.encode(errors="replace")).decode()


def with_thought(block: Mapping[str, Any]) -> Mapping[str, Any]:
    match block:
        case {"type": "thinking", "signature": str(signature)} if signature.startswith(_CARRYING):
            with suppress(ValueError):
                return {**block, "thinking": base64.b64decode(signature.removeprefix(_CARRYING)).decode()}
    return block


def since_compaction(turns: Sequence[Turn]) -> list[Turn]:
    """A summary stands for all that came before it. A block with none is a compaction that failed."""
    kept: list[Turn] = []
    for turn in turns:
        if not isinstance(turn.content, list):
            kept.append(turn)
            continue
        blocks: list[Any] = []
        for block in turn.content:
            if not isinstance(block, dict) or block.get("type") != "compaction":
                blocks.append(block)
            elif block.get("tool_changes"):
                raise unsupported("tool_changes", "list the tools that are in effect in tools")
            elif block.get("content"):
                kept, blocks = [Turn(role="user", content=[block])], []
        if blocks or not turn.content:
            kept.append(turn.model_copy(update={"content": blocks}))
    return kept


def still_shown(turns: Sequence[Turn]) -> list[Turn]:
    """Without system messages that have been cleared, or that only change the configuration."""
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [
        turn
        for at, turn in enumerate(turns)
        if turn.role != "system" or (turn.content and not (turn.clear_at == "next_user_message" and at < last_user))
    ]


def check_edits(management: ContextManagement | None, context: int) -> None:
    """An edit that waits for more tokens than the context holds can never act."""
    for edit in (management and management.edits) or ():
        trigger = edit.trigger or Trigger()
        if not edit.type.startswith("clear_thinking") and (trigger.type != "input_tokens" or trigger.value < context):
            raise unsupported("context_management", "only thinking can be cleared, so shorten the history yourself")


def managed(messages: Sequence[Message], management: ContextManagement | None) -> Sequence[Message]:
    for edit in (management and management.edits) or ():
        keep = 1 if edit.keep is None else None if isinstance(edit.keep, str) else edit.keep.value
        if keep and edit.type.startswith("clear_thinking"):
            # A last user's message opens a turn in which nothing has been thought yet.
            messages = keep_thoughts(messages, keep + any(last.role == "user" for last in messages[-1:]))
    return messages


def deferred_tools(body: MessagesBody) -> set[str | None]:
    """A deferred tool waits for a reference to it. If the search is Anthropic's own, none could ever come."""
    tools = body.tools or []
    deferred = {tool.name for tool in tools if tool.defer_loading}
    if not deferred or any("tool_search" in (tool.type or "") for tool in tools):
        return set()
    return deferred - {*_tools_named(body.messages), body.tool_choice.name if body.tool_choice else None}


def _tools_named(turns: Sequence[Turn]) -> Iterator[str]:
    for block in (block for turn in turns if isinstance(turn.content, list) for block in turn.content):
        if isinstance(block, ToolUse):
            yield block.name
        else:
            yield from referenced_tools(block.content if isinstance(block, ToolResult) else [block])
