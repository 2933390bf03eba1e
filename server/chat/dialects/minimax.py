"""MiniMax M2 and MiniCPM5: XML tags with names as attributes."""

from server.chat.dialects.dialect import Dialect
from server.chat.syntax.arguments.tagged import Tagged
from server.chat.syntax.frames import Frame

MINIMAX = Dialect(
    "minimax-m2",
    opener=Frame("<minimax:tool_call>", "\n<invoke"),
    before_name=Frame(' name="'),
    after_name=Frame('">'),
    arguments=Tagged(Frame('\n<parameter name="'), Frame('">'), "</parameter>", ("</invoke>", "</minimax:tool_call>")),
    close=Frame("\n</invoke>"),
    separator=Frame("\n<invoke"),
    end=Frame("\n</minimax:tool_call>"),
)
MINICPM = Dialect(
    "minicpm5",
    opener=Frame("<function"),
    before_name=Frame(' name="'),
    after_name=Frame('">'),
    arguments=Tagged(Frame('<param name="'), Frame('">'), "</param>", ("</function>",), cdata=True),
    close=Frame("</function>"),
    separator=Frame("\n<function"),
    opener_is_sure=False,
)
