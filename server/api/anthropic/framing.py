"""Streams and errors in the shape of Anthropic's API."""

from typing import Any

from server.api.framing import Framing, sse
from server.errors import ContextOverflowError, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> dict[str, Any]:
    """The body of an error reply, and equally the data of a stream's `error` event."""
    message = error.message
    if isinstance(error, ContextOverflowError):
        # Clients match these words to know that they should compact.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


FRAMING = Framing(("/v1/messages",), error_body, lambda error: sse(error_body(error), "error"))
