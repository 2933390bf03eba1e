"""Read a `--config` file: `NAME=value` lines, from a path or a preset's name."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream

from server.args.sources import Given
from server.errors import UsageError
from server.text_files import read_entries
from speculative import InputError
from speculative.internal import unquote

# A link to `configs/` in a checkout, and a copy of it in a wheel.
PRESETS = Path(__file__).parent / "presets"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_BRACED = r"\$\{(?P<braced>\w+)(?::-(?P<default>[^}$]*))?\}"
_REFERENCE = re.compile(_BRACED + r"|\$(?P<bare>[A-Za-z_]\w*)", re.ASCII)
# Keys and patterns hold dollars too, and single quotes keep those.
_SINGLE_QUOTED_REFERENCE = re.compile(_BRACED, re.ASCII)
# What web pages put into copied text.
_SPACES = str.maketrans({"\u200b": None, "\u00a0": " "})

_BARE, _DOUBLE, _SINGLE = "", '"', "'"
_KEEP = "put the value in single quotes to keep it as it is"
# Shells, Docker and dotenv read these differently, or they are slips. Each row: the quotes, a pattern, what to say.
_AMBIGUOUS = (
    ({_BARE, _DOUBLE, _SINGLE}, r"(?i)(?<![\w{$])(LLAMA|GGML)_\w+\s*=", "give each variable a line of its own"),
    ({_BARE}, r"\s[A-Z_][A-Z0-9_]*=", "give each variable a line of its own, or put the value in quotes"),
    ({_BARE}, r"\s(;|//)|\s\\$", "a comment starts with #, and a line cannot be continued; else use quotes"),
    ({_BARE}, r"^[“”‘’„«]", "the quotes do not pair up; use straight ones"),
    ({_BARE, _DOUBLE}, r"\\\$", f"a backslash does not escape a dollar here; {_KEEP}"),
    (
        {_BARE, _DOUBLE},
        rf"(?!{_BRACED})\$[({{]|^`.*`$|(?<!{{)%(?![0-9A-F]{{2}}%[0-9A-F]{{2}})[A-Za-z_]\w*%",
        f"only $NAME, ${{NAME}} and ${{NAME:-default}} are expanded; {_KEEP}",
    ),
)
# The parser would turn `"D:\temp"` into a tab, and halve the backslashes of `'\\host'`.
_ESCAPES = {
    _DOUBLE: (r'"(?:[^"\\]|\\[^abfnrtv])*\\[abfnrtv]', f"a backslash here could be an escape; {_KEEP}"),
    _SINGLE: (r"'[^']*\\\\", "two backslashes here could mean one; write the value with no quotes"),
}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.env"))


def preset_title(name: str) -> str:
    """A preset's first line says what it is for."""
    return locate(name).read_text(encoding="utf-8").partition("\n")[0].strip("# .")


def locate(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for ~nobody)
    if path.exists() and not path.is_dir():
        return path
    # The docs say `configs/cpu.env`, which should also work with no checkout.
    if (preset := name.removeprefix("configs/").removesuffix(".env")) in preset_names():
        return PRESETS / f"{preset}.env"
    raise UsageError(f"--config {name}: no such file or preset; the presets are {', '.join(preset_names())}")


def read_config(name: str) -> list[tuple[str, Given]]:
    """The file's variables in order, expanded. Raises UsageError for a line whose meaning is in doubt."""
    try:
        text = read_entries(locate(name), f"--config {name}").translate(_SPACES)
    except InputError as error:
        raise UsageError(str(error)) from None
    if not text.strip():
        # As a failed command or mount leaves it. It may have been meant to hold the key.
        raise UsageError(f"--config {name} is empty")
    variables: list[tuple[str, Given]] = []
    for line in parse_stream(StringIO(text)):
        if line.key is None and not line.error:
            continue
        # The parser counts from the blank lines before a statement.
        source = line.original.string
        number = line.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        where = f"{name}, line {number}"
        if line.key is None or line.value is None or not _NAME.fullmatch(line.key):
            raise UsageError(f"{where}: expected NAME=value")
        key = line.key.upper() if line.key.upper().startswith(("LLAMA_", "GGML_")) else line.key
        known = ChainMap(os.environ, {earlier: given.text for earlier, given in variables})
        value = _value(line.value, source.partition("=")[2].lstrip(), known, where)
        variables.append((key, Given(value, f"{key} in {where}")))
    return variables


def _value(parsed: str, typed: str, variables: Mapping[str, str], where: str) -> str:
    quote = typed[0] if typed.startswith((_DOUBLE, _SINGLE)) else _BARE
    parsed = parsed if quote else unquote(parsed)
    if quote and re.match(_ESCAPES[quote][0], typed):
        raise UsageError(f"{where}: {_ESCAPES[quote][1]}")
    for quotes, pattern, advice in _AMBIGUOUS:
        if quote in quotes and re.search(pattern, parsed):
            raise UsageError(f"{where}: {advice}")

    def expansion(match: re.Match[str]) -> str:
        value: str | None = variables.get(match["braced"] or match["bare"])
        value = value if value or match["default"] is None else match["default"]
        if value is not None:
            return value
        # Taken as empty, a missing key would leave the server open.
        if match["braced"]:
            raise UsageError(f"{where}: the variable {match['braced']} is not set")
        # With no braces, the name may be the rest of a key.
        raise UsageError(f"{where}: the variable after $ is not set; if it is none, {_KEEP}")

    return (_SINGLE_QUOTED_REFERENCE if quote == _SINGLE else _REFERENCE).sub(expansion, parsed)
