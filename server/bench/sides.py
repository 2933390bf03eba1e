"""The servers that are compared: ones that already run, and ones that the benchmark starts."""

import re
import shlex
from dataclasses import dataclass
from urllib.parse import urlsplit

from server.bench.errors import BenchError

FORERUN = "forerun"
LLAMA_SERVER = "llama-server"
# Stands for the draft model's path in a side's flags.
DRAFT = "{draft}"


def _ngram_mod(match: int, least: int, most: int) -> str:
    sizes = f"--spec-ngram-mod-n-match {match} --spec-ngram-mod-n-min {least} --spec-ngram-mod-n-max {most}"
    return f"--spec-type ngram-mod {sizes}"


# On a CPU llama-server generates faster without flash attention, so its tuned settings all turn that off.
PRESETS = {
    FORERUN: FORERUN,
    LLAMA_SERVER: LLAMA_SERVER,
    "fa-off": f"{LLAMA_SERVER} -fa off",
    "ngram-short": f"{LLAMA_SERVER} -fa off {_ngram_mod(4, 3, 3)}",
    "ngram-medium": f"{LLAMA_SERVER} -fa off {_ngram_mod(6, 7, 7)}",
    "ngram-long": f"{LLAMA_SERVER} -fa off {_ngram_mod(12, 7, 15)}",
    "draft-model": f"{LLAMA_SERVER} -fa off --spec-type draft-simple -md {DRAFT}",
    "spec-default": f"{LLAMA_SERVER} --spec-default",
    # The same settings as `llama-server` and `fa-off`: what the server itself costs.
    "plain": f"{FORERUN} --spec-type none -fa on",
    "plain-fa-off": f"{FORERUN} --spec-type none -fa off",
}
DEFAULT_SIDES = (FORERUN, LLAMA_SERVER, "fa-off", "ngram-short", "draft-model")


@dataclass(frozen=True)
class RunningSide:
    name: str
    url: str

    @property
    def definition(self) -> str:
        return _without_password(self.url)


@dataclass(frozen=True)
class StartedSide:
    name: str
    program: str
    flags: tuple[str, ...] = ()

    @property
    def definition(self) -> str:
        return shlex.join([self.program, *self.flags])


Side = RunningSide | StartedSide


def parse_url(text: str) -> RunningSide:
    """`[NAME=]URL`, where the scheme may be left out."""
    named = re.fullmatch(r"([^=/]+)=(.+)", text.strip())
    url = named[2].strip() if named else text.strip()
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise BenchError(f"{text!r} is not a server's address, such as http://127.0.0.1:8080")
    return RunningSide(named[1].strip() if named else parts.netloc.rpartition("@")[2], url)


def parse_sides(text: str) -> list[StartedSide]:
    """Presets' names with commas between them, or one `NAME=PRESET FLAGS...`."""
    name, defined, definition = text.partition("=")
    if not defined:
        return [_side(preset, preset) for preset in text.replace(",", " ").split()]
    if not name.strip():
        raise BenchError(f"the side {text!r} has no name before its '='")
    return [_side(name.strip(), definition)]


def split_flags(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BenchError(f"cannot split {text!r} into flags: {error}") from None


def _side(name: str, definition: str) -> StartedSide:
    preset, *flags = split_flags(definition) or [""]
    if preset not in PRESETS:
        raise BenchError(f"{preset!r} is not a preset; give NAME=PRESET FLAGS, or choose from {', '.join(PRESETS)}")
    program, *preset_flags = PRESETS[preset].split()
    return StartedSide(name, program, (*preset_flags, *flags))


def _without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
