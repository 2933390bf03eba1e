"""The one internal event stream, from which every protocol's reply is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Text:
    text: str
    # The drafter that foresaw the token which released this text, or "sampled".
    source: str = "sampled"


@dataclass(frozen=True)
class Reasoning:
    text: str
    source: str = "sampled"


@dataclass(frozen=True)
class CallStart:
    """Followed by one or more CallArguments, then CallEnd. By default all come at once, when the call is complete."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A call's fragments join to one JSON object."""

    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    """A call that was cut off has no end, and must not be reported as a call."""

    index: int


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    piece: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()
    # Whether it is of the distribution after the samplers, and not the model's own.
    sampled: bool = False
    # False for a control token, which adds nothing to the text.
    spoken: bool = True


@dataclass(frozen=True)
class PromptLogprobs:
    """Comes before the reply, if it was asked for. Nothing predicts a prompt's first token."""

    first_piece: bytes
    rest: tuple[TokenLogprob, ...]


@dataclass(frozen=True)
class Progress:
    """The prompt is being read. `processed` includes `cached`."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(frozen=True)
class KeepAlive:
    """Nothing else has come for a while. Protocols send it as a data event, never as a comment."""


@dataclass(frozen=True)
class Usage:
    # Includes the cached tokens.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queue_seconds: float = 0.0
    prompt_seconds: float = 0.0
    # From the first token to the last.
    generation_seconds: float = 0.0
    drafted: Mapping[str, int] = field(default_factory=dict)
    accepted: Mapping[str, int] = field(default_factory=dict)
    # The last one that it ran in.
    slot: int = -1
    # Over 1 if earlier replies broke their schema, and this one was sampled in their place.
    tries: int = 1

    def fills(self, context: int) -> bool:
        return self.prompt_tokens + self.completion_tokens >= context


FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Finished:
    """The last event of a choice, and there is exactly one."""

    reason: FinishReason
    usage: Usage
    stop_string: str | None = None
    reasoning_tokens: int = 0


ReplyEvent = Text | Reasoning | CallStart | CallArguments | CallEnd | TokenLogprob | PromptLogprobs
Event = ReplyEvent | Progress | KeepAlive | Finished
