"""The one internal request, into which every protocol is translated."""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]

# No client can know it, so no client's text is a mark. Letters and digits pass through any template unchanged.
_MARK_START = f"image{secrets.token_hex(16)}"
IMAGE_MARK = re.compile(f"{_MARK_START}[0-9a-f]{{64}}")


def digest(text: str) -> str:
    """Stands for client text in memory, files and folder names. Empty text stays empty."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest() if text else ""


@dataclass(frozen=True)
class Scope:
    """Whose caches a request may use. Nothing is shared between scopes, where speed would tell what another has sent.

    `owner` stands for an API key, and is empty on a server with none. `salt` is a digest of the request's `cache_salt`.
    """

    owner: str = ""
    salt: str = ""
    # State that was evaluated under other LoRA adapters would give a wrong reply. Text is the same under all.
    adapters: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, owner: str = "", cache_salt: str = "") -> "Scope":
        return cls(owner, digest(cache_salt))

    def __str__(self) -> str:
        return f"{self.owner}/{self.salt}"


def is_scope_of(owner: str, scope: str) -> bool:
    """For a scope as text."""
    return scope.partition("/")[0] == owner


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    # JSON text. In history it may be broken.
    arguments: str


@dataclass(frozen=True)
class AttachedImage:
    # What stands in its place in the message's content.
    mark: str
    # As the client gave it: a URL of any kind, or bare base64.
    url: str = field(repr=False)

    @classmethod
    def at(cls, url: str) -> "AttachedImage":
        return cls(_MARK_START + digest(f"at {url}"), url)


@dataclass(frozen=True)
class Message:
    """Content parts are flattened, and the developer role is `system`."""

    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    # If `content` has a note in place of a part that could not be read: its kind, such as `audio`.
    unread: str = ""
    images: tuple[AttachedImage, ...] = ()


def newest_question(messages: Sequence[Message]) -> Message | None:
    """The last user message, unless the model has acted on it."""
    turns = [message for message in messages if message.role != "system"]
    while turns and turns[-1].role == "assistant" and not turns[-1].tool_calls:
        turns.pop()
    # Harnesses put a tool's media in a user message straight after its result, where a result can hold only text.
    after_result = len(turns) > 1 and turns[-2].role == "tool"
    return turns[-1] if turns and turns[-1].role == "user" and not after_result else None


class MessageStart(NamedTuple):
    """Where a message begins in a prompt, in tokens. Messages are numbered from 1."""

    start: int
    number: int
    role: Role


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # Whether a call must be valid under the whole of `parameters`.
    strict: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # With `required`: the one tool that must be called.
    named_tool: str | None = None
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # None leaves each of these to the server's settings. A budget is in tokens, and -1 is unlimited.
    thinking: bool | None = None
    # Whether the model thinks if neither the request nor a setting says.
    thinks_unasked: bool = True
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    reasoning_budget_message: str | None = None
    reasoning_format: str | None = None
    # Whether a last assistant message is continued. With "content" its thought is over, even if no answer has begun.
    prefill: bool | Literal["content"] | None = None
    # False leaves out the start of the assistant's turn.
    generation_prompt: bool = True


@dataclass(frozen=True)
class OutputFormat:
    """What the answer must be: JSON under a schema, or the language of a GBNF grammar."""

    schema: Mapping[str, Any] | None = None
    grammar: str | None = None
    # Whether an object's keys come in the schema's order, so that a reason can be made to precede a verdict.
    ordered: bool = False


@dataclass(frozen=True)
class LineLimits:
    """The reply ends at a line with fewer blanks than `indent`, or at the end of one after `seconds`. 0 is no limit."""

    indent: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class GenerationRequest:
    id: str
    # A conversation to render, raw text, or token ids.
    input: Conversation | str | tuple[int, ...]
    # Only what the client set, by the field names of `speculative.SamplingParams`.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    line_limits: LineLimits | None = None
    # For token ids: where later prompts are likely to part from these.
    boundaries: tuple[int, ...] = ()
    n: int = 1
    # How many alternatives to report with each token's log probability. None reports nothing.
    logprobs: int | None = None
    # Whether those are taken after the samplers, and whether they also cover the prompt and the end token.
    post_sampling: bool = False
    score_prompt: bool = False
    output_format: OutputFormat | None = None
    cache_prompt: bool = True
    scope: Scope = Scope()
    # The scales of adapters, by id. None leaves them to the server. The service puts the result in `scope`.
    lora: Mapping[int, float] | None = None
    prediction: str = ""
    drafts: bool = True
    # llama-server's `id_slot`: the only slot that may serve it.
    slot: int | None = None
