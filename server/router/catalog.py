"""Which models there are, and the settings of each. A request's name is only ever looked up here."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from server.args.arguments import Invocation, S, validate
from server.args.sources import Given, overlay
from server.errors import UsageError
from server.models.facts import facts_of
from server.models.folders import ModelFile
from server.models.names import PREFERRED_QUANTS, heads_named, heads_usable
from server.models.pulled import same_model
from server.models.resolve import reads_images
from server.request import digest
from server.router.discovery import OLLAMA, OTHER_PROGRAMS, Found, discover
from server.router.presets import EVERY_MODEL, PresetOnly, Section, read_presets
from server.settings.server import PER_REQUEST, ServerSettings
from speculative import LoadError

logger = logging.getLogger(__name__)

Givens = Mapping[str, Given]


@dataclass(frozen=True)
class Entry:
    name: str
    # As in `Found`.
    source: str
    settings: ServerSettings
    preset: PresetOnly
    listed: bool = True
    # The folder above its own for slot files. Files that lie there can be restored too.
    common_slots: Path | None = None
    # Its settings as a command line, where clients of llama-server's router look for the context.
    args: tuple[str, ...] = ()
    # Why it cannot be served. It is then not listed.
    fault: str = ""

    @cached_property
    def load_settings(self) -> dict[str, Any]:
        """Entries in which these are equal share one loaded model."""
        own_folders = {"cache_dir": self.settings.cache_dir, "slot_save_path": self.settings.slot_save_path}
        values = {name: value for name, value in self.settings if name not in PER_REQUEST}
        return values | {name: folder and folder.parent for name, folder in own_folders.items()}


def serves_several(invocation: Invocation[ServerSettings]) -> bool:
    """Raises UsageError if the settings ask for one model and for several."""
    settings, sources = invocation.settings, invocation.sources
    one = sources.get("model") or sources.get("hf_repo")
    several = sources.get("models_dir") or sources.get("models_preset")
    if one and several:
        raise UsageError(f"{one} asks for one model, and {several} for several: keep one of them")
    return bool(several or (not one and ("models_max" in sources or not settings.models_autoload)))


def read_sections(settings: ServerSettings) -> dict[str, Section]:
    return read_presets(settings.models_preset) if settings.models_preset else {}


def read_catalog(invocation: Invocation[ServerSettings]) -> list[Entry]:
    return catalog_of(invocation, discover(invocation.settings), read_sections(invocation.settings))


def catalog_of(
    invocation: Invocation[ServerSettings], on_disk: Mapping[str, Found], sections: Mapping[str, Section]
) -> list[Entry]:
    """A flag beats a model's section, then comes its store, then `[*]`, then the environment. Raises UsageError."""
    found = _with_usable_names(on_disk)
    short_names = {name: each.short_name for name, each in found.items() if each.short_name not in ("", *found)}
    shared = sections.get(EVERY_MODEL, Section("")).given
    own = _by_model({name: each for name, each in sections.items() if name != EVERY_MODEL}, found, short_names)
    for name, section in own.items():
        if {"model", "hf_repo"} & {*section.given, *(() if name in found else shared)}:
            found[name] = Found("preset")
        elif name not in found:
            logger.warning("%s: [%s] is left out: it is no model that is here, and has no `model`", section.where, name)

    # The command line's alias would name every model.
    given = {name: value for name, value in invocation.given.items() if name != "alias"}
    flags = {name: value for name, value in given.items() if value.source.startswith("-")}
    entries = []
    for name, each in sorted(found.items()):
        weaker, stronger = overlay(given, shared), overlay(own[name].given if name in own else {}, flags)
        settings = _validated(ServerSettings, overlay(weaker, stronger))
        stored = _files(each.file, settings) if each.file else dict(each.given)
        if each.source == "cache" and name in short_names:
            stored["alias"] = Given(short_names[name], name)
        try:
            entry = _entry(name, each.source, overlay(weaker, stored, stronger))
            fault = each.fault or _fault(entry)
        except UsageError as error:
            if each.source != OLLAMA:
                raise
            entry, fault = _entry(name, each.source, overlay(weaker, stronger)), str(error)
        if fault:
            logger.warning("%s is left out: %s", name, fault)
        entries.append(replace(entry, fault=fault))
    entries = _without_shadowed(entries)
    _check_names(entries)
    return [replace(entry, listed=not (entry.fault or _is_duplicate(entry, entries))) for entry in entries]


