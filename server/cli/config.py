"""Read a `--config` file: `NAME=value` lines, from a path or a preset's name."""

import codecs
import os
import re
from collections import ChainMap
from collections.abc import Mapping
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream

from server.cli.errors import UsageError
from speculative.options import unquote

# A link to `configs/` in a checkout, and a copy of it in a wheel.
PRESETS = Path(__file__).parent / "presets"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# `${NAME}` or `${NAME:-default}`. Without braces only `$NAME/` counts, since keys and patterns hold dollars too.
_REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}|^\$(\w+)(?=/)")
_LARGEST_FILE = 1 << 20
# What web pages and word processors put into copied text.
_TYPOGRAPHY = str.maketrans({"\ufeff": None, "\u200b": None, "\u00a0": " ", "“": '"', "”": '"'})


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


def _decode(data: bytes) -> str:
    # PowerShell's `>` writes UTF-16, and an old Notepad the Windows code page.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_config(name: str) -> dict[str, str]:
    """The file's variables, with `${NAME}` expanded. Raises UsageError for a line that sets nothing."""
    try:
        with locate(name).open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"--config {name}: {error.strerror}") from None
    text = _decode(data).translate(_TYPOGRAPHY)
    if len(data) > _LARGEST_FILE or "\0" in text:
        raise UsageError(f"--config {name}: expected a text file of NAME=value lines")
    variables: dict[str, str] = {}
    for line in parse_stream(StringIO(text, newline=None)):
        if line.key is None and not line.error:
            continue
        # The parser counts from the blank lines before a statement.
        source = line.original.string
        number = line.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        if line.key is None or line.value is None or not _NAME.fullmatch(line.key):
            raise UsageError(f"{name}, line {number}: expected NAME=value")
        key = line.key.upper() if line.key.upper().startswith(("LLAMA_", "GGML_")) else line.key
        variables[key] = _expand(unquote(line.value), ChainMap(os.environ, variables), f"{name}, line {number}")
    return variables


def _expand(value: str, variables: Mapping[str, str], where: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        # Taken as empty, a missing key would leave the server open.
        if not variables.get(name) and match[2] is None:
            raise UsageError(f"{where}: the variable {name} is not set")
        return variables.get(name) or match[2]

    return _REFERENCE.sub(replacement, value)
