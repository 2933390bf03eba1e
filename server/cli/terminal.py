"""A prompt from a file or a pipe, and a model's text on a terminal."""

import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from server.text_files import decode_text, read_text

# A terminal would obey these, and a model can be made to write them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_prompt(path: Path) -> str:
    """A file's text, or stdin's for `-`, without what an editor adds: a BOM, CRs and the last newline."""
    text = decode_text(sys.stdin.buffer.read(), "stdin") if str(path) == "-" else read_text(path, str(path))
    return text.removesuffix("\n")


def with_piped_text(prompt: str) -> str:
    """Only a pipe or a file is read. A terminal, or the socket that some parents leave open, would never end."""
    with suppress(OSError, AttributeError):
        if stat.S_IFMT(os.fstat(sys.stdin.fileno()).st_mode) in (stat.S_IFIFO, stat.S_IFREG):
            return "\n\n".join(filter(None, (read_prompt(Path("-")), prompt)))
    return prompt


def show(text: str, stream: TextIO, style: str = "") -> None:
    """`style` is an escape sequence that sets a colour."""
    text = _CONTROLS.sub("", text) if stream.isatty() else text
    # Bytes, because a locale's encoding may lack characters that the model writes.
    stream.buffer.write((f"{style}{text}\x1b[0m" if style else text).encode())
    stream.buffer.flush()
