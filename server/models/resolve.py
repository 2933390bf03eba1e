"""Finds a model on this machine, or else brings it here."""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import speculative
from server.models.drafters import drafters_for
from server.models.errors import HubError, ModelError
from server.models.names import (
    ModelName,
    choose,
    choose_own_head,
    choose_projector,
    heads_named,
    heads_usable,
    models_among,
    parts_of,
)
from server.models.store import Store, files_in
from server.settings.models import SourceSettings
from speculative import internal

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"

_WEIGHT_FILES = {"model.safetensors", "model.safetensors.index.json"}

S = TypeVar("S", bound=SourceSettings)


class _NoHeadError(ModelError):
    """The repository has no head of the wanted kind."""


def resolve_models(settings: S) -> S:
    """A copy of engine settings in which `model`, `spec_draft_model` and `mmproj` are files that are here."""
    model = resolve_model(settings)
    files: dict[str, object] = {"model": model}
    if draft := _resolve_draft(_alone(settings)):
        files["spec_draft_model"] = draft
    elif draft := _own_drafter(settings, model):
        files |= {"spec_draft_model": draft, "spec_draft_optional": True}
    if projector := _own_projector(settings, model):
        files["mmproj"] = projector
    return settings.model_copy(update=files)


def _alone(settings: S) -> S:
    """For pulling a file with none of its companions."""
    return settings.model_copy(update={"mmproj_auto": False, "spec_draft_auto": False})


def _wants_drafter(settings: SourceSettings) -> bool:
    """Whether one is wanted that nobody has named. Only the priced policy stops asking one that does not pay."""
    if not settings.spec_draft_auto or settings.spec_draft_hf_repo:
        return False
    if not isinstance(settings, speculative.EngineSettings):
        return True
    drafts = "auto" in settings.spec_type and settings.spec_policy == "priced" and settings.spec_draft_n_max > 0
    return drafts and not settings.spec_draft_model


def _own_drafter(settings: SourceSettings, model: Path) -> Path | None:
    """The head that came with a model, or else a small model. Neither is needed, so no failure is an error."""
    if not _wants_drafter(settings):
        return None
    store, by_name = Store.locate(settings.model_store), not getattr(settings, "model", None)
    try:
        shape = internal.read_shape(model)
        embeds = speculative.Embedder.is_only_use(speculative.EmbedderSettings.model_construct(model=model))
    except speculative.LoadError:
        return None
    if shape.can_run_head or embeds or getattr(settings, "reranking", False):
        return None
    own = [ModelName.parse(settings.hf_repo)] if by_name and settings.hf_repo else []
    heads = (store.beside(name, model, partial(choose_own_head, quant=name.quant))[0] for name in own)
    names = drafters_for(shape)
    small = (_small_model(name, store, _alone(settings), fetch=by_name) for name in names)
    if found := next((path for path in chain(heads, small) if path and _is_readable(path)), None):
        logger.info("Drafting with %s. --no-spec-draft-auto turns that off.", found.name)
    elif names and not by_name:
        logger.info("A small model would make new text faster. To get it, run: forerun pull %s", names[0])
    return found


def _small_model(name: ModelName, store: Store, settings: SourceSettings, *, fetch: bool) -> Path | None:
    try:
        if fetch and not store.find(name)[0]:
            logger.info("Getting %s, a small model that drafts for this one", name)
            return _from_hub(name, store, settings, update=False, retry=False)
    except (ModelError, OSError) as error:
        logger.warning("Going on without it. %s", error)
    return store.find(name)[0] or store.find(replace(name, quant=None))[0]


def _is_readable(drafter: Path) -> bool:
    try:
        internal.read_shape(drafter)
    except speculative.LoadError as error:
        logger.warning("Not drafting with %s. %s", drafter.name, error)
        return False
    return True


def _wants_projector(settings: SourceSettings) -> bool:
    return settings.mmproj_auto and not getattr(settings, "mmproj", None)


def _own_projector(settings: SourceSettings, model: Path) -> Path | None:
    """It came with the model, so the hub is not asked: most models have none."""
    if not (settings.hf_repo and _wants_projector(settings)):
        return None
    name = ModelName.parse(settings.hf_repo, settings.hf_file)
    found, damaged = Store.locate(settings.model_store).beside(name, model, choose_projector)
    if damaged:
        raise ModelError(f"{damaged} is damaged. Run `forerun pull --update {settings.hf_repo}` to fetch it again.")
    return found if found and reads_images(found) else None


def reads_images(projector: Path) -> bool:
    """Some read only sound. Raises LoadError."""
    return bool(internal.read_header(projector).metadata.get("clip.has_vision_encoder"))


def _resolve_draft(settings: SourceSettings) -> Path | None:
    path, types = getattr(settings, "spec_draft_model", None), getattr(settings, "spec_type", ())
    repo = settings.spec_draft_hf_repo
    if path and (not repo or path.exists()):
        return local_model(path)
    if repo:
        name = ModelName.parse(repo, path and path.as_posix())
        if not name.file:
            name = replace(name, heads=heads_usable(types))
        return _pull(name, settings, update=False)
    if settings.hf_repo and not getattr(settings, "model", None) and (heads := heads_named(types)):
        return _own_head(replace(ModelName.parse(settings.hf_repo, settings.hf_file), heads=heads), settings)
    return None


def _own_head(name: ModelName, settings: SourceSettings) -> Path | None:
    """The head that lies beside a model in its repository. Many models have theirs inside, and then there is none."""
    try:
        return _pull(replace(name, or_model=False), settings, update=False)
    except (_NoHeadError, HubError) as error:
        logger.info("Going on with no separate head. %s", error)
        return None


