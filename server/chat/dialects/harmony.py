"""gpt-oss: a reply is a run of messages, and each one's header says whether it is a thought, a call or the answer."""

import regex

from server.chat.dialects.dialect import Dialect, Headers, Thinking
from server.chat.syntax.frames import SPACE, Frame, Varying

_CHANNEL = r"(?:<\|channel\|>(?:commentary|analysis))?"
_CONTENT_TYPE = r" ?(?:<\|constrain\|> ?)?(?:json)?"
_MARKER = rf"{SPACE}?<\|(?:start|channel|constrain|message)\|>"
_RECIPIENT = rf"{SPACE}?to=[^\s<]{{1,256}}(?=[\s<])"
_NAME = rf"{SPACE}?(?:assistant|analysis|commentary|final)"
# Other text is part of a header only if the header soon goes on. Otherwise it is the start of the body.
_ODD_PART = r"(?!to=)[^<]{1,40}?(?=<\|(?:channel|constrain|message)\|>|to=)"


def _is_thought(header: str) -> bool:
    """What is not clearly meant for the user counts as a thought, after which the model can still answer."""
    _, named, channel = header.rpartition("<|channel|>")
    if channel.lstrip().startswith("final"):
        return False
    to_other = regex.search("to=(?!assistant|user)", header)
    return bool(to_other) or (not channel.lstrip().startswith("commentary") if named else "analysis" in header)


# Templates name the recipient before the channel, and models mostly after it.
HARMONY = Dialect(
    "gpt-oss",
    opener=Frame(Varying(rf"{_CHANNEL} ?to=functions", " to=functions")),
    before_name=Frame("."),
    after_name=Frame(
        Varying(
            rf" ?{_CHANNEL}(?:{_CONTENT_TYPE}| code){_CHANNEL} ?<\|message\|>", "<|channel|>commentary json<|message|>"
        )
    ),
    inline=False,
)
HARMONY_THINKING = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    resume=Frame("<|start|>assistant"),
    answer=Frame(
        Varying(rf"<\|channel\|>(?:final|commentary){_CONTENT_TYPE}<\|message\|>", "<|channel|>final<|message|>")
    ),
    headers=Headers(
        parts=regex.compile("|".join((_MARKER, _RECIPIENT, _NAME, _ODD_PART))),
        first_parts=regex.compile(rf"{_MARKER}|{_RECIPIENT}|{_NAME}(?={_MARKER})"),
        starts=("<|start|>", "<|channel|>"),
        ends=("<|message|>",),
        is_thought=_is_thought,
    ),
    efforts=("low", "medium", "high"),
    short="<|channel|>",
)
