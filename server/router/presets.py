"""Read `--models-preset`: an INI file with a section for each model. configparser would not tell a key's line."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from server.args.foreign import FOREIGN_FLAGS
from server.args.sources import Findings, Given, read_flags, read_variables
from server.errors import UsageError
from server.settings.router import RouterSettings
from server.settings.server import ServerSettings
from server.text_files import read_entries
from speculative import InputError
from speculative.internal import Option, Settings, setting, unquote

logger = logging.getLogger(__name__)

EVERY_MODEL = "*"
_SECTION = re.compile(r"\[\s*(?P<name>[^\[\]]*[^\[\]\s])\s*\]\s*([;#].*)?")
_PAIR = re.compile(r"""-{0,2}(?P<key>[A-Za-z][\w.-]*)\s*=(?P<value>\s*("[^"]*"|'[^']*'|“[^”]*”)|.*?)(\s+[;#].*)?""")
# To ignore one of these would leave a server less closed than was meant.
_GUARDS = {"api_key", "api_key_file", "ssl_cert_file", "ssl_key_file"}
_LISTS_OF_FILES = {"lora", "lora_scaled"}
_OF_THE_PORT = {
    *("host", "port", "api_prefix", "webui", "cors_origins", "allowed_hosts"),
    *("timeout", "max_connections", "max_body_bytes", "max_open_bytes", "max_json_depth"),
    *RouterSettings.model_fields,
} - {"sleep_idle_seconds"}


class PresetOnly(Settings):
    """The keys that are no flags."""

    load_on_startup: bool = setting(False, "Load the model when the server starts.")
    stop_timeout: float | None = setting(None, "Seconds that the model gets to stop, before it is killed.", ge=0)
    pin: bool = setting(False, "Once loaded, the model stays, and does not count toward --models-max.")
    default: bool = setting(False, "Answer requests that name no model, or one that is not here.")
    dedup_cache_models: bool = setting(False, "Do not list the pulled models that this section names.")


@dataclass
class Section:
    where: str
    given: dict[str, Given] = field(default_factory=dict)


def read_presets(path: Path) -> dict[str, Section]:
    """Raises UsageError with the line."""
    options = {option.name: option for option in ServerSettings.options() + PresetOnly.options()}
    sections: dict[str, Section] = {}
    section = None
    for where, line in _lines(path):
        if heading := _SECTION.fullmatch(line):
            if heading["name"] in sections:
                raise UsageError(f"{where}: {line} is already at {sections[heading['name']].where}")
            section = sections[heading["name"]] = Section(where)
        elif not (pair := _PAIR.fullmatch(line)):
            raise UsageError(f"{where}: expected [NAME], KEY = VALUE, or a comment that starts with ; or #")
        elif pair["key"].lower() == "version":
            continue
        elif section is None:
            raise UsageError(f"{where}: {pair['key']} needs a section: a model's name, or [{EVERY_MODEL}] for all")
        else:
            for name, text in _settings(pair["key"], unquote(pair["value"]), list(options.values()), where).items():
                _add(section, options[name], Given(text, f"{pair['key']} in {where}"))
    return sections


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    try:
        text = read_entries(path, f"--models-preset {path}")
    except InputError as error:
        raise UsageError(str(error)) from None
    # Web pages put these spaces into copied text.
    for number, line in enumerate(map(str.strip, text.replace("\u200b", "").replace("\xa0", " ").split("\n")), 1):
        if line and not line.startswith((";", "#")):
            yield f"{path}, line {number}", line


def _settings(key: str, value: str, options: list[Option], where: str) -> dict[str, str]:
    """The setting that a key gives. There is none if it has no value, or changes nothing here."""
    found = Findings()
    if key.upper().startswith("LLAMA_") or key == "HF_TOKEN":
        given = read_variables(found, options, {key.upper(): Given(value, key.upper())}, in_file=True)
    else:
        known = {flag for each in (*options, *FOREIGN_FLAGS) for flag in each.flags}  # type: ignore[attr-defined]
        known |= {flag for option in options for flag in option.off_flags}
        flag = next((flag for flag in (f"-{key}", f"-{key.lower()}") if flag in known), f"--{key.lower()}")
        if flag != flag.lower() and flag.lower() in known and value.isdecimal():
            raise UsageError(
                f"{where}: {key} is another flag than {key.lower()}: write the long name of the one you mean"
            )
        given, _ = read_flags(found, options, [f"{flag}={value}"], ())
    try:
        found.check()
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return {name: each.text for name, each in given.items() if value or name in _GUARDS}


def _add(section: Section, option: Option, given: Given) -> None:
    if option.name in _GUARDS:
        raise UsageError(f"{given.source} would not protect the server: give it as a flag or an env var")
    if option.name in _OF_THE_PORT:
        logger.warning("%s has no effect: it is a setting of the whole server", given.source)
        return
    text = given.text
    if (Path in option.types or option.name in _LISTS_OF_FILES) and not os.path.exists(text):  # noqa: PTH110 (Path's raises for a long name)
        text = text.replace("\\", "/")
    if option.is_list and (earlier := section.given.get(option.name)):
        text = earlier.text + option.separator + text
    section.given[option.name] = Given(text, given.source)
