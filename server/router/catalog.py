"""Which models there are, and the settings of each. A request's name is only ever looked up here."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from server.args.arguments import Invocation, S, validate
from server.args.sources import Given, overlay
from server.errors import UsageError
from server.models.folders import ModelFile, models_in
from server.models.names import heads_named, heads_usable
from server.models.pulled import pulled_models, same_model
from server.models.resolve import reads_images
from server.models.store import Store
from server.request import digest
from server.router.presets import EVERY_MODEL, PresetOnly, Section, read_presets
from server.settings.server import ServerSettings
from speculative import LoadError

logger = logging.getLogger(__name__)

Givens = Mapping[str, Given]


@dataclass(frozen=True)
class Entry:
    name: str
    # In llama-server's words: `cache`, `models_dir` or `preset`.
    source: str
    settings: ServerSettings
    preset: PresetOnly
    listed: bool = True
    # The folder above its own for slot files. Files that lie there can be restored too.
    common_slots: Path | None = None
    # Its settings as a command line, where clients of llama-server's router look for the context.
    args: tuple[str, ...] = ()


def serves_several(invocation: Invocation[ServerSettings]) -> bool:
    """Raises UsageError if the settings ask for one model and for several."""
    settings, sources = invocation.settings, invocation.sources
    one = sources.get("model") or sources.get("hf_repo")
    several = sources.get("models_dir") or sources.get("models_preset")
    if one and several:
        raise UsageError(f"{one} asks for one model, and {several} for several: keep one of them")
    return bool(several or (not one and ("models_max" in sources or not settings.models_autoload)))


def read_catalog(invocation: Invocation[ServerSettings]) -> list[Entry]:
    """A flag beats a model's section, which beats `[*]`, which beats the environment. Raises UsageError."""
    settings = invocation.settings
    pulled = pulled_models(Store.locate(settings.model_store))
    # For each name, its source and its file. A preset's section names the file itself.
    found: dict[str, tuple[str, ModelFile | None]] = {each.name: ("cache", each.with_companions()) for each in pulled}
    short_names = {each.name: each.short_name for each in pulled if each.short_name not in found}
    found |= {name: ("models_dir", file) for name, file in _in_folder(settings.models_dir).items()}
    sections = read_presets(settings.models_preset) if settings.models_preset else {}
    shared = sections.pop(EVERY_MODEL, Section("")).given
    own = _by_model(sections, found, short_names)
    for name, section in own.items():
        if {"model", "hf_repo"} & {*section.given, *(() if name in found else shared)}:
            found[name] = "preset", None
        elif name not in found:
            logger.warning("%s: [%s] is left out: it is no model that is here, and has no `model`", section.where, name)

    # The command line's alias would name every model.
    given = {name: value for name, value in invocation.given.items() if name != "alias"}
    flags = {name: value for name, value in given.items() if value.source.startswith("-")}
    entries = []
    for name, (source, file) in sorted(found.items()):
        weaker, stronger = overlay(given, shared), overlay(own[name].given if name in own else {}, flags)
        files = _files(file, _validated(ServerSettings, overlay(weaker, stronger))) if file else {}
        if source == "cache" and name in short_names:
            files["alias"] = Given(short_names[name], name)
        entries.append(_entry(name, source, overlay(weaker, files, stronger)))
    _check_names(entries)
    return [_hidden_if_duplicate(entry, entries) for entry in entries]


def _in_folder(folder: Path | None) -> dict[str, ModelFile]:
    models: dict[str, ModelFile] = {}
    try:
        for name, file in models_in(folder) if folder else ():
            if (path := str(file.path)) != path.encode(errors="replace").decode():
                logger.warning("%r is left out: its name is not UTF-8", path)
            elif models.setdefault(name, file) != file:
                logger.warning("%s is left out: the name %s means %s", file.path, name, models[name].path)
    except OSError as error:
        raise UsageError(f"--models-dir {folder} cannot be read: {error.strerror}") from None
    return models


def _by_model(
    sections: Mapping[str, Section], names: Collection[str], short_names: Mapping[str, str]
) -> dict[str, Section]:
    """A heading may spell a model's name in any case, or give its short name."""
    spellings = {short.lower(): name for name, short in short_names.items()} | {name.lower(): name for name in names}
    own: dict[str, Section] = {}
    for heading, section in sections.items():
        name = heading if heading in names else spellings.get(heading.lower(), heading)
        if own.setdefault(name, section) is not section:
            raise UsageError(f"{section.where}: {name} already has a section, at {own[name].where}")
    return own


def _files(file: ModelFile, settings: ServerSettings) -> dict[str, Given]:
    """A model, and those of its companions for which the settings have a use."""
    paths, optional = {"model": file.path}, {}
    kinds = (heads_usable if settings.spec_draft_auto else heads_named)(settings.spec_type)
    if heads := [file.heads[kind] for kind in kinds if kind in file.heads]:
        paths["spec_draft_model"] = heads[0]
        optional = {} if heads_named(settings.spec_type) else {"spec_draft_optional": Given("on", str(heads[0]))}
    if file.projector and settings.mmproj_auto:
        paths["mmproj"] = file.projector
        # A damaged one stays, so that the model's load names it.
        with suppress(LoadError):
            if not reads_images(file.projector):
                del paths["mmproj"]
    return {name: Given(str(path), str(path)) for name, path in paths.items()} | optional


def _validated(kind: type[S], given: Givens) -> S:
    return validate(kind, {name: value for name, value in given.items() if name in kind.model_fields})


def _entry(name: str, source: str, given: Givens) -> Entry:
    own = _validated(ServerSettings, given)
    # In one folder, each model would delete or overwrite the others' files.
    folder = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".")[:100] + f"-{digest(name)[:8]}"
    paths = {"cache_dir": own.cache_dir, "slot_save_path": own.slot_save_path}
    changes = {setting: path and path / folder for setting, path in paths.items()}
    settings = own.model_copy(update={"alias": tuple(dict.fromkeys([name, *own.alias])), **changes})
    return Entry(name, source, settings, _validated(PresetOnly, given), True, own.slot_save_path, _args(own, given))


def _args(settings: ServerSettings, given: Givens) -> tuple[str, ...]:
    """Only numbers and switches: a text may be a key, a path or a prompt."""
    words: list[str] = []
    for option in ServerSettings.options():
        value = getattr(settings, option.name) if option.name in given else None
        if isinstance(value, bool):
            words += (option.flags if value else option.off_flags)[:1]
        elif isinstance(value, int | float):
            words += option.flags[0], str(value)
    return tuple(words)


def _check_names(entries: list[Entry]) -> None:
    owners: dict[str, str] = {}
    for entry in entries:
        for alias in entry.settings.alias:
            if owners.setdefault(alias, entry.name) != entry.name:
                raise UsageError(f"--models-preset: the name {alias} would mean both {owners[alias]} and {entry.name}")


def _hidden_if_duplicate(entry: Entry, entries: list[Entry]) -> Entry:
    deduplicating = (other.settings for other in entries if other.preset.dedup_cache_models)
    named = (name for other in deduplicating for name in (other.hf_repo, other.spec_draft_hf_repo) if name)
    hidden = entry.source == "cache" and any(same_model(name, entry.name) for name in named)
    return replace(entry, listed=not hidden)
