"""The model knows only plain functions, so namespaces are flattened and a custom tool takes one string."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from server.api.blocks import Block, Json
from server.api.responses.schema import ToolDefinition
from server.errors import RequestError
from server.request import Tool

logger = logging.getLogger(__name__)

_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it, which is how a call must name it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    def __init__(self, definitions: Iterable[ToolDefinition]) -> None:
        self.tools: dict[str, Tool] = {}
        self._known: dict[str, ClientTool] = {}
        for known, tool in _flattened(definitions):
            if self._known.setdefault(tool.name, known) != known:
                raise RequestError("Two tools have the same name once namespaces are joined on.", param="tools")
            self.tools[tool.name] = tool

    def restore(self, name: str) -> ClientTool:
        return self._known.get(name) or ClientTool(name)


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: object) -> str:
    return json.dumps({"input": text or ""}, ensure_ascii=False)


def custom_input(call: Block) -> str:
    """If the model wrote something other than the one string, the tool gets all that it wrote."""
    text = call.arguments().get("input")
    return text if isinstance(text, str) else call.text


def echo(definitions: Iterable[ToolDefinition]) -> list[Json]:
    """The tools that were used, as a response lists them."""
    echoed = []
    for tool in definitions:
        head: Json = {"type": tool.type, "name": tool.name, "description": tool.description or ""}
        if tool.type == "function":
            echoed.append({**head, "parameters": tool.parameters, "strict": tool.strict})
        elif tool.type == "custom":
            echoed.append({**head, "format": tool.format})
        elif tool.type == "namespace":
            echoed.append({**head, "tools": echo(tool.tools or [])})
    return echoed


def _flattened(
    definitions: Iterable[ToolDefinition], namespace: str | None = None
) -> Iterator[tuple[ClientTool, Tool]]:
    for definition in definitions:
        if definition.type not in ("function", "custom", "namespace"):
            logger.debug("Skipped a hosted tool")
            continue
        if not definition.name:
            raise RequestError(f"Each {definition.type} tool needs a name, beside its type.", param="tools")
        if definition.type != "namespace":
            known = ClientTool(definition.name, namespace, definition.type == "custom")
            yield known, _tool(flat_name(definition.name, namespace), definition)
        elif namespace:
            raise RequestError("A namespace cannot hold another namespace.", param="tools")
        else:
            yield from _flattened(_members(definition), definition.name)


def _members(namespace: ToolDefinition) -> list[ToolDefinition]:
    """The namespace's own description goes on its first tool, so that the model reads it once."""
    members = namespace.tools or []
    if not members:
        return []
    description = "\n\n".join(filter(None, (namespace.description, members[0].description)))
    return [members[0].model_copy(update={"description": description}), *members[1:]]


def _tool(name: str, definition: ToolDefinition) -> Tool:
    description = definition.description or ""
    if definition.type == "function":
        return Tool(name, description, definition.parameters or {}, bool(definition.strict))
    match definition.format:
        case {"definition": str(grammar), "syntax": str(syntax)}:
            description = f"{description}\n\nThe input must match this {syntax} grammar:\n{grammar}".lstrip()
    return Tool(name, description, _CUSTOM_PARAMETERS)