def _with_usable_names(on_disk: Mapping[str, Found]) -> dict[str, Found]:
    usable = {}
    for name, each in on_disk.items():
        if (path := str(each.file.path) if each.file else name) != path.encode(errors="replace").decode():
            logger.warning("%r is left out: its name is not UTF-8", path)
            continue
        for rival in each.rivals:
            logger.warning("%s is left out: the name %s means %s", rival, name, path)
        usable[name] = each
    return usable


def _fault(entry: Entry) -> str:
    """Another program's models were not chosen for this server, so they get a look beforehand."""
    settings = entry.settings
    if entry.source not in OTHER_PROGRAMS or not settings.model:
        return ""
    facts = facts_of(settings.model)
    if (
        facts.fault
        or facts.has_chat_template
        or facts.only_embeds
        or settings.chat_template
        or settings.chat_template_file
    ):
        return facts.fault
    return "its file has no Jinja chat template. Give it `chat-template-file` in a preset"


def _without_shadowed(entries: list[Entry]) -> list[Entry]:
    """A name that the user has given beats the same one in another program's store."""
    own = {alias for entry in entries if entry.source not in OTHER_PROGRAMS for alias in entry.settings.alias}
    return [entry for entry in entries if entry.source not in OTHER_PROGRAMS or entry.name not in own]


def _by_model(
    sections: Mapping[str, Section], names: Collection[str], short_names: Mapping[str, str]
) -> dict[str, Section]:
    """A heading may spell a model's name in any case, or give its short name."""
    untagged = {name.lower().removesuffix(":latest"): name for name in names}
    spellings = {short.lower(): name for name, short in short_names.items()} | {name.lower(): name for name in names}
    own: dict[str, Section] = {}
    for heading, section in sections.items():
        # A section with a model of its own keeps its name, and so its folders, whatever Ollama has pulled since.
        known = spellings if {"model", "hf_repo"} & set(section.given) else untagged | spellings
        name = heading if heading in names else known.get(heading.lower(), heading)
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
    if len(defaults := [entry.name for entry in entries if entry.preset.default]) > 1:
        raise UsageError(f"--models-preset: only one model can be the default, not {defaults[0]} and {defaults[1]}")
    owners: dict[str, str] = {}
    for entry in entries:
        for alias in entry.settings.alias:
            if owners.setdefault(alias, entry.name) != entry.name:
                raise UsageError(f"--models-preset: the name {alias} would mean both {owners[alias]} and {entry.name}")


def _is_duplicate(entry: Entry, entries: list[Entry]) -> bool:
    deduplicating = (other.settings for other in entries if other.preset.dedup_cache_models)
    named = (name for other in deduplicating for name in (other.hf_repo, other.spec_draft_hf_repo) if name)
    return entry.source == "cache" and any(same_model(name, entry.name) for name in named)


def look_up(name: str, entries: Collection[Entry]) -> Entry | None:
    """By its name or an alias. Failing that, in any case, with or without `:latest`, or as `pull` would take it."""

    def plain(text: str) -> str:
        return text.lower().removesuffix(":latest")

    found = [entry for entry in entries if name in entry.settings.alias]
    found = found or [entry for entry in entries if plain(name) in map(plain, entry.settings.alias)]
    if found:
        return found[0] if len(found) == 1 else None
    quants = [entry for entry in entries if same_model(name, entry.name)]
    preferred = (entry for quant in PREFERRED_QUANTS for entry in quants if entry.name.endswith(f":{quant}"))
    return next(chain(preferred, quants), None)
