"""Ollama's protocol."""

from server.api.ollama.framing import FRAMING
from server.api.ollama.routes import router

__all__ = ["FRAMING", "router"]
