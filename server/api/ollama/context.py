"""The `context` with which /api/generate goes on from an earlier reply.

Ollama's is that conversation's tokens. Clients only send it back, so ours is its messages, three bytes to a number. The
next prompt then goes through the chat template, and finds its cache, as a chat's does.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import TypeAdapter

from server.errors import RequestError
from server.request import IMAGE_MARK, Message

_MESSAGES = TypeAdapter(list[tuple[Literal["system", "user", "assistant"], str]])
_WIDTH = 3


def to_context(messages: Sequence[Message]) -> list[int]:
    data = _MESSAGES.dump_json([(each.role, IMAGE_MARK.sub("", each.content)) for each in messages])  # type: ignore[misc]
    return [int.from_bytes(data[at : at + _WIDTH].ljust(_WIDTH)) for at in range(0, len(data), _WIDTH)]


def from_context(context: Sequence[int]) -> list[Message]:
    try:
        pairs = _MESSAGES.validate_json(b"".join(number.to_bytes(_WIDTH) for number in context) or b"[]")
    except (ValueError, OverflowError):
        raise RequestError("context is not from a reply of this server. Leave it out, or use /api/chat.") from None
    return [Message(role, content) for role, content in pairs]
