"""The body of a Responses request."""

from typing import Any, Literal

from pydantic import Field

from server.api.fields import Body, EngineFields, Items, Parts, Strict, TokenLimit


class ToolDefinition(Body):
    type: str = Field("function", description="`function`, `custom` or `namespace`. Any other is hosted, and skipped.")
    # A namespace's name is repeated in each of its tools.
    name: str | None = Field(None, max_length=1024)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Strict = None
    format: dict[str, Any] | None = Field(None, description="A custom tool's grammar is shown, not enforced.")
    tools: "Items[ToolDefinition] | None" = None


class Item(Body):
    """Any kind of input item. There are dozens of kinds, and these are the fields that a model can use."""

    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = None
    summary: Parts = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None
    tools: Items[ToolDefinition] | None = None

    @property
    def kind(self) -> str:
        """Messages and references may leave their type out."""
        return self.type or ("item_reference" if self.id and not self.role else "message")


class ToolName(Body):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None


class ToolChoice(ToolName):
    mode: Literal["auto", "required"] | None = None
    tools: Items[ToolName] | None = None


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] | None = None
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class TextConfig(Body):
    format: Format | None = None


class ReasoningConfig(Body):
    effort: str | None = None
    summary: str | None = Field(None, description="If set, the reasoning comes whole as the item's summary.")


class ResponsesBody(EngineFields):
    model: str | None = Field(None, description="Ignored: the server has one model.")
    input: str | Items[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=256)
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: TokenLimit | None = None
    tools: Items[ToolDefinition] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    background: bool | None = Field(None, description="Not supported.")
    conversation: Any = Field(None, description="Not supported.")
    prompt: Any = Field(None, description="Not supported.")
    response_format: Any = Field(None, description="Not supported.")
    top_logprobs: int | None = Field(None, description="Not supported.")
