"""How a setting is declared: one field gives its flag, its env var and its help."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

PREFIX = "LLAMA_ARG_"
# llama-server's words for a switch.
SWITCH_WORDS = {
    **dict.fromkeys(("on", "enabled", "true", "yes", "1"), "on"),
    **dict.fromkeys(("off", "disabled", "false", "no", "0"), "off"),
}
# No argument or variable can hold it.
_NEVER_TYPED = "\0"
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}


def setting(
    default: Any,
    help: str,
    *,
    flags: tuple[str, ...] = (),
    off: tuple[str, ...] = (),
    env: str | None = None,
    bare: str | None = None,
    secret: bool = False,
    verbatim: bool = False,
    **bounds: Any,
) -> Any:
    """Declare a field of a `Settings` class.

    `flags` are further spellings, and `off` further spellings of a switch's `--no-` form. `env` is a whole name,
    for one that does not follow from the field's. `bare` is what the flag means with no value after it.
    A `secret` is never printed. A `verbatim` list takes one item for each flag, with its commas and spaces.
    """
    extra: dict[str, Any] = {"flags": list(flags), "off": list(off), "env": env, "bare": bare, "secret": secret}
    extra["separator"] = _NEVER_TYPED if verbatim else ","
    return Field(default, description=help, json_schema_extra=extra, repr=not secret, **bounds)


def unquote(text: str) -> str:
    """Docker's env files and some editors leave the quotes around a value."""
    text = text.strip()
    if len(text) > 1 and _QUOTES.get(text[0]) == text[-1] and text[-1] not in text[1:-1]:
        return text[1:-1]
    return text


@dataclass(frozen=True)
class Option:
    """A setting as users meet it."""

    name: str
    help: str
    default: Any
    flags: tuple[str, ...]
    off_flags: tuple[str, ...]
    env_names: tuple[str, ...]
    bare: str | None
    secret: bool
    # The plain types, and the literal words, that the field's annotation allows.
    types: frozenset[Any]
    words: tuple[str, ...]
    # What stands between the items of a list.
    separator: str = ","

    @property
    def is_switch(self) -> bool:
        return self.types == {bool} and not self.words

    @property
    def is_list(self) -> bool:
        return bool(self.types & {tuple, list, frozenset})

    def find(self, variables: Mapping[str, str], clean: Callable[[str], str] = unquote) -> tuple[str, str] | None:
        """The variable that sets this option, and its text. An empty one counts as unset."""
        for name in self.env_names:
            if text := clean(variables.get(name, "")):
                return name, text
        for name in self.off_env_names:
            if text := clean(variables.get(name, "")):
                word = SWITCH_WORDS.get(text.lower(), text)
                return name, {"on": "off", "off": "on"}.get(word, word)
        return None

    @property
    def off_env_names(self) -> list[str]:
        return [f"{PREFIX}NO_{name.removeprefix(PREFIX)}" for name in self.env_names if self.is_switch]

    def convert(self, text: str) -> Any:
        """Turn text as people type it into what the field's type can validate."""
        word = text.strip().lower()
        if self.is_switch or "on" in self.words:
            word = SWITCH_WORDS.get(word, word)
        if self.is_switch or word in self.words:
            return word
        if self.separator == _NEVER_TYPED:
            return text.split(self.separator)
        if self.is_list:
            return [item.strip() for item in text.split(",") if item.strip()]
        if self.types & {dict, Mapping}:
            try:
                return json.loads(text)
            except ValueError as error:
                raise ValueError(f"expected a JSON object ({error})") from None
        return os.path.expanduser(text) if Path in self.types else text  # noqa: PTH111 (Path's raises for ~nobody)


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif origin is Literal:
        yield from get_args(annotation)
    elif annotation is not NoneType:
        yield origin or annotation


def _option(name: str, field: FieldInfo) -> Option:
    extra: dict[str, Any] = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
    alternatives = list(_alternatives(field.annotation))
    dashed = name.replace("_", "-")
    negatable = alternatives == [bool] and not name.startswith("no_")
    return Option(
        name=name,
        help=field.description or "",
        default=field.get_default(call_default_factory=True),
        flags=(f"--{dashed}", *extra.get("flags", ())),
        off_flags=(f"--no-{dashed}", *extra.get("off", ())) if negatable else (),
        env_names=tuple(filter(None, dict.fromkeys((extra.get("env"), PREFIX + name.upper())))),
        bare=extra.get("bare"),
        secret=extra.get("secret", False),
        types=frozenset(kind for kind in alternatives if not isinstance(kind, str)),
        words=tuple(word for word in alternatives if isinstance(word, str)),
        separator=extra.get("separator", ","),
    )


class Settings(BaseModel):
    """The field `spec_policy` is the flag `--spec-policy` and the env var `LLAMA_ARG_SPEC_POLICY`.

    Any field takes text: a list is split at commas, a mapping is JSON, and a path may start with `~`.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_default=True, protected_namespaces=(), allow_inf_nan=False
    )

    def __init__(self, /, **values: Any) -> None:
        """What is not given comes from the environment."""
        found = {option.name: match[1] for option in self.options() if (match := option.find(os.environ))}
        super().__init__(**found | values)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From these values alone, for one who has read the environment already."""
        BaseModel.__init__(settings := cls.__new__(cls), **values)
        return settings

    @classmethod
    @cache
    def option(cls, name: str) -> Option:
        return _option(name, cls.model_fields[name])

    @classmethod
    def options(cls) -> list[Option]:
        return list(map(cls.option, cls.model_fields))

    @field_validator("*", mode="before")
    @classmethod
    def _from_text(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str) and info.field_name:
            return cls.option(info.field_name).convert(value)
        return value
