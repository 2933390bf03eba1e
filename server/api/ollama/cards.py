"""What Ollama's listings say of a model. These read files, so they run in a thread."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from server.chat.prompt.images import ImageReader
from server.chat.prompt.infill import can_infill
from server.chat.prompt.prompter import Prompter
from server.errors import RequestError
from server.models.facts import FileFacts, facts_of
from server.request import digest
from server.settings.chat import ChatSettings
from server.settings.server import ServerSettings
from speculative import LoadError, Vocabulary
from speculative.internal import SamplingSettings

Json = dict[str, Any]

# Ollama's own "for ever" is some 290 years.
_FOR_EVER = datetime(2300, 1, 1, tzinfo=UTC).timestamp()
# A Jinja comment. Continue sends a suffix only if the template names the variable that Ollama has for it.
_CAN_INFILL = "{# It takes a .Suffix #}"


@dataclass(frozen=True)
class Writer:
    """What a model that writes can do. Each can call tools, in its own dialect or in the generic one."""

    template: str
    thinks: bool
    infills: bool


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, _FOR_EVER), UTC).isoformat().replace("+00:00", "Z")


def tag(name: str, path: Path | None) -> Json:
    """With no path, a model that its first request will fetch."""
    facts = facts_of(path) if path else FileFacts(Path(name))
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(facts.modified),
        "size": facts.size,
        "digest": digest(f"{facts.path} {facts.modified} {facts.size}"),
        "details": _details(facts),
    }


def shown(path: Path, settings: ServerSettings, context: int, writer: Writer | None, *, vision: bool) -> Json:
    """`context` is what a request can use, or 0 until that is known."""
    facts = facts_of(path)
    info = {**(facts.metadata or {}), "general.parameter_count": facts.parameters}
    if context:
        # Clients send this back as `num_ctx`, or plan their prompts by it.
        info[f"{info.get('general.architecture')}.context_length"] = context
    abilities = {"completion": writer, "tools": writer, "embedding": not writer, "vision": vision}
    abilities |= {"insert": writer and writer.infills, "thinking": writer and writer.thinks}
    parameters = [
        (name, getattr(settings, name)) for name in SamplingSettings.model_fields if name in settings.model_fields_set
    ]
    parameters += [("num_ctx", context)] * bool(context) + [("stop", text) for text in settings.reverse_prompt]
    return {
        "modelfile": f"FROM {path}\n",
        "parameters": "\n".join(f"{name:<30} {json.dumps(value)}" for name, value in parameters),
        "template": _CAN_INFILL * writer.infills + writer.template if writer else "",
        **({"system": settings.system_prompt} if settings.system_prompt else {}),
        "details": _details(facts),
        "model_info": info,
        "tensors": [
            {"name": name, "type": kind, "shape": [shape[0], *(size for size in shape[1:] if size > 1)]}
            for name, kind, shape in facts.tensors
        ],
        "capabilities": [name for name, able in abilities.items() if able],
        "modified_at": timestamp(facts.modified),
    }


def shown_unloaded(path: Path | None, settings: ServerSettings, context: int, *, vision: bool) -> Json:
    """It reads the file's vocabulary, and no weights."""
    if path is None:
        raise RequestError("This model has not been downloaded yet. Its first request, or `forerun pull`, does that.")
    facts = facts_of(path)
    chat = settings.chat_template, settings.chat_template_file
    try:
        writer = None if facts.only_embeds or settings.reranking else _writer(path, facts.modified, *chat)
    except LoadError as error:
        raise RequestError(str(error), status=500, code="model_failed") from None
    return shown(path, settings, context, writer, vision=vision)


@lru_cache(maxsize=256)
def _writer(path: Path, _modified: float, template: str | None, template_file: Path | None) -> Writer:
    vocabulary = Vocabulary.load(path)
    settings = ChatSettings.of({"chat_template": template, "chat_template_file": template_file})
    prompter = Prompter(vocabulary, settings, ImageReader(None, None))
    return Writer(prompter.template.source, prompter.traits.thinks, can_infill(vocabulary))


def _details(facts: FileFacts) -> Json:
    family = str((facts.metadata or {}).get("general.architecture", ""))
    unit, size = ("B", 1e9) if facts.parameters >= 1e9 else ("M", 1e6)
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": f"{facts.parameters / size:.1f}{unit}",
        "quantization_level": facts.quant,
    }
