"""Read a `--config` file: `NAME=value` lines, from a path or a preset's name."""

import codecs
import os
import re
from io import StringIO
from pathlib import Path

from dotenv.main import resolve_variables
from dotenv.parser import parse_stream

from server.cli.errors import UsageError
from speculative.options import unquote

# A link to `configs/` in a checkout, and a copy of it in a wheel.
PRESETS = Path(__file__).parent / "presets"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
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
        text = _decode(locate(name).read_bytes())
    except OSError as error:
        raise UsageError(f"--config {name}: {error.strerror}") from None
    pairs = []
    for line in parse_stream(StringIO(text.translate(_TYPOGRAPHY), newline=None)):
        if line.key is None and not line.error:
            continue
        if line.key is None or line.value is None or not _NAME.fullmatch(line.key) or "\0" in line.value:
            # The parser counts from the blank lines before a statement.
            source = line.original.string
            number = line.original.line + source[: len(source) - len(source.lstrip())].count("\n")
            raise UsageError(f"{name}, line {number}: expected NAME=value")
        pairs.append((line.key, unquote(line.value)))
    return {key: value or "" for key, value in resolve_variables(pairs, override=False).items()}
