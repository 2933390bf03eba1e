"""Streams and errors in the shape of the Responses protocol."""

from server.api.framing import Framing, sse
from server.api.openai.framing import error_body
from server.errors import RequestError


def _error_event(error: RequestError) -> str:
    """The protocol's own event, with the nested form too, on which OpenAI's SDKs raise."""
    return sse({"type": "error", "code": error.code, "message": error.message, **error_body(error)}, "error")


FRAMING = Framing(("/v1/responses", "/responses"), error_body, _error_event)
