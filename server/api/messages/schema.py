"""The body of a Messages request."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from server.api.fields import Body, EngineFields, Items, Parts, Strict, TokenLimit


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


class ToolDefinition(Body):
    type: str | None = Field(None, description="A tool of any type but `custom` is Anthropic's own, and is skipped.")
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: Strict = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: str = Field(description="`enabled` or `disabled`. Any other leaves it to the server's settings.")
    budget_tokens: int | None = Field(None, ge=0)


class Format(Body):
    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(EngineFields):
    model: str | None = Field(None, description="Ignored: the server has one model.")
    messages: Items[Turn] = Field(min_length=1)
    system: Parts = None
    max_tokens: TokenLimit | None = None
    stop_sequences: Items[str] | None = None
    stream: bool | None = None
    tools: Items[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = Field(None, description="The earlier name of `output_config.format`.")
    chat_template_kwargs: dict[str, Any] | None = None
