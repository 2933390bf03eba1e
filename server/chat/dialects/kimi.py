"""Kimi: JSON between special tokens in K2, and tags that are made of special tokens in K3."""

from server.chat.dialects.dialect import Dialect, Thinking
from server.chat.syntax.arguments.tagged import Tagged
from server.chat.syntax.frames import Frame, Varying

KIMI = Dialect(
    "kimi-k2",
    opener=Frame("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    before_name=Frame("functions."),
    after_name=Frame(Varying(":[0-9]{1,6}", ":0"), "<|tool_call_argument_begin|>"),
    close=Frame("<|tool_call_end|>"),
    separator=Frame("<|tool_call_begin|>"),
    end=Frame("<|tool_calls_section_end|>"),
)

# A K3 message always holds a response, so a thought ends with its start, and calls start with its end.
_END_OF_RESPONSE, _END_OF_MESSAGE = "<|close|>response<|sep|>", "<|close|>message<|sep|>"
KIMI_K3 = Dialect(
    "kimi-k3",
    opener=Frame(f"{_END_OF_RESPONSE}<|open|>tools<|sep|>", "<|open|>call"),
    before_name=Frame(' tool="'),
    after_name=Frame('"', Varying('(?:index="[0-9]{1,6}")?', ' index="1"'), "<|sep|>"),
    arguments=Tagged(
        Frame('<|open|>argument key="'),
        Frame('"', ' type="string"<|sep|>'),
        "<|close|>argument<|sep|>",
        ("<|close|>call<|sep|>", "<|close|>tools<|sep|>"),
        after_key_if_json=Frame(
            '"', Varying('type="(?:number|integer|boolean|null|array|object)"', ' type="number"'), "<|sep|>"
        ),
    ),
    close=Frame("<|close|>call<|sep|>"),
    separator=Frame("<|open|>call"),
    end=Frame("<|close|>tools<|sep|>", _END_OF_MESSAGE),
)
KIMI_K3_THINKING = Thinking(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|><|open|>response<|sep|>",
    wrappers=(_END_OF_RESPONSE + _END_OF_MESSAGE,),
)