def resolve_model(settings: SourceSettings) -> Path:
    """The file of `model` where the settings have one, else of `hf_repo`, else of the default model."""
    if path := getattr(settings, "model", None):
        return local_model(path)
    if settings.hf_file and not settings.hf_repo:
        raise ModelError("--hf-file needs --hf-repo to say which repository it is in.")
    return pull(settings.hf_repo or DEFAULT_MODEL, settings)


def local_model(path: Path) -> Path:
    """Checks that a GGUF is all there, and gives its first part, which is the one that llama.cpp opens."""
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a folder. -m takes a GGUF file.")
        if not path.exists():
            is_name = len(path.parts) == 2 and path.suffix.lower() != ".gguf" and not path.parent.exists()
            hint = f" For a model on Hugging Face, use -hf {path}." if is_name else ""
            raise ModelError(f"The model file {path} does not exist.{hint}")
        parts = [path.with_name(part) for part in parts_of(path.name)]
        for part in parts:
            if not part.exists():
                raise ModelError(f"The model is split into {len(parts)} files, and {part} is missing.")
            with part.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise ModelError(f"{part} is not a GGUF file, or it is damaged.")
    except OSError as error:
        raise ModelError(f"Cannot read the model: {error}") from error
    return parts[0]


def pull(name: str, settings: SourceSettings | None = None, *, update: bool = False) -> Path:
    """The GGUF of OWNER/REPO[:QUANT]. One that is already here is used with no request, unless `update` is set."""
    settings = settings or SourceSettings()
    return _pull(ModelName.parse(name, settings.hf_file), settings, update)


def pull_with_drafter(name: str, settings: SourceSettings, *, update: bool = False) -> Path:
    """Also brings the drafter that a server would use, for one that is started with the file's path."""
    model = pull(name, settings, update=update)
    _own_drafter(settings.model_copy(update={"hf_repo": name}), model)
    return model


def _pull(name: ModelName, settings: SourceSettings, update: bool) -> Path:
    store = Store.locate(settings.model_store)
    try:
        found, damaged = (None, None) if update else store.find(name)
        if found and name.is_first_choice(found.name):
            return found
        try:
            return _from_hub(name, store, settings, update, retry=found is None and name.or_model)
        except HubError as error:
            if damaged:
                raise ModelError(f"{damaged} is damaged, and cannot be fetched again. {error}") from error
            if not update and (found := found or _from_downloaded_weights(name, store)):
                logger.info("Using %s, which is here. %s", found.name, error)
                return found
            raise
    except OSError as error:
        raise ModelError(f"Cannot store {name}: {error}") from error


def _from_hub(name: ModelName, store: Store, settings: SourceSettings, update: bool, *, retry: bool) -> Path:
    if settings.offline or os.environ.get("HF_HUB_OFFLINE", "").upper() in {"1", "ON", "YES", "TRUE"}:
        raise HubError(f"Cannot get {name} in offline mode. Run `forerun pull` for it while online.")
    from server.models.hub import Hub

    hub = Hub(name, store, settings.hf_token)
    files = hub.files(retry=retry)
    if parts := choose(files, name):
        projector = choose_projector(files, parts[0]) if _wants_projector(settings) else None
        head = choose_own_head(files, parts[0], name.quant) if _wants_drafter(settings) else None
        try:
            if head:
                hub.download(parts_of(head))
        except ModelError as error:
            logger.warning("Going on without its MTP head. %s", error)
        # The model comes last, so that it is never here without its projector.
        return hub.download([*([projector] if projector else ()), *parts]) / parts[0]
    if not name.or_model:
        raise _NoHeadError(f"{name.repo} has no {name.heads[0]}-*.gguf.")
    if _is_importable(name, files):
        return _import(name, files, hub.download, store, update)
    if models := models_among(files):
        raise ModelError(f"{name.repo} has no GGUF for {name.file or name.quant}. It has: {', '.join(sorted(models))}.")
    raise ModelError(f"{name.repo} has no {name.file or 'GGUF file, and no safetensors model to import'}.")


def _from_downloaded_weights(name: ModelName, store: Store) -> Path | None:
    """Another quant of a model that was imported before needs no network."""
    snapshot = next((folder for folder in store.snapshots(name) if any(folder.glob("*.safetensors"))), None)
    if snapshot is None:
        return None
    files = files_in(snapshot)
    # Another program may have downloaded only part of the model, and its chat template would be lost without a word.
    if not _is_importable(name, files) or "tokenizer_config.json" not in files:
        return None
    if damaged := store.first_damaged(snapshot, files):
        raise ModelError(f"{damaged} is damaged. Run `forerun pull {name}` while the hub answers, to fetch it again.")
    from server.models.importer.weights import weight_files

    # With a shard missing, the cause to report is whatever kept it from coming.
    if not files.issuperset(weight_files(snapshot)):
        return None
    return _import(name, files, lambda _: snapshot, store, update=False)


def _is_importable(name: ModelName, files: Collection[str]) -> bool:
    return name.or_model and not name.file and "config.json" in files and not _WEIGHT_FILES.isdisjoint(files)


def _import(
    name: ModelName, files: Collection[str], fetch: Callable[[Sequence[str]], Path], store: Store, update: bool
) -> Path:
    from server.models.importer import default_quant, import_model

    quant = name.quant or default_quant(name.repo, fetch)
    with store.importing(name) as scratch:
        destination = store.import_path(name, quant)
        # The import that held the lock may have been of this very model.
        if update or not destination.exists():
            model, projector = import_model(name.repo, quant, files, fetch, scratch)
            # The model comes last, so that it is never here without its projector.
            if projector:
                projector.replace(store.projector_path(name))
            model.replace(destination)
    return destination
