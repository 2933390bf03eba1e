"""The models in a folder of the user's own, and the files that lie beside a model."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from server.models.names import (
    HEADS,
    HeadRule,
    ModelName,
    choose_head,
    choose_projector,
    is_head,
    models_among,
    names_of,
    starts_as_head,
    stem_of,
)


@dataclass(frozen=True)
class ModelFile:
    path: Path
    projector: Path | None = None
    # The nearest of each kind.
    heads: Mapping[str, Path] = field(default_factory=dict)


def with_companions(folder: Path, model: str, files: Collection[str], rule: HeadRule = is_head) -> ModelFile:
    """`files` are those of the folder, and `model` is one of them."""
    projector = choose_projector(files, model)
    heads = {kind: folder / head for kind in HEADS if (head := choose_head(files, kind, model, rule=rule))}
    return ModelFile(folder / model, folder / projector if projector else None, heads)


def models_in(folder: Path) -> Iterator[tuple[str, ModelFile]]:
    """Each with its name. As in llama-server, only a model in a subfolder has companions. Raises OSError."""
    for file in models_among(_files(folder), starts_as_head):
        yield stem_of(file), ModelFile(folder / file)
    for subfolder, files in _subfolders(folder):
        models = models_among(files, starts_as_head)
        for file in models:
            name = subfolder.name if len(models) == 1 else f"{subfolder.name}/{stem_of(file)}"
            yield name, with_companions(subfolder, file, files, starts_as_head)
        # LM Studio's layout. Its folders are repositories, so its models get the names that pulled ones would.
        for inner, files in _subfolders(subfolder):
            for file in models_among(files, starts_as_head):
                name = names_of(file, ModelName(f"{subfolder.name}/{inner.name}"), files)[0]
                yield name, with_companions(inner, file, files, starts_as_head)


def _subfolders(folder: Path) -> Iterator[tuple[Path, set[str]]]:
    """Not those that cannot be read, such as lost+found."""
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            yield path, _files(path)


def _files(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.name.startswith(".") and path.is_file()}
