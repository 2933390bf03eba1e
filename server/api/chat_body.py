"""The body of a chat completion request, as clients really send it, and its translation."""

import logging
from typing import Any, Literal

from pydantic import Field

from server.api.content import read_content, refuse_unread, thinking_text
from server.api.fields import Body, Items, Parts, Strict, arguments_text
from server.api.openai_body import CompletionFields
from server.errors import RequestError
from server.logs import warn_once
from server.request import Conversation, GenerationRequest, Message, Role, Tool, ToolCall

logger = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class CalledFunction(Body):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class Call(Body):
    id: str | None = None
    function: CalledFunction

    def translate(self) -> ToolCall:
        return ToolCall(self.id or "", self.function.name or "", arguments_text(self.function.arguments))


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = Field(None, description="Text or parts. A text file is read, and other media cannot be.")
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: CalledFunction | None = Field(None, description="The earlier form of one of `tool_calls`.")
    images: Items[Any] | None = Field(None, description="Ollama's way to attach images, which cannot be read.")

    def translate(self) -> Message:
        parts = [self.content] if isinstance(self.content, str) else self.content or []
        content = read_content([*parts, {"type": "image"}] if self.images else parts)
        calls = self.tool_calls or ([Call(function=self.function_call)] if self.function_call else [])
        return Message(
            role=_ROLES[self.role],
            content=content.text or self.refusal or "",
            reasoning=self.reasoning_content or self.reasoning or thinking_text(self.content),
            tool_calls=tuple(call.translate() for call in calls),
            tool_call_id=self.tool_call_id or "",
            name=self.name or "",
            unread=content.unread,
        )


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Strict = None


class ChatTool(Body):
    type: str = Field("function", description="`custom` is refused. Any other is hosted, and skipped.")
    function: Function | None = None


class NamedTool(Body):
    function: Function


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class AllowedTools(Body):
    allowed_tools: ToolSubset


class Thinking(Body):
    """Anthropic's and OpenRouter's ways to ask for reasoning, which clients also send here."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    max_tokens: int | None = None


class ChatBody(CompletionFields):
    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required", "any"] | NamedTool | AllowedTools | None = None
    functions: Items[Any] | None = Field(None, description="Not supported: send `tools`.")
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = Field(None, description="Given to the template. `none` turns reasoning off.")
    reasoning_budget_tokens: int | None = Field(None, description="The most tokens of reasoning. -1 is unlimited.")
    thinking_budget_tokens: int | None = None
    reasoning_budget: int | None = None
    enable_thinking: bool | None = None
    thinking: bool | Thinking | None = None
    reasoning: bool | Thinking | None = None
    return_sources: bool | None = Field(None, description="Each streamed chunk of text names its `source`.")

    def translate(self, request_id: str, owner: str) -> GenerationRequest:
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self.request(request_id, owner, self._conversation(), logprobs)

    def _conversation(self) -> Conversation:
        tools, choice, named = self._tool_use()
        thinking, effort, budget = self._thinking()
        messages = tuple(message.translate() for message in self.messages)
        refuse_unread(messages, "messages")
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=choice,
            named_tool=named,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_kwargs=self.chat_template_kwargs or {},
            thinking=thinking,
            reasoning_effort=effort,
            reasoning_budget=budget,
        )

    def _tool_use(self) -> tuple[tuple[Tool, ...], Literal["auto", "none", "required"], str | None]:
        tools, choice = self._functions(), self.tool_choice
        if isinstance(choice, NamedTool):
            _require_declared({choice.function.name}, tools)
            return tools, "required", choice.function.name
        if isinstance(choice, AllowedTools):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            _require_declared(allowed, tools)
            tools, choice = tuple(tool for tool in tools if tool.name in allowed), choice.allowed_tools.mode
        if choice in ("required", "any"):
            if not tools:
                raise RequestError("tool_choice requires a call, but the request has no tools.", param="tool_choice")
            return tools, "required", None
        return tools, "none" if choice == "none" else "auto", None

    def _functions(self) -> tuple[Tool, ...]:
        if self.functions:
            raise RequestError(
                "functions is not supported: send tools.", param="functions", code="unsupported_parameter"
            )
        tools = []
        for index, tool in enumerate(self.tools or ()):
            if function := tool.function:
                tools.append(
                    Tool(function.name, function.description or "", function.parameters or {}, bool(function.strict))
                )
            elif tool.type == "function":
                raise RequestError(f"tools[{index}].function: Field required.", param=f"tools[{index}].function")
            elif tool.type == "custom":
                message = f"tools[{index}]: a custom tool is not supported here. Send a function, or use /v1/responses."
                raise RequestError(message, param=f"tools[{index}].type", code="unsupported_parameter")
            else:
                warn_once(logger, "A tool is not a function, so the model is not offered it")
        return tuple(tools)

    def _thinking(self) -> tuple[bool | None, str | None, int | None]:
        """Whether to reason, how hard, and for how many tokens, from whichever spelling the client used."""
        asked = self.reasoning if self.thinking is None else self.thinking
        asked = asked if isinstance(asked, Thinking) else Thinking(enabled=asked)
        effort = self.reasoning_effort or asked.effort
        switches = (
            (self.chat_template_kwargs or {}).get("enable_thinking"),
            self.enable_thinking,
            asked.enabled,
            {"enabled": True, "disabled": False}.get(asked.type or ""),
            False if effort == "none" else None,
        )
        budgets = (
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.reasoning_budget,
            asked.budget_tokens,
            asked.max_tokens,
        )
        return (
            next((switch for switch in switches if isinstance(switch, bool)), None),
            None if effort == "none" else effort,
            next((max(budget, -1) for budget in budgets if budget is not None), None),
        )


def _require_declared(names: set[str], tools: tuple[Tool, ...]) -> None:
    if names - {tool.name for tool in tools}:
        raise RequestError("tool_choice names a function that is not among the tools.", param="tool_choice")
