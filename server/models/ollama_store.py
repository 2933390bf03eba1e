"""Reads the models of Ollama's store, and never writes to it. A manifest names layers, which lie in blobs/."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from server.text_files import LARGEST_SETTINGS_FILE, read_text
from speculative import InputError

_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_FILES = {"model": "model", "projector": "mmproj"}
# A Modelfile's parameters that bear on a reply, by the names of our settings.
_SAME = "temperature top_k top_p min_p typical_p repeat_penalty repeat_last_n presence_penalty frequency_penalty seed"
_PARAMETERS = {name: name for name in _SAME.split()} | {
    "num_predict": "n_predict",
    "num_ctx": "ctx_size",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_ent",
    "mirostat_eta": "mirostat_lr",
    "stop": "reverse_prompt",
}


@dataclass(frozen=True)
class OllamaModel:
    name: str
    # Values for settings, by their names.
    settings: dict[str, Any] = field(default_factory=dict)
    # Why it cannot be served.
    fault: str = ""


def is_ollama_store(folder: Path) -> bool:
    return (folder / "manifests").is_dir()


def ollama_models(store: Path) -> Iterator[OllamaModel]:
    for manifest in sorted((store / "manifests").glob("*/*/*/[!.]*")):
        *source, tag = manifest.parts[-4:]
        name = f"{'/'.join(source)}:{tag}".removeprefix("registry.ollama.ai/library/").removeprefix(
            "registry.ollama.ai/"
        )
        try:
            yield OllamaModel(name, _settings(store, json.loads(_text(manifest))["layers"] or []))
        except InputError as error:
            yield OllamaModel(name, fault=str(error))
        except (ValueError, LookupError, TypeError, AttributeError):
            yield OllamaModel(name, fault="its manifest is damaged")


def _settings(store: Path, layers: list[dict[str, str]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in layers:
        if not _DIGEST.fullmatch(layer["digest"]):
            raise ValueError
        kind, blob = layer["mediaType"].removeprefix(_LAYER), store / "blobs" / layer["digest"].replace(":", "-")
        if kind in _FILES:
            settings[_FILES[kind]] = blob
        elif kind == "adapter":
            settings.setdefault("lora", []).append(str(blob))
        elif kind == "system":
            settings["system_prompt"] = _text(blob)
        elif kind == "params":
            given = json.loads(_text(blob))
            settings |= {_PARAMETERS[name]: value for name, value in given.items() if name in _PARAMETERS}
        elif kind == "messages":
            raise InputError("its Modelfile has MESSAGE lines, which Forerun would leave out of the prompt")
    if "model" not in settings:
        raise InputError("it has no GGUF file: it runs in Ollama's cloud, or is in another format")
    return settings


def _text(path: Path) -> str:
    return read_text(path, path.name, LARGEST_SETTINGS_FILE)
