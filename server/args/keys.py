"""Whoever tried to give the server a key gets that key, or no start."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from server.args.key_syntax import key_fault
from server.args.sources import Given
from server.errors import UsageError
from server.settings.server import ServerSettings
from speculative.internal import unquote

_KEY_NAMES = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY")
_FILE_NAME = "LLAMA_ARG_API_KEY_FILE"
_NAMES = (*_KEY_NAMES, _FILE_NAME)
_LOOPBACK = {"127.0.0.1", "localhost", "::1"}
_ADVICE = f"the server reads {_KEY_NAMES[0]} and {_FILE_NAME}"
_MISNAMED = re.compile(r"L?LAMA_?(ARGS?_?)?(API_?)?(KEY|TOKEN)S?(_?FILE|_PATH)?")
# Clients read these too, so in the environment they need not be meant for this server.
_SHARED = re.compile(r"((FORERUN|LLAMA_?CPP|LLAMA_SERVER)_(ARG_)?(API_?)?|API_?)KEYS?(_FILE)?")
# A config file is written for this server.
_KEY_LIKE = re.compile(r".*API_?(KEY|TOKEN).*|((FORERUN|SERVER)_\w*)?(KEY|TOKEN|PASSWORD)S?(_FILE)?")


def check_key_sources(flags: Sequence[tuple[str, Given]], *variables: Sequence[tuple[str, Given]]) -> None:
    """Every attempt counts, even one that another source beats. Flags come under their setting's name."""
    _check_source([given for name, given in flags if name == "api_key"], is_file=False, adds_up=True)
    _check_source([given for name, given in flags if name == "api_key_file"], is_file=True)
    for source in variables:
        _check_source([given for name, given in source if name in _KEY_NAMES], is_file=False)
        _check_source([given for name, given in source if name == _FILE_NAME], is_file=True)
        for name, given in source:
            if _is_misnamed(name):
                raise UsageError(f"{given.source} is no setting: {_ADVICE}")


def check_meant_to_be_open(
    settings: ServerSettings, environment: Sequence[tuple[str, Given]], files: Sequence[tuple[str, Given]]
) -> None:
    """A server with no key does not start beside a variable that looks like its key."""
    if settings.api_key or settings.api_key_file:
        return
    suspects = [given for name, given in files if _KEY_LIKE.fullmatch(name.upper())]
    if not {host.strip().strip("[]").lower() for host in settings.host.split(",")} <= _LOOPBACK:
        suspects += [given for name, given in environment if _SHARED.fullmatch(name) and given.text]
    if suspects:
        raise UsageError(f"{suspects[0].source} gives this server no key: {_ADVICE}. For an open server, remove it")


def _check_source(attempts: Sequence[Given], *, is_file: bool, adds_up: bool = False) -> None:
    for given in attempts:
        text = unquote(given.text)
        if not text:
            raise UsageError(f"{given.source} is empty. Give it a value, or leave it out for a server with no key")
        for key in () if is_file else map(unquote, text.split(",")):
            if fault := key_fault(key) or (" " in key and "the key holds a space; commas separate keys"):
                raise UsageError(f"{given.source}: {fault}")
    if not adds_up and len({unquote(given.text) for given in attempts}) > 1:
        advice = "join the files" if is_file else "list the keys in one, with commas between them"
        raise UsageError(f"{attempts[0].source} and {attempts[-1].source} differ, and only one would count: {advice}")


def _is_misnamed(name: str) -> bool:
    plain = name.strip().upper().replace("-", "_")
    # OLLAMA_API_KEY is as near as a slip of the hand, and is another program's.
    near = plain.startswith("L") and bool(get_close_matches(plain, _NAMES, cutoff=0.9))
    return name not in _NAMES and (near or bool(_MISNAMED.fullmatch(plain)))
