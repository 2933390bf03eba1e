"""Llama 3.1 to 3.3, whose whole reply is one JSON object with no marker; and Functionary, which is built on it."""

from server.chat.dialects.dialect import JSON_NAME, Dialect
from server.chat.syntax.frames import Frame, Varying

LLAMA = Dialect(
    "llama3",
    opener=Frame(Varying(r"(?:<\|python_tag\|>)?\{", "{")),
    before_name=Frame(Varying(r'(?:"type": ?"function",\s{0,8})?"name"', '"name"'), *JSON_NAME.parts[1:]),
    after_name=Frame('"', ",", Varying('"parameters"|"arguments"', ' "parameters"'), ":"),
    gap=" ",
    close=Frame("}"),
    opener_is_sure=False,
    inline=False,
)
FUNCTIONARY = Dialect(
    "functionary-3.1",
    opener=Frame("<function"),
    before_name=Frame("="),
    after_name=Frame(">"),
    close=Frame("</function>"),
    separator=Frame("<function"),
    opener_is_sure=False,
)
