"""The body of a Responses request."""

from typing import Any, Literal

from pydantic import Field

from server.api.inputs.fields import Body, EngineFields, Items, Parts, RefusingBody, Strict, TokenLimit, Verbosity
from server.api.inputs.refusals import OUTSIDE_COMPLETIONS, each


class ToolDefinition(Body):
    type: str = Field("function", description="A hosted tool is skipped.")
    # A namespace's name is repeated in each of its tools.
    name: str | None = Field(None, max_length=1024)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Strict = None
    format: dict[str, Any] | None = Field(None, description="A custom tool's grammar is shown, not enforced.")
    defer_loading: bool | None = Field(None, description="Not shown until the client's `tool_search` loads it.")
    execution: str | None = None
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
    # A list of tools; in a `configuration_update`, changes to it.
    tools: Items[ToolDefinition] | dict[str, Any] | None = None
    author: str | None = None
    reasoning: "ReasoningConfig | None" = None
    text: Any = None

    @property
    def listed_tools(self) -> list[ToolDefinition]:
        return self.tools if isinstance(self.tools, list) else []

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
    strict: bool | None = None


class TextConfig(Body):
    format: Format | None = None
    verbosity: Verbosity = None


class ReasoningConfig(RefusingBody):
    refused = each("the model has one way to reason", "mode", "experimental", harmless=("standard",))

    context: Literal["auto", "current_turn", "all_turns"] | None = None
    generate_summary: str | None = None
    effort: str | None = None
    summary: str | None = Field(None, description="If set, the reasoning comes whole as the item's summary.")


class ResponsesBody(EngineFields):
    refused = (
        OUTSIDE_COMPLETIONS
        | each("stream the response instead", "background")
        | each("send previous_response_id, or the whole history", "conversation")
        | each("send its text as instructions", "prompt")
        | each("send it as text.format", "response_format")
        | each("shorten the history yourself, or send truncation: auto", "context_management")
    )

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
    reasoning_budget_tokens: int | None = Field(None, ge=-1, description="The most tokens of reasoning; -1 is any.")
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] | None = Field(None, description="auto drops the oldest turns to fit.")
    include: Items[str] | None = None
    top_logprobs: int | None = Field(None, ge=0)
    timings_per_token: bool | None = Field(None, description="Each streamed event has llama-server's `timings`.")
    return_progress: bool | None = Field(None, description="Stream `prompt_progress` while the prompt is read.")

    @property
    def logprobs(self) -> int | None:
        included = "message.output_text.logprobs" in (self.include or ())
        return (self.top_logprobs or 0) if included or self.top_logprobs else None
