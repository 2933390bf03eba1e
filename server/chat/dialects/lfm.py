"""LFM2 and LFM2.5: a list of Python calls."""

from server.chat.dialects.dialect import Dialect
from server.chat.syntax.arguments.keywords import Keywords
from server.chat.syntax.frames import Frame, Varying

LFM2 = Dialect(
    "lfm2",
    opener=Frame("<|tool_call_start|>", "["),
    before_name=Frame(""),
    after_name=Frame("("),
    arguments=Keywords(),
    close=Frame(")"),
    separator=Frame(Varying(",", ", ")),
    end=Frame("]", "<|tool_call_end|>"),
    sign="List of tools: ",
)
