"""The steps of an import: check, download, write at full precision, quantise."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFWriter
from safetensors import SafetensorError

from server.models.errors import ModelError, UnsupportedModelError
from server.models.importer import bert, idefics3, llama
from server.models.importer.config import architecture_of, read_json
from server.models.importer.weights import INDEX, Layout, weight_files, write_weights
from server.models.names import PREFERRED_QUANTS
from speculative import SpeculativeError
from speculative.internal import QUANTS, quantize

logger = logging.getLogger(__name__)
# It narrates each key that it writes, and warns of sentence-pair templates, which a language model never uses.
logging.getLogger("gguf").setLevel(logging.ERROR)

# Gives a folder that holds the named files of the repository.
Fetch = Callable[[Sequence[str]], Path]
# Writes a file's keys, from the repository's folder and its config.json, and says which tensors follow.
Describe = Callable[[GGUFWriter, Path, dict[str, Any]], Layout]

_CONFIG = "config.json"
_SMALL_FILES = (
    *(_CONFIG, "generation_config.json", INDEX, bert.MODULES, bert.POOLING, idefics3.PREPROCESSOR),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
)


@dataclass(frozen=True)
class _Recipe:
    architecture: str
    model: Describe
    projector: Describe | None = None
    quant: str = PREFERRED_QUANTS[0]


_RECIPES = {
    **dict.fromkeys(("LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM"), _Recipe("llama", llama.describe)),
    "SmolLM3ForCausalLM": _Recipe("smollm3", llama.describe_smollm3),
    # These are small, and fewer bits would move their vectors and scores.
    **dict.fromkeys((bert.EMBEDDER, bert.RANKER), _Recipe("bert", bert.describe, quant="F16")),
    idefics3.ARCHITECTURE: _Recipe("llama", idefics3.describe_text, idefics3.describe_projector),
}


def default_quant(repo: str, fetch: Fetch) -> str:
    with _explained(repo):
        return _recipe(read_json(fetch([_CONFIG]) / _CONFIG)).quant


def import_model(
    repo: str, quant: str, files: Collection[str], fetch: Fetch, scratch: Path
) -> tuple[Path, Path | None]:
    """Gives the finished model, and its projector if it has one. Both are inside `scratch`."""
    if quant not in QUANTS:
        raise ModelError(f"{repo} has no GGUF for {quant}, and an import cannot make one. Use {', '.join(QUANTS)}.")
    small_files = [file for file in _SMALL_FILES if file in files]
    exact, finished, projector = (scratch / f"{name}.gguf" for name in ("exact", "finished", "projector"))
    with _explained(repo), ExitStack() as stack:
        # Whatever can refuse the model comes before the large download.
        folder = fetch(small_files)
        config = read_json(folder / _CONFIG)
        recipe, layouts = _recipe(config), {}
        for path, architecture, describe in (
            (exact, recipe.architecture, recipe.model),
            (projector, "clip", recipe.projector),
        ):
            if describe:
                writer = stack.enter_context(closing(GGUFWriter(path, architecture)))
                writer.add_name(repo.partition("/")[2])
                writer.add_source_repo_url(f"https://huggingface.co/{repo}/tree/{folder.name}")
                layouts[writer] = describe(writer, folder, config)

        shards = weight_files(folder)
        if missing := [shard for shard in shards if shard not in files]:
            raise ModelError(f"Cannot import {repo}: {missing[0]} is missing.")
        folder = fetch([*small_files, *shards])
        logger.info("Converting %s to %s", repo, quant)
        for writer, layout in layouts.items():
            write_weights(writer, [folder / shard for shard in shards], layout)
            writer.close()
        quantize(exact, finished, quant)
    return _synced(finished), _synced(projector) if recipe.projector else None


def _recipe(config: dict[str, Any]) -> _Recipe:
    if (architecture := architecture_of(config)) not in _RECIPES:
        raise UnsupportedModelError(
            f"Only Llama, SmolLM3, BERT and Idefics3 safetensors can be imported, and this model is {architecture}"
        )
    return _RECIPES[architecture]


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except (SpeculativeError, SafetensorError) as error:
        raise ModelError(f"Cannot import {repo}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"Cannot import {repo}: one of its JSON files is malformed ({error!r}).") from error


def _synced(path: Path) -> Path:
    """A power cut must not leave a short file under the final name."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path
