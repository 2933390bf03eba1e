"""OpenAI's Responses protocol."""

from server.api.responses.framing import FRAMING
from server.api.responses.routes import router

__all__ = ["FRAMING", "router"]
