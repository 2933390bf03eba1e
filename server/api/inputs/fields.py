"""Request fields and translations that the protocols have in common."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    StrictBool,
    StrictInt,
    model_validator,
)

from server.api.inputs.content import read_content
from server.api.inputs.refusals import EVERYWHERE, Refusals, refuse, unsupported
from server.errors import RequestError
from server.request import Conversation, Message, OutputFormat, Scope
from speculative.internal import BY_LETTER, LARGEST_SCALE, read_order

T = TypeVar("T")
# Validation stops at a list's first wrong item: a million errors would take seconds to build.
Items = Annotated[list[T], Field(fail_fast=True)]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
# A negative limit is none, as in llama-server.
TokenLimit = Annotated[int, Field(description="Clamped to the room left in the context. -1 sets no limit.", ge=-2)]
Verbosity = Annotated[Literal["low", "medium", "high"] | None, Field(description="Asked for in the system text.")]
Strict = Annotated[bool | None, Field(description="Each call is checked against the whole schema.")]
Parts = str | Items[dict[str, Any] | str] | None

Bias = StrictBool | float
Biases = Annotated[dict[str, Bias], Field(fail_fast=True)] | Items[tuple[StrictInt | str, Bias]]

_TOKEN_ID = re.compile(r"\s*-?[0-9]{1,20}\s*")
# Enough for `SamplingParams` to see that there are too many.
_MOST_SAMPLER_WORDS = 256
# Front ends go on listing these, in llama.cpp's old default order. With no field to turn one on, it does nothing.
_DROPPED_SAMPLERS = frozenset(("tfs_z", "tfs-z", "tfs", "f"))
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Answer thoroughly and in detail."}
_RANDOM_SEEDS = (-1, 2**32 - 1)
_LONGEST_INNER_JSON = 1 << 16


def short_json(value: Any) -> Any:
    """JSON inside a string escapes the body's limits on values and depth."""
    if isinstance(value, str) and len(value) > _LONGEST_INNER_JSON:
        raise ValueError(f"As a string, it can have at most {_LONGEST_INNER_JSON} characters")
    return value


class Body(BaseModel):
    """Unknown fields are ignored, and null is the same as absent wherever a field is optional."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, protected_namespaces=())


class RefusingBody(Body):
    refused: ClassVar[Refusals]

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            refuse(fields, cls.refused)
        return fields


class SamplingFields(Body):
    """The names are those of `SamplingParams`, which checks the ranges."""

    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    repeat_penalty: float | None = Field(None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    repeat_last_n: Int32 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Int32 | None = None
    dry_penalty_last_n: Int32 | None = None
    dry_sequence_breakers: Items[str] | Annotated[Json[Items[str]], BeforeValidator(short_json)] | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    samplers: Items[str] | str | None = Field(None, description="The samplers in order: a list of names, or letters.")
    min_keep: int | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    seed: int | None = Field(None, description="-1 is random. Choice i uses seed + i.")
    ignore_eos: bool | None = None
    logit_bias: Biases | None = Field(
        None, description="Token id or text to bias, as an object or as pairs. false bans the token."
    )

    def sampling(self) -> dict[str, Any]:
        """For `GenerationRequest.sampling`: only what the client set."""
        chosen = {name: value for name in SamplingFields.model_fields if (value := getattr(self, name)) is not None}
        if self.seed is not None:
            # Clients send 64-bit seeds, and llama.cpp takes 32 bits.
            chosen["seed"] = None if self.seed in _RANDOM_SEEDS else self.seed % (2**32 - 1)
        if self.dry_sequence_breakers is not None:
            chosen["dry_sequence_breakers"] = tuple(self.dry_sequence_breakers)
        if self.samplers is not None:
            chosen["samplers"], unknown = read_order(self.samplers[:_MOST_SAMPLER_WORDS])
            if not _DROPPED_SAMPLERS.issuperset(unknown):
                raise unsupported("samplers", f"it names one that is not among {', '.join(BY_LETTER.values())}")
        if self.logit_bias is not None:
            chosen["logit_bias"] = {
                key: float("-inf") if bias is False else bias for key, bias in _pairs(self.logit_bias)
            }
        return chosen


def _pairs(biases: Biases) -> list[tuple[int | str, Bias]]:
    """An object's keys can only be text, so there digits are a token id."""
    if isinstance(biases, dict):
        return [(int(key) if _TOKEN_ID.fullmatch(key) else key, bias) for key, bias in biases.items()]
    return biases


