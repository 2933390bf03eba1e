"""GLM 4.5 to 4.7, Hy3 and K2 Horizon: a bare name, then tags for each key and each value."""

from server.chat.dialects.dialect import NOTHING, Dialect, Thinking
from server.chat.syntax.arguments.tagged import Tagged
from server.chat.syntax.frames import Frame

GLM = Dialect(
    "glm",
    opener=Frame("<tool_call>"),
    arguments=Tagged(Frame("<arg_key>"), Frame("</arg_key>", "<arg_value>"), "</arg_value>", ("</tool_call>",)),
    close=Frame("</tool_call>"),
    separator=Frame("<tool_call>"),
    opener_is_sure=False,
)


def _in_one_block(name: str, tag: str, after_name: Frame = NOTHING) -> Dialect:
    """`tag` says how the family spells the name of a tag."""
    calls, call, key, value = map(tag.format, ("tool_calls", "tool_call", "arg_key", "arg_value"))
    return Dialect(
        name,
        opener=Frame(f"<{calls}>", f"\n<{call}>"),
        after_name=after_name,
        arguments=Tagged(
            Frame(f"\n<{key}>"), Frame(f"</{key}>", f"\n<{value}>"), f"</{value}>", (f"</{call}>", f"</{calls}>")
        ),
        close=Frame(f"\n</{call}>"),
        separator=Frame(f"\n<{call}>"),
        end=Frame(f"\n</{calls}>"),
    )


HY3 = _in_one_block("hy3", "{}:opensource", Frame("<tool_sep:opensource>"))
HY3_THINKING = Thinking("<think:opensource>", "</think:opensource>")
HORIZON = _in_one_block("k2-horizon", "ifm|{}")
HORIZON_THINKING = [Thinking(f"<ifm|{tag}>", f"</ifm|{tag}>") for tag in ("think", "think_fast", "think_faster")]
