"""How a setting is declared: one field gives its flag, its env var and its help."""

from typing import Any

from pydantic import AliasChoices, Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    """The field `spec_policy` is the flag `--spec-policy` and the env var `LLAMA_ARG_SPEC_POLICY`."""

    model_config = SettingsConfigDict(
        env_prefix="LLAMA_ARG_", env_ignore_empty=True, populate_by_name=True, frozen=True, protected_namespaces=()
    )


def setting(default: Any, help: str, *, flags: tuple[str, ...] = (), env: str | None = None, **bounds: Any) -> Any:
    """`flags` are further spellings. `env` is a whole name, for one that does not follow from the field's."""
    alias = AliasChoices(env) if env else None
    return Field(default, description=help, validation_alias=alias, json_schema_extra={"flags": list(flags)}, **bounds)