class Speculative(Body):
    n_max: int | None = Field(None, description="0 turns drafts off. Other lengths are left to the server's policy.")


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Parts = None


class AdapterScale(Body):
    id: StrictInt
    scale: float = Field(strict=True, ge=-LARGEST_SCALE, le=LARGEST_SCALE)


def by_id(scales: Sequence[AdapterScale]) -> dict[int, float]:
    return {each.id: each.scale for each in scales}


class CacheOptions(Body):
    prewarm: bool | None = Field(None, description="Only read the prompt into the cache.")


class EngineFields(SamplingFields, RefusingBody):
    """What every protocol takes: sampling, the token limit, and the fields about the cache and drafts."""

    refused = EVERYWHERE

    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    prompt_cache_options: CacheOptions | None = None
    cache_prompt: bool | None = Field(None, description="false evaluates the whole prompt, and keeps it off the disk.")
    cache_salt: str | None = Field(
        None, description="Requests share cached state only under one salt.", max_length=1024
    )
    lora: Items[AdapterScale] | None = Field(None, description="Adapters' scales. One that is left out gets 0.")
    id_slot: int | None = Field(None, description="The slot to run in. -1 is any.")
    speculative: bool | Speculative | None = Field(None, description="false turns drafts off for this request.")
    speculative_n_max: int | None = Field(None, alias="speculative.n_max", description="0 turns drafts off.")
    prediction: Prediction | None = Field(None, description="Text that the reply is expected to resemble.")

    @property
    def prewarm(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def token_limit(self, own: int | None = None) -> int | None:
        """The first limit that the client set, under any of its names."""
        limits = (own, self.n_predict, self.max_completion_tokens, self.max_tokens)
        return 0 if self.prewarm else next((limit for limit in limits if limit is not None and limit >= 0), None)

    def engine_options(self, owner: str) -> dict[str, Any]:
        """Keyword arguments for `GenerationRequest`."""
        n_max = self.speculative.n_max if isinstance(self.speculative, Speculative) else self.speculative_n_max
        return {
            "sampling": self.sampling(),
            "cache_prompt": self.cache_prompt is not False,
            "scope": Scope.of(owner, self.cache_salt or ""),
            "lora": None if self.lora is None else by_id(self.lora),
            "slot": self.id_slot if self.id_slot is not None and self.id_slot >= 0 else None,
            "prediction": read_content(self.prediction.content, separator="").text if self.prediction else "",
            "drafts": self.speculative is not False and n_max != 0,
        }


def with_verbosity(conversation: Conversation, verbosity: str | None) -> Conversation:
    """Only OpenAI's own models are trained on this setting, so any other is told in words."""
    if not (wish := _VERBOSITY.get(verbosity or "")):
        return conversation
    messages = conversation.messages
    at = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    return replace(conversation, messages=(*messages[:at], Message("system", wish), *messages[at:]))


def stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))


def arguments_text(arguments: Any) -> str:
    """A call's arguments as JSON text, whether they came as text or as an object. Broken text is kept as it is."""
    if arguments is None or arguments == "":
        return "{}"
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def json_format(
    kind: str | None, schema: Mapping[str, Any] | None, param: str, strict: bool | None
) -> OutputFormat | None:
    """What a format of this type asks for. `param` is the field in which its schema belongs."""
    if schema is None and kind == "json_schema":
        raise RequestError(f"{param}: a json_schema format needs its schema in this field.", param=param)
    if schema is not None and kind == "text":
        raise RequestError(f"{param}: a format of type text takes no schema. Use json_schema.", param=param)
    if schema is None and kind != "json_object":
        return None
    return OutputFormat(schema={"type": "object"} if schema is None else schema, ordered=bool(strict))
