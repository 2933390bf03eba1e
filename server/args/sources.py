"""Gather settings' values from flags and variables, and sort out the names that are not settings."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from server.args.foreign import FOREIGN_FLAGS, ForeignFlag
from server.errors import UsageError
from speculative.internal import PREFIX, Option, unquote

# Variables that llama.cpp reads itself.
_LIBRARY_VARIABLES = re.compile(
    r"LLAMA_(CACHE|TRACE|\w+_(DEBUG|TRACE|DISABLE)|MOE_RANDOM_ROUTING|DFLASH_DEV|SET_ROWS)|(GGML|CUDA|OMP|HF|FORERUN)_\w+"
)
# Settings that answer the same question.
_RIVALS = (
    {"model", "hf_repo"},
    {"spec_draft_model", "spec_draft_hf_repo"},
    {"chat_template", "chat_template_file"},
    {"cpu_moe", "n_cpu_moe"},
    {"rope_scale", "rope_freq_scale"},
    {"samplers", "sampler_seq"},
    {"load_mode", "mmap"},
    {"load_mode", "mlock"},
)
# For any other flag the last use counts, so that a script's defaults can be overruled.
_MODELS = ("model", "hf_repo", "spec_draft_model", "spec_draft_hf_repo")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)


@dataclass(frozen=True)
class Given:
    """A setting's text, and the flag or variable that gave it."""

    text: str
    source: str


@dataclass
class Findings:
    """What the sources gave besides the settings' final values."""

    # Each use of a setting's flag, under the setting's name.
    flags: list[tuple[str, Given]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    lacking: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    mistakes: list[str] = field(default_factory=list)

    def add_foreign(self, foreign: ForeignFlag, name: str, value: str) -> None:
        feature = foreign.refusal(value)
        (self.lacking[feature] if feature else self.ignored).append(name)

    def check(self) -> None:
        """Name everything that is wrong at once, so that one edit of the command line is enough."""
        missing = [f"{', '.join(dict.fromkeys(names))} ({feature})" for feature, names in self.lacking.items()]
        problems = [*self.mistakes, *([f"not supported: {', '.join(missing)}"] if missing else [])]
        if problems:
            raise UsageError("; ".join(problems))


def _unknown(kind: str, name: str, known: Iterable[str]) -> str:
    # Compared without what every name shares, which would make all of them look near.
    def stem(word: str) -> str:
        return word.upper().removeprefix(PREFIX).lstrip("-")

    stems = {stem(word): word for word in known}
    nearest = get_close_matches(stem(name), stems, n=1)
    return f"unknown {kind} {name}" + (f" (did you mean {stems[nearest[0]]}?)" if nearest else "")


def read_variables(
    findings: Findings, options: list[Option], variables: Mapping[str, Given], *, in_file: bool
) -> dict[str, Given]:
    """Read the environment, or a config file. A stray name in the environment may be another program's."""
    names = {name for option in options for name in option.env_names}
    own = names | {name for option in options for name in option.off_env_names}
    foreign = {flag.env: flag for flag in FOREIGN_FLAGS if flag.env}
    for name, given in variables.items():
        if name in own or not unquote(given.text) or _LIBRARY_VARIABLES.fullmatch(name):
            continue
        if flag := foreign.get(name):
            findings.add_foreign(flag, given.source, unquote(given.text))
        elif (flag := foreign.get(name.replace(f"{PREFIX}NO_", PREFIX))) and flag.arity == 0:
            findings.ignored.append(given.source)
        elif name.startswith(("LLAMA", "LAMA") if in_file else PREFIX) or (in_file and PREFIX + name.upper() in own):
            findings.mistakes.append(_unknown("setting", name, names | set(foreign)) + given.source.removeprefix(name))
    texts = {name: given.text for name, given in variables.items()}
    matches = {option.name: match for option in options if (match := option.find(texts, str if in_file else unquote))}
    return {setting: Given(text, variables[name].source) for setting, (name, text) in matches.items()}


def overlay(*sources: Mapping[str, Given]) -> dict[str, Given]:
    """A later source beats an earlier one, also where it says the same thing with another setting."""
    given: dict[str, Given] = {}
    for source in sources:
        beaten = {name for rivals in _RIVALS if not rivals.isdisjoint(source) for name in rivals}
        given = {name: value for name, value in given.items() if name not in beaten} | dict(source)
    return given


def _is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word))


def _as_meant(word: str) -> str:
    """Undo what a Windows editor or a web page does to a command line: CRs, a dash for two hyphens, curly quotes."""
    word = word.removesuffix("\r")
    if word.startswith(("–", "—")) and _is_flag(flag := f"--{word[1:]}"):
        return flag
    return unquote(word) if word.startswith(("“", "‘")) else word


def read_flags(
    findings: Findings, options: list[Option], argv: list[str], command_flags: Collection[str]
) -> tuple[dict[str, Given], list[str]]:
    """The settings that `argv` gives, and the rest of it: the command's own arguments."""
    by_flag = {flag: option for option in options for flag in option.flags + option.off_flags}
    foreign = {flag: entry for entry in FOREIGN_FLAGS for flag in entry.flags}
    words = deque(map(_as_meant, argv))
    rest: list[str] = []
    given: dict[str, Given] = {}

    def next_value() -> str | None:
        if not words:
            return None
        following = words[0].partition("=")[0].replace("_", "-")
        known = following in by_flag or following in foreign or following in command_flags
        return None if known or (following.startswith("--") and _is_flag(words[0])) else words.popleft()

    while words:
        word = words.popleft()
        if word == "--":
            rest += [word, *words]
            break
        if not _is_flag(word):
            # A backslash at the end of a line, with a space after it, arrives as a blank word.
            rest += [word] * (word != " ")
            continue
        spelling, equals, attached = word.partition("=")
        flag, value = spelling.replace("_", "-"), attached if equals else None
        if flag in command_flags:
            rest.append(flag + equals + attached)
        elif option := by_flag.get(flag):
            if option.is_switch:
                value = _switch(option, flag, value)
            elif value is None and (value := next_value()) is None and (value := option.bare) is None:
                findings.mistakes.append(f"{flag} needs a value")
                continue
            findings.flags.append((option.name, Given(value, flag)))
            if option.is_list and option.name in given:
                value = given[option.name].text + option.separator + value
            elif option.name in _MODELS and given.get(option.name, Given(value, flag)).text != value:
                findings.mistakes.append(f"{flag} is given twice, and one server runs one model: keep one")
            given[option.name] = Given(value, flag)
        elif entry := foreign.get(flag):
            values = [value] if value is not None else [next_value() or "" for _ in range(entry.arity)]
            findings.add_foreign(entry, flag, values[0] if values else "on")
        else:
            findings.mistakes.append(_unknown("flag", spelling, [*command_flags, *by_flag, *foreign]))
    return given, rest


def _switch(option: Option, flag: str, value: str | None) -> str:
    word: str = option.convert("on" if value is None else value)
    return {"on": "off", "off": "on"}.get(word, word) if flag in option.off_flags else word
