"""Turns Llama-architecture safetensors into a GGUF, without torch."""

from server.models.importer.convert import import_model

__all__ = ["import_model"]
