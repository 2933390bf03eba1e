"""The servers that are compared: ones that already run, and ones that the benchmark starts."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from urllib.parse import urlsplit

from server.bench.errors import BenchError
from server.bench.machine import has_fast_bf16

FORERUN = "forerun"
LLAMA_SERVER = "llama-server"
# The llama-server of ik_llama.cpp, a fork with CPU kernels of its own.
IK_SERVER = "ik-server"
# Stands for the draft model's path in a side's flags.
DRAFT = "{draft}"


def _ngram_mod(match: int, least: int, most: int) -> str:
    sizes = f"--spec-ngram-mod-n-match {match} --spec-ngram-mod-n-min {least} --spec-ngram-mod-n-max {most}"
    return f"--spec-type ngram-mod {sizes}"


def _ik_ngram_mod(match: int, least: int, most: int) -> str:
    return f"--spec-type ngram-mod:n_max={most},n_min={least},ngram_size_n={match}"


# What makes llama-server generate fastest on this CPU, drafts aside.
_CACHE = "bf16" if has_fast_bf16() else "f16"
_TUNING = f"-fa off -ctk {_CACHE} -ctv {_CACHE}"
_TUNED = f"{LLAMA_SERVER} {_TUNING}"
_USUAL = "-fa on -ctk f16 -ctv f16"
_IK = f"{IK_SERVER} --jinja -rtr"

PRESETS = {
    FORERUN: FORERUN,
    LLAMA_SERVER: LLAMA_SERVER,
    "spec-default": f"{LLAMA_SERVER} --spec-default",
    "no-drafts": _TUNED,
    "ngram-short": f"{_TUNED} {_ngram_mod(4, 3, 3)}",
    "ngram-medium": f"{_TUNED} {_ngram_mod(6, 7, 7)}",
    "ngram-long": f"{_TUNED} {_ngram_mod(12, 7, 15)}",
    "draft-model": f"{_TUNED} --spec-type draft-simple -md {DRAFT} -ctkd {_CACHE} -ctvd {_CACHE}",
    # A cache for each slot, so that a client does not attend over the others' cells.
    "split": f"{_TUNED} -np 4",
    "ngram-split": f"{_TUNED} -np 4 {_ngram_mod(4, 3, 3)}",
    "ik": _IK,
    "ik-ngram-short": f"{_IK} {_ik_ngram_mod(4, 3, 7)}",
    "ik-ngram-long": f"{_IK} {_ik_ngram_mod(8, 3, 15)}",
    "ik-draft-model": f"{_IK} -md {DRAFT} --spec-type draft:n_max=3,p_min=0.0",
    # It cannot draft with several slots.
    "ik-split": f"{_IK} -np 4",
    # With equal settings, what the server itself costs: `plain` beside `no-drafts`, and `plain-fa` beside `fa`.
    "plain": f"{FORERUN} --spec-type none --cpu-kernels ggml {_TUNING}",
    "plain-fa": f"{FORERUN} --spec-type none --cpu-kernels ggml {_USUAL}",
    "fa": f"{LLAMA_SERVER} {_USUAL}",
}
DEFAULT_SIDES = (FORERUN, LLAMA_SERVER, "no-drafts", "ngram-short", "ngram-split", "draft-model")
DEFAULT_IK_SIDES = ("ik", "ik-ngram-short", "ik-draft-model", "ik-split")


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

    @property
    def slots(self) -> int:
        """How many slots its flags divide the context between."""
        counts = [value for flag, value in pairwise(self.flags) if flag in ("-np", "--parallel") and value.isdecimal()]
        return int(counts[-1]) if counts else 1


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
