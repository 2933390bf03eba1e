"""The body of a Messages request."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from server.api.inputs.fields import Body, EngineFields, Items, Parts, Strict
from server.api.inputs.refusals import OUTSIDE_COMPLETIONS, each


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts = None
    is_error: bool | None = None


def _block_tag(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    return str(kind) if kind in ("tool_use", "tool_result") else "part"


ContentBlock = Annotated[
    Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[dict[str, Any], Tag("part")],
    Discriminator(_block_tag),
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: "OutputConfig | None" = None


class ToolDefinition(Body):
    type: str | None = Field(None, description="A tool of any type but `custom` is Anthropic's own, and is skipped.")
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: Strict = None
    defer_loading: bool | None = Field(None, description="Not shown until a `tool_reference` names it.")


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: str = Field(description="`enabled` or `disabled`. Any other leaves it to the server's settings.")
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = Field(None, description="`omitted` moves the text of a thought into its signature.")


class KeptTurns(Body):
    value: int | None = Field(None, ge=0)


class Trigger(Body):
    type: str = "input_tokens"
    # The lowest of the edits' defaults.
    value: int = 100_000


class ContextEdit(Body):
    type: str = Field(description="Any but `clear_thinking_*` is refused, if a prompt could be long enough for it.")
    trigger: Trigger | None = None
    keep: Literal["all"] | KeptTurns | None = None


class ContextManagement(Body):
    edits: Items[ContextEdit] | None = Field(None, max_length=16)


class Format(Body):
    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(EngineFields):
    refused = (
        OUTSIDE_COMPLETIONS
        | each("the server runs no tools; send tools of your own", "mcp_servers", "container")
        | each("send the whole history, and shorten it yourself", "compaction", "thread", "resumption")
        | each("send it as output_config.format", "response_format")
    )

    model: str | None = Field(None, description="Ignored: the server has one model.")
    messages: Items[Turn] = Field(min_length=1)
    system: Parts = None
    stop_sequences: Items[str] | None = None
    stream: bool | None = None
    tools: Items[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    context_management: ContextManagement | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = Field(None, description="The earlier name of `output_config.format`.")
    chat_template_kwargs: dict[str, Any] | None = None
