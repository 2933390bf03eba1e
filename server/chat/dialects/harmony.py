"""gpt-oss: a reply is a run of messages, and each one's header says whether it is a thought, a call or the answer."""

from server.chat.dialects.dialect import Dialect, Thinking
from server.chat.frames import Frame, Varying

_CHANNEL = r"(?:<\|channel\|>(?:commentary|analysis))?"
_CONTENT_TYPE = r" ?(?:<\|constrain\|> ?)?(?:json)?"

# Templates name the recipient before the channel, and models mostly after it.
HARMONY = Dialect(
    "gpt-oss",
    opener=Frame(Varying(rf"{_CHANNEL} ?to=functions", " to=functions")),
    before_name=Frame("."),
    after_name=Frame(Varying(rf" ?{_CHANNEL}{_CONTENT_TYPE}<\|message\|>", "<|channel|>commentary json<|message|>")),
    inline=False,
)
HARMONY_THINKING = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    resume=Frame("<|start|>assistant"),
    answer=Frame(
        Varying(rf"<\|channel\|>(?:final|commentary){_CONTENT_TYPE}<\|message\|>", "<|channel|>final<|message|>")
    ),
)
