"""The models that are on this machine, each under the name that `pull` finds it by."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from server.models.errors import ModelError
from server.models.folders import ModelFile, with_companions
from server.models.names import MAIN, ModelName, models_among, names_of, parts_of
from server.models.store import Store, files_in


@dataclass(frozen=True)
class Pulled:
    name: str
    # With the quant's last word alone, as llama-server lists it, where that finds it too: Q4_K_XL for UD-Q4_K_XL.
    short_name: str
    # All its parts, of each commit that is here. The first is the one to open.
    files: tuple[Path, ...]
    # The download or the import that has the first.
    folder: Path

    @property
    def path(self) -> Path:
        return self.files[0]

    def with_companions(self) -> ModelFile:
        return with_companions(self.folder, self.path.relative_to(self.folder).as_posix(), files_in(self.folder))

    @property
    def size(self) -> int:
        return size_of(self.files)


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in {file.resolve() for file in files})


def pulled_models(store: Store) -> list[Pulled]:
    """It reads no model, and makes no request."""
    models: dict[str, Pulled] = {}
    for source, folder in (*_snapshots(store), *_imports(store)):
        here = files_in(folder)
        for file in models_among(here):
            name, short_name = names_of(file, source, here)
            known = models.get(name.lower()) or Pulled(name, short_name, (), folder)
            models[name.lower()] = replace(known, files=(*known.files, *(folder / part for part in parts_of(file))))
    return [model for _, model in sorted(models.items())]


def same_model(typed: str, name: str) -> bool:
    """Whether a name as `-hf` takes it can mean the pulled model `name`. With no quant, it can mean any."""
    with suppress(ModelError):
        wanted, own = ModelName.parse(typed), ModelName.parse(name)
        same_source = (wanted.repo.lower(), wanted.revision) == (own.repo.lower(), own.revision)
        return same_source and wanted.quant in (None, own.quant) and wanted.file in (None, own.file)
    return False


def remove(model: Pulled, store: Store) -> int:
    """Returns the bytes freed: a download that another name also links to stays."""
    try:
        files = [*model.files, *_orphaned_projector(model, store)]
        sizes = {file.resolve(): file.stat().st_size for file in files}
        for file in files:
            file.unlink()
        linked = {file.resolve() for file in store.hub_cache.glob("*/snapshots/**/*") if file.is_symlink()}
        # A link may lead out of the store, to a file that is the user's own.
        blobs = [blob for blob in sizes.keys() - linked if blob.is_relative_to(store.hub_cache.resolve())]
        for blob in blobs:
            blob.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"{model.name} cannot be removed: {error}") from None
    return sum(size for blob, size in sizes.items() if not blob.exists())


def _orphaned_projector(model: Pulled, store: Store) -> list[Path]:
    """An import's goes with its last quant: no other command would remove it."""
    projector = store.projector_path(ModelName.parse(model.name))
    quants = {projector.with_name(file) for file in models_among(files_in(projector.parent))}
    return [projector] if quants and quants <= set(model.files) and projector.exists() else []


def other_downloads(model: Pulled, store: Store) -> list[Path]:
    """What its repository has here that is no model: an import's safetensors, a projector or a head."""
    models = {file for other in pulled_models(store) for file in other.files}
    repo = ModelName.parse(model.name).repo.lower()
    folders = [folder for source, folder in _snapshots(store) if source.repo.lower() == repo]
    return [folder / file for folder in folders for file in files_in(folder) if folder / file not in models]


def _snapshots(store: Store) -> Iterator[tuple[ModelName, Path]]:
    for folder in sorted(store.hub_cache.glob("models--*--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/")
        seen = set()
        commits = (snapshot.name for snapshot in sorted(folder.glob("snapshots/*")))
        for revision in (MAIN, *sorted(files_in(folder / "refs")), *commits):
            for snapshot in store.snapshots(source := ModelName(repo, revision=revision)):
                if snapshot not in seen:
                    seen.add(snapshot)
                    yield source, snapshot


def _imports(store: Store) -> Iterator[tuple[ModelName, Path]]:
    """Their folders are in lower case. The downloads that they were made from have the hub's spelling."""
    spellings = {source.repo.lower(): source.repo for source, _ in _snapshots(store)}
    for folder in sorted(store.imports.glob("*/*/")):
        repo, _, revision = f"{folder.parent.name}/{folder.name}".partition("@")
        yield ModelName(spellings.get(repo, repo), revision=unquote(revision) or MAIN), folder
