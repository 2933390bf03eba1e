"""Turn a command line into settings: a flag beats an env var, which beats the `--config` file."""

import argparse
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

from pydantic import ValidationError

from server.cli.config import preset_names, read_config
from server.cli.errors import UsageError
from server.cli.reference import help_text
from server.cli.sources import Findings, Given, overlay, read_flags, read_variables
from server.settings import ServerSettings
from speculative.options import PREFIX, Option, Settings

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)
Extend = Callable[[argparse.ArgumentParser], object]


@dataclass(frozen=True)
class Invocation(Generic[S]):
    settings: S
    arguments: argparse.Namespace
    # The flag or variable that gave each setting that is not at its default.
    sources: Mapping[str, str]
    # Lines for the log, which is not set up until the settings are known.
    notes: list[str]


class _Parser(argparse.ArgumentParser):
    """Reads a command's own arguments. Its help also lists the settings, which `read_flags` reads."""

    settings_class: type[Settings] | None = None

    def own_flags(self) -> set[str]:
        return set(self._option_string_actions)

    def format_help(self) -> str:
        return super().format_help() + (help_text(self.settings_class, self.own_flags()) if self.settings_class else "")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def read(
    settings_class: type[S], argv: list[str], *, prog: str, description: str, extend: Extend | None = None
) -> Invocation[S]:
    """Raises UsageError. Variables of the config file that are not settings are put in the environment."""
    parser = _Parser(prog=prog, description=description, allow_abbrev=False)
    parser.settings_class = settings_class
    parser.add_argument(
        "--config", metavar="FILE", help=f"a file of NAME=value lines, or a preset: {', '.join(preset_names())}"
    )
    if extend:
        extend(parser)

    options, found = settings_class.options(), Findings()
    from_flags, rest = read_flags(found, options, argv, parser.own_flags())
    # A misspelt flag leaves its value behind, which must not be printed: it may be a key.
    arguments, strays = parser.parse_known_args(rest)

    # One file or environment serves every command, so the server's other settings are no mistake in it.
    known = list({option.name: option for option in ServerSettings.options() + options}.values())
    from_file = _read_file(found, known, arguments.config) if arguments.config else {}
    given = overlay(from_file, read_variables(found, known, os.environ, None), from_flags)
    found.check()
    if strays:
        parser.error(f"unrecognized arguments: {' '.join(strays)}")

    given = {name: value for name, value in given.items() if name in settings_class.model_fields}
    ignored = list(dict.fromkeys(found.ignored))
    notes = found.warnings + ([f"Accepted, with no effect here: {', '.join(ignored)}"] if ignored else [])
    sources = {name: value.source for name, value in given.items()}
    return Invocation(_validate(settings_class, given), arguments, sources, notes)


def parse(
    settings_class: type[S], argv: list[str], *, prog: str, description: str, extend: Extend | None = None
) -> tuple[S, argparse.Namespace]:
    """`extend` adds the command's own arguments, whose flags win over a setting's."""
    invocation = read(settings_class, argv, prog=prog, description=description, extend=extend)
    for note in invocation.notes:
        logger.warning("%s", note)
    return invocation.settings, invocation.arguments


def _read_file(findings: Findings, options: list[Option], name: str) -> dict[str, Given]:
    variables = read_config(name)
    if not variables:
        findings.warnings.append(f"--config {name} sets nothing")
    settings = {env for option in options for env in option.env_names if env.startswith("LLAMA_")}
    for key, value in variables.items():
        # ggml and the libraries under it read the process's environment.
        if key not in settings and not key.startswith(PREFIX):
            os.environ.setdefault(key, value)
    return read_variables(findings, options, variables, name)


def _validate(settings_class: type[S], given: Mapping[str, Given]) -> S:
    # The class reads the environment itself, and would bring back a variable that a rival flag has beaten.
    values = {option.name: option.default for option in settings_class.options() if option.find(os.environ)}
    try:
        return settings_class(**values | {name: value.text for name, value in given.items()})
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
