"""Turn a command line into settings: a flag beats an env var, which beats the `--config` file."""

import argparse
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from pydantic import ValidationError

from server.args.config import preset_names, read_config
from server.args.keys import check_key_sources, check_meant_to_be_open
from server.args.reference import help_text, short_help_text
from server.args.sources import Findings, Given, overlay, read_flags, read_variables
from server.errors import UsageError
from server.settings.server import ServerSettings
from speculative.internal import PREFIX, Option, Settings

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)
Extend = Callable[[argparse.ArgumentParser], object]
# pydantic reads `8.000` as the integer 8, and a list of numbers reads `1,024` as 1 and 24.
_THOUSANDS = {int: re.compile(r"\d(\.\d{3}|,0\d\d)(?!\d)"), float: re.compile(r"\d,0\d\d(?!\d)")}


@dataclass(frozen=True)
class Invocation(Generic[S]):
    settings: S
    arguments: argparse.Namespace
    # Each setting that is not at its default, with the flag or variable that gave it.
    given: Mapping[str, Given]
    # Lines for the log, which is not set up until the settings are known.
    notes: list[str]

    @property
    def sources(self) -> dict[str, str]:
        return {name: value.source for name, value in self.given.items()}


class _Parser(argparse.ArgumentParser):
    """Reads a command's own arguments. Its help also lists settings, which `read_flags` reads."""

    settings_class: type[Settings] | None = None
    shows_all = False

    def own_flags(self) -> set[str]:
        return set(self._option_string_actions)

    def format_help(self) -> str:
        describe = help_text if self.shows_all else short_help_text
        return super().format_help() + (describe(self.settings_class, self.own_flags()) if self.settings_class else "")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: Any) -> None:
        parser.shows_all = True
        parser.print_help()
        parser.exit()


def read(
    settings_class: type[S], argv: list[str], *, prog: str, description: str, extend: Extend | None = None
) -> Invocation[S]:
    """Raises UsageError. Variables of the config file that are not settings are put in the environment."""
    parser = _Parser(prog=prog, description=description, allow_abbrev=False)
    parser.settings_class = settings_class
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every setting, with its default and env var")
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="FILE",
        help=f"a file of NAME=value lines, or a preset: {', '.join(preset_names())}; a later one beats an earlier one",
    )
    if extend:
        extend(parser)

    options, found = settings_class.options(), Findings()
    from_flags, rest = read_flags(found, options, argv, parser.own_flags())
    # A misspelt flag leaves its value behind, which must not be printed: it may be a key.
    arguments, strays = parser.parse_known_args(rest)

    # One file or environment serves every command, so the server's other settings are no mistake in it.
    known = list({option.name: option for option in ServerSettings.options() + options}.values())
    environment = [(name, Given(text, name)) for name, text in os.environ.items()]
    files = [read_config(name) for name in arguments.config]
    in_files = [variable for file in files for variable in file]
    from_files = [read_variables(found, known, dict(file), in_file=True) for file in files]
    given = overlay(*from_files, read_variables(found, known, dict(environment), in_file=False), from_flags)
    found.check()
    if strays:
        secret_flags = tuple(flag for option in known if option.secret for flag in option.flags)
        hidden = any(word.replace("_", "-").startswith(secret_flags) for word in argv)
        parser.error(f"unrecognized arguments: {'not shown, as one may be a key' if hidden else ' '.join(strays)}")

    given = {name: value for name, value in given.items() if name in settings_class.model_fields}
    settings = validate(settings_class, given)
    if isinstance(settings, ServerSettings):
        check_key_sources(found.flags, environment, *files)
        check_meant_to_be_open(settings, environment, in_files)
    _export(dict(in_files), known)

    notes = [f"--config {name} sets nothing" for name, file in zip(arguments.config, files, strict=True) if not file]
    if found.ignored:
        notes.append(f"Accepted, with no effect here: {', '.join(dict.fromkeys(found.ignored))}")
    return Invocation(settings, arguments, given, notes)


def parse(
    settings_class: type[S], argv: list[str], *, prog: str, description: str, extend: Extend | None = None
) -> tuple[S, argparse.Namespace]:
    """`extend` adds the command's own arguments, whose flags win over a setting's."""
    invocation = read(settings_class, argv, prog=prog, description=description, extend=extend)
    for note in invocation.notes:
        logger.warning("%s", note)
    return invocation.settings, invocation.arguments


def _export(variables: Mapping[str, Given], options: list[Option]) -> None:
    """ggml and the libraries under it read the process's environment."""
    settings = {env for option in options for env in option.env_names if env.startswith("LLAMA_")}
    for name, given in variables.items():
        if name not in settings and not name.startswith(PREFIX):
            os.environ.setdefault(name, given.text)


def validate(settings_class: type[S], given: Mapping[str, Given]) -> S:
    try:
        settings = settings_class.of({name: value.text for name, value in given.items()})
    except ValidationError as error:
        reasons: dict[str, list[str]] = {}
        for problem in error.errors():
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
            reason = reason.partition(", unable to parse")[0]
            reasons.setdefault(str(problem["loc"][0]) if problem["loc"] else "", []).append(reason)
        secrets = {option.name for option in settings_class.options() if option.secret}
        lines = []
        for name, alternatives in reasons.items():
            reason = ", or ".join(dict.fromkeys(alternatives)).replace(", or expected", ", or")
            if name in given:
                value = "" if name in secrets else f" {given[name].text!r}"
                reason = f"{given[name].source}: bad value{value}: {reason}"
            lines.append(reason)
        raise UsageError("; ".join(lines)) from None
    for name, typed in given.items():
        result = getattr(settings, name)
        first = result[0] if isinstance(result, tuple) and result else result
        if (pattern := _THOUSANDS.get(type(first))) and pattern.search(typed.text):
            raise UsageError(f"{typed.source}: bad value {typed.text!r}: write a number with no thousands separator")
    return settings
