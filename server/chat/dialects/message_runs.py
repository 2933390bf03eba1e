"""Solar, Inkling and muse: as for gpt-oss, a reply is a run of messages, whose headers say what each one is."""

import regex

from server.chat.dialects.dialect import JSON_NAME, Dialect, Headers, Thinking
from server.chat.dialects.json_lists import ID
from server.chat.syntax.arguments.tagged import Tagged
from server.chat.syntax.frames import Frame, Varying, escape

# A header repeats the name of the tool, but the one inside the call counts.
_RECIPIENT = r"[^\s<]{1,256}"


def _messages(thought: str, answer: str, close: str, start: str, role: str = "") -> Thinking:
    """For a family in which one marker says what a message is, and ends its header."""
    markers = "|".join(map(escape, (start, thought, answer)))
    parts = regex.compile(f"{markers}|{role}" if role else markers)
    headers = Headers(parts, regex.compile(markers), (start,), (thought, answer), lambda text: text.endswith(thought))
    return Thinking(thought, close, resume=Frame(start + role), answer=Frame(answer), headers=headers)


SOLAR = Dialect(
    "solar",
    opener=Frame("<|tool_calls|>", "<|tool_call:begin|>"),
    before_name=Frame(Varying(ID, "a1b2c3d4e5"), "<|tool_call:name|>"),
    after_name=Frame("<|tool_call:args|>"),
    close=Frame("<|tool_call:end|>"),
    separator=Frame("<|tool_call:begin|>"),
    inline=False,
)
SOLAR_THINKING = _messages("<|think|>", "<|content|>", "<|end|>", "<|begin|>", "assistant")

_INKLING_OPENER = Frame(Varying(_RECIPIENT, "tool"), "<|content_invoke_tool_json|>", "{")
INKLING = Dialect(
    "inkling",
    opener=_INKLING_OPENER,
    before_name=JSON_NAME,
    after_name=Frame('"', ",", '"args"', ":"),
    close=Frame("}", "<|end_message|>"),
    separator=Frame("<|message_model|>") + _INKLING_OPENER,
    inline=False,
)
INKLING_THINKING = _messages("<|content_thinking|>", "<|content_text|>", "<|end_message|>", "<|message_model|>")

_MUSE_OPENER = Frame(Varying(f"to={_RECIPIENT}", " to=tool"), "<|message|>", "<atem:function_calls>", "\n<atem:invoke")
MUSE = Dialect(
    "muse",
    opener=_MUSE_OPENER,
    before_name=Frame(' name="'),
    after_name=Frame('">'),
    arguments=Tagged(
        Frame('\n<atem:parameter name="'),
        Frame('">'),
        "</atem:parameter>",
        ("</atem:invoke>", "</atem:function_calls>"),
    ),
    close=Frame("\n</atem:invoke>", "\n</atem:function_calls>"),
    separator=Frame("<|eom|>", "<|start|>assistant") + _MUSE_OPENER,
    inline=False,
)
_MUSE_HEADER = rf"<\|start\|>|<\|message\|>| ?to={_RECIPIENT}(?=<)"
MUSE_THINKING = Thinking(
    " to=self<|message|>",
    "<|eom|>",
    resume=Frame("<|start|>assistant"),
    answer=Frame(" to=user<|message|>"),
    headers=Headers(
        regex.compile(f"{_MUSE_HEADER}|assistant"),
        regex.compile(_MUSE_HEADER),
        ("<|start|>",),
        ("<|message|>",),
        lambda header: "to=self<" in header,
    ),
)
