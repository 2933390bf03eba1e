"""The bodies of Ollama's requests."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool

from server.api.inputs.fields import Body, Int32, Items, RefusingBody, SamplingFields
from server.api.inputs.refusals import each, unsupported
from server.api.openai.chat_tools import Function

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(?:{_NUMBER}|(?:{_PART.pattern}){{1,9}})")
# Options that only a load could follow: the flag that does, and the values that ask for nothing.
_OF_THE_LOAD: dict[str, tuple[str, tuple[object, ...]]] = {
    "num_gpu": ("-ngl", (-1,)),
    "main_gpu": ("--main-gpu", (0,)),
    "num_thread": ("--threads", (0,)),
    "num_batch": ("--ubatch-size", (512,)),
    "use_mmap": ("--no-mmap", (True,)),
    "use_mlock": ("--mlock", (False,)),
    "numa": ("--numa", (False,)),
}


def _seconds(value: Any) -> Any:
    """A number of seconds, or a duration as Go writes it. A negative one is for ever."""
    if isinstance(value, str):
        if not _DURATION.fullmatch(text := value.strip()):
            raise ValueError("Expected seconds, or a duration such as 5m or 1h30m")
        parts = _PART.findall(text) or [(text.lstrip("+-"), "s")]
        value = sum(float(number) * _UNITS[unit] for number, unit in parts) * (-1 if text.startswith("-") else 1)
    return math.inf if isinstance(value, int | float) and value < 0 else value


def _settable(options: Any) -> Any:
    for name, (flag, harmless) in _OF_THE_LOAD.items() if isinstance(options, dict) else ():
        if options.get(name) not in (None, *harmless):
            raise unsupported(
                f"options.{name}", f"it is set when the model loads; give {flag} as a flag or in a preset"
            )
    return options


class Options(SamplingFields, RefusingBody):
    refused = each("llama.cpp has dropped this sampler", "tfs_z", harmless=(1,))

    num_predict: int | None = Field(None, description="The most tokens to generate. 0 and less set no limit.")
    num_ctx: int | None = Field(None, description="Refused if it is more than the model's context here.")
    stop: str | Items[str] | None = None


class Addressed(Body):
    model: str | None = None
    keep_alive: Annotated[
        float | None, Field(allow_inf_nan=True), BeforeValidator(_seconds, json_schema_input_type=float | str | None)
    ] = Field(None, description="How long a router keeps the model after this request.")


class WithOptions(Addressed):
    options: Annotated[Options | None, BeforeValidator(_settable)] = None


class Writing(WithOptions):
    stream: bool | None = Field(None, description="On unless it is false.")
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: StrictBool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)


class CalledFunction(Body):
    name: str = ""
    arguments: dict[str, Any] | str | None = None


class Call(Body):
    id: str | None = None
    function: CalledFunction


class ChatMessage(Body):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(lambda role: str(role).lower())]
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = Field(None, description="Each as base64.")
    tool_calls: Items[Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OfferedTool(Body):
    function: Function


class ChatBody(Writing):
    messages: Items[ChatMessage] | None = Field(None, description="With none, the model is only loaded.")
    tools: Items[OfferedTool] | None = None


class GenerateBody(Writing, RefusingBody):
    refused = each("Go templates cannot run here; start with --chat-template-file, or send raw", "template")

    prompt: str | None = Field(None, description="With none, the model is only loaded.")
    suffix: str | None = Field(None, description="The text after the completion, for a model that can fill in.")
    system: str | None = None
    images: Items[str] | None = None
    raw: bool | None = Field(None, description="Continue the prompt, with no chat template.")
    context: Items[Int32] | None = Field(None, description="That of an earlier reply of this server.")


class EmbedBody(WithOptions):
    input: str | Items[str] | None = None
    truncate: bool | None = Field(None, description="On unless it is false.")
    dimensions: int | None = Field(None, ge=0)


class EmbeddingsBody(WithOptions):
    prompt: str | None = None


class ShowBody(Body):
    model: str | None = None
    name: str | None = Field(None, description="The older `model`.")
