"""From a name or a path to a GGUF file on this machine."""

from typing import TYPE_CHECKING

from server.models.errors import ModelError
from speculative.exports import lazy_exports

if TYPE_CHECKING:
    from server.models.resolve import DEFAULT_MODEL, pull, resolve_model, resolve_models
    from server.models.settings import SourceSettings

__all__ = ["DEFAULT_MODEL", "ModelError", "SourceSettings", "pull", "resolve_model", "resolve_models"]
__getattr__ = lazy_exports(__name__, dict.fromkeys(__all__, "resolve") | {"SourceSettings": "settings"})
