"""Hermes, Qwen 2.5, Qwen 3, Granite 4 and others: a JSON object after a tag."""

from dataclasses import replace

from server.chat.dialects.dialect import JSON_ARGUMENTS, JSON_NAME, Dialect
from server.chat.syntax.frames import Frame

HERMES = Dialect(
    "hermes",
    opener=Frame("<tool_call>", "\n{"),
    before_name=JSON_NAME,
    after_name=JSON_ARGUMENTS,
    gap=" ",
    close=Frame("}", "\n</tool_call>"),
    separator=Frame("\n<tool_call>", "\n{"),
)
MINIMAX_M1 = replace(
    HERMES,
    name="minimax-m1",
    opener=Frame("<tool_calls>", "\n{"),
    close=Frame("}"),
    separator=Frame("\n{"),
    end=Frame("\n</tool_calls>"),
)
GIGACHAT = replace(
    HERMES, name="gigachat-3.1", opener=Frame("<|function_call|>", "{"), close=Frame("}"), separator=None
)
GIGACHAT_3 = replace(GIGACHAT, name="gigachat-3", opener=Frame("<|message_sep|>\n\nfunction call<|role_sep|>", "\n{"))
