"""Anthropic's Messages protocol."""

from server.api.anthropic.framing import FRAMING
from server.api.anthropic.routes import router

__all__ = ["FRAMING", "router"]
