"""What a request may hold, whichever protocol it came by. Each refusal names the setting that lifts it."""

import json
from collections.abc import Mapping
from typing import Any

from server.api.settings import ApiSettings
from server.errors import RequestError
from server.request import Conversation, GenerationRequest


def over_limit(what: str, limit: float, name: str, *, param: str | None = None, status: int = 400) -> RequestError:
    message = f"{what}: the limit is {limit} (see --{name.replace('_', '-')})."
    return RequestError(message, status=status, param=param, code="limit_exceeded")


def check_limit(settings: ApiSettings, name: str, amount: int, what: str, param: str | None = None) -> None:
    """`name` is the field of `settings` that holds the limit."""
    limit = getattr(settings, name)
    if amount > limit:
        raise over_limit(f"{what} ({amount})", limit, name, param=param)


def check_request(request: GenerationRequest, settings: ApiSettings) -> None:
    check_limit(settings, "max_choices", request.n, "Too many choices", "n")
    check_limit(settings, "max_logprobs", request.logprobs or 0, "Too many log probabilities", "top_logprobs")
    check_limit(settings, "max_stop_strings", len(request.stop), "Too many stop strings", "stop")
    longest_stop = max(map(len, request.stop), default=0)
    check_limit(settings, "max_stop_length", longest_stop, "Too many characters in a stop string", "stop")
    if isinstance(request.input, Conversation):
        check_limit(settings, "max_messages", len(request.input.messages), "Too many messages", "messages")
        check_limit(settings, "max_tools", len(request.input.tools), "Too many tools", "tools")
        _check_schemas([tool.parameters for tool in request.input.tools], settings, "tools")
    if output := request.output_format:
        if output.schema is not None:
            _check_schemas([output.schema], settings, "response_format")
        if output.grammar is not None:
            size = len(output.grammar.encode())
            check_limit(settings, "max_grammar_bytes", size, "Too many bytes of grammar", "grammar")


def _check_schemas(schemas: list[Mapping[str, Any]], settings: ApiSettings, param: str) -> None:
    size = sum(len(json.dumps(dict(schema), ensure_ascii=False, separators=(",", ":")).encode()) for schema in schemas)
    check_limit(settings, "max_grammar_bytes", size, "Too many bytes of JSON schema", param)
    check_limit(settings, "max_schema_depth", _depth(schemas), "Too many levels in a JSON schema", param)


def _depth(level: list[Any]) -> int:
    """How many objects and arrays the deepest of these values nests."""
    depth = 0
    while level:
        depth += 1
        children = (child for node in level for child in (node if isinstance(node, list) else node.values()))
        level = [child for child in children if isinstance(child, dict | list)]
    return depth
