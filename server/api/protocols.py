"""The routes of a model, by protocol. A new protocol is a folder and a line here."""

from collections.abc import Iterable

from fastapi import APIRouter
from starlette.responses import JSONResponse

from server.api import anthropic, editors, ollama, responses
from server.api.framing import Framing
from server.api.llama_server import completion, info, slots, tokens
from server.api.openai import chat, completions
from server.api.openai import framing as openai
from server.errors import RequestError

# The first whose prefixes fit a path frames its errors.
_PROTOCOLS: dict[Framing, list[APIRouter]] = {
    anthropic.FRAMING: [anthropic.router],
    responses.FRAMING: [responses.router],
    ollama.FRAMING: [ollama.router],
    openai.FRAMING: [each.router for each in (chat, completions, editors, completion, tokens, info, slots)],
}
API_ROUTERS = [router for routers in _PROTOCOLS.values() for router in routers]
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def framing_of(path: str) -> Framing:
    return next(framing for framing in _PROTOCOLS if path.startswith(framing.prefixes))


def error_response(error: RequestError, path: str) -> JSONResponse:
    framing = framing_of(path)
    status = framing.statuses.get(error.code, error.status)
    return JSONResponse(framing.error_body(error), status, _HEADERS.get(status))


def is_stream(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Of a reply that is relayed."""
    return all(name.lower() != b"content-length" for name, _ in headers)
