"""What a model's header says, for listings. Each version of a file is read once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import speculative
from server.models.errors import ModelError
from server.models.names import ModelName
from server.models.resolve import DEFAULT_MODEL
from server.models.store import Store
from server.settings.server import ServerSettings
from speculative import internal


@dataclass(frozen=True)
class FileFacts:
    path: Path
    modified: float = 0.0
    size: int = 0
    # With no tokenizer.
    metadata: Mapping[str, Any] | None = None
    # The name, the type and the sizes of each.
    tensors: tuple[tuple[str, str, tuple[int, ...]], ...] = ()
    quant: str = "unknown"
    has_chat_template: bool = False
    only_embeds: bool = False
    # Why the header cannot be read.
    fault: str = ""

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(shape) for _, _, shape in self.tensors)


def facts_of(path: Path) -> FileFacts:
    try:
        file = path.stat()
    except OSError as error:
        return FileFacts(path, fault=f"{path.name} cannot be read: {error.strerror}")
    return _read(path, file.st_mtime, file.st_size)


def file_of(settings: ServerSettings) -> Path | None:
    """The model that they name, if it is here. Nothing is fetched."""
    try:
        name = ModelName.parse(settings.hf_repo or DEFAULT_MODEL, settings.hf_file)
        return settings.model or Store.locate(settings.model_store).find(name)[0]
    except (ModelError, OSError):
        return settings.model


@lru_cache(maxsize=1024)
def _read(path: Path, modified: float, size: int) -> FileFacts:
    import gguf

    try:
        header = internal.read_header(path)
        only_embeds = speculative.Embedder.is_only_use(speculative.EmbedderSettings.of({"model": path}))
    except speculative.LoadError as error:
        return FileFacts(path, modified, size, fault=str(error).rstrip("."))
    quants = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    return FileFacts(
        path,
        modified,
        # A split model's first file is only a part of it.
        max(size, sum(header.tensors.values())),
        header.metadata,
        tensors=tuple((name, header.types[name].upper(), shape) for name, shape in header.shapes.items()),
        quant=quants.get(header.metadata.get("general.file_type", -1), "unknown"),
        has_chat_template=header.has_chat_template,
        only_embeds=only_embeds,
    )
