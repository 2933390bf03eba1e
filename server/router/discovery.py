"""The models that are on the disk: pulled, in `--models-dir`, and in other programs' stores."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from server.args.sources import Given
from server.errors import UsageError
from server.models.folders import ModelFile, models_in
from server.models.ollama_store import is_ollama_store, ollama_models
from server.models.pulled import pulled_models
from server.models.store import Store
from server.settings.server import ServerSettings

_USUAL_STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "~/.lmstudio/models",
    "~/.cache/lm-studio/models",
)
OTHER_PROGRAMS = OLLAMA, LM_STUDIO = "ollama", "lm_studio"


@dataclass(frozen=True)
class Found:
    # `cache`, `models_dir` and `preset` are llama-server's words.
    source: str
    file: ModelFile | None = None
    # Another name for it.
    short_name: str = ""
    # What its store says beside the file.
    given: Mapping[str, Given] = field(default_factory=dict)
    # Why it cannot be served.
    fault: str = ""
    # Files that would have the same name.
    rivals: tuple[Path, ...] = ()


def discover(settings: ServerSettings) -> dict[str, Found]:
    """It reads no model. Of two with one name, the user's own folder wins, and another program's loses."""
    found = {name: each for store in reversed(_other_stores(settings)) for name, each in _in_store(store)}
    pulled = pulled_models(Store.locate(settings.model_store))
    taken = {each.name.lower() for each in pulled}
    found = {name: each for name, each in found.items() if name.lower() not in taken}
    found |= {each.name: Found("cache", each.with_companions(), each.short_name) for each in pulled}
    try:
        return found | (_in_folder(settings.models_dir, "models_dir") if settings.models_dir else {})
    except OSError as error:
        raise UsageError(f"--models-dir {settings.models_dir} cannot be read: {error.strerror}") from None


def _other_stores(settings: ServerSettings) -> list[Path]:
    usual = (os.environ.get("OLLAMA_MODELS", ""), *_USUAL_STORES)
    stores = []
    for name in settings.models_from:
        folders = [os.path.expanduser(each) for each in {"auto": usual, "none": ()}.get(name.lower(), (name,))]  # noqa: PTH111
        readable = [Path(each) for each in folders if os.path.isdir(each) and os.access(each, os.R_OK | os.X_OK)]  # noqa: PTH112
        if not readable and name.lower() not in ("auto", "none"):
            raise UsageError(f"--models-from {name} is no folder that can be read")
        stores += readable
    return stores


def _in_store(store: Path) -> Iterator[tuple[str, Found]]:
    if not is_ollama_store(store):
        yield from _in_folder(store, LM_STUDIO).items()
        return
    for model in ollama_models(store):
        given = {
            name: Given(_as_text(name, value), f"{name} of {model.name}") for name, value in model.settings.items()
        }
        yield model.name, Found(OLLAMA, given=given, fault=model.fault)


def _as_text(name: str, value: object) -> str:
    if not isinstance(value, list):
        return str(value)
    return ServerSettings.option(name).separator.join(map(str, value))


def _in_folder(folder: Path, source: str) -> dict[str, Found]:
    files: dict[str, list[ModelFile]] = {}
    for name, file in models_in(folder):
        files.setdefault(name, []).append(file)
    return {name: Found(source, own[0], rivals=tuple(each.path for each in own[1:])) for name, own in files.items()}
