"""Anthropic's Messages protocol."""

from server.api.messages.errors import error_body
from server.api.messages.routes import router

__all__ = ["error_body", "router"]
