"""Gemma 4."""

from server.chat.dialects.dialect import Dialect, Thinking
from server.chat.syntax.arguments.bare_keys import BareKeys
from server.chat.syntax.frames import Frame

GEMMA = Dialect(
    "gemma4",
    opener=Frame("<|tool_call>", "call"),
    before_name=Frame(":"),
    arguments=BareKeys('<|"|>'),
    close=Frame("<tool_call|>"),
    separator=Frame("<|tool_call>", "call"),
)
GEMMA_THINKING = Thinking("<|channel>thought", "<channel|>", short="<|channel>")
