"""Streams and errors in the shape of OpenAI's API."""

from typing import Any

from server.api.framing import Framing, sse
from server.errors import ContextOverflowError, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "unavailable_error",
}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    details: dict[str, Any] = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, ContextOverflowError):
        details |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.tokens, "n_ctx": error.limit}
    return {"error": details}


FRAMING = Framing(("",), error_body, lambda error: sse(error_body(error)))
