"""OpenAI's Responses protocol."""

from server.api.responses.routes import router

__all__ = ["router"]
