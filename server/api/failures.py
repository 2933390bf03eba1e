"""How an error reaches a client: in OpenAI's shape, or in Anthropic's on its routes."""

from typing import Any

from starlette.responses import JSONResponse

from server.api import messages
from server.errors import ContextOverflowError, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "unavailable_error",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    details: dict[str, Any] = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, ContextOverflowError):
        details |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.tokens, "n_ctx": error.limit}
    return {"error": details}


def error_response(error: RequestError, path: str) -> JSONResponse:
    shape = messages.error_body if path.startswith("/v1/messages") else error_body
    return JSONResponse(shape(error), error.status, _HEADERS.get(error.status))
