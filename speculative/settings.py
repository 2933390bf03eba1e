"""The library's settings. It reads them from the environment itself, so it needs no server."""

import re
from dataclasses import fields, replace
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo, field_validator

from speculative.drafters.settings import SpeculationSettings
from speculative.fit.settings import ContextSettings, DeviceSettings, DraftModelSettings, ModelSettings, RopeSettings
from speculative.options import Settings, setting
from speculative.sampling_params import SamplingParams

_BIAS = re.compile(r"(\d+)([+-](?:inf|\d*\.?\d+))")


def _bias(text: str) -> tuple[int, float]:
    if not (match := _BIAS.fullmatch(text)):
        raise ValueError(f"expected a token id and a signed bias, such as 15043+1 or 15043-inf, not {text!r}")
    return int(match[1]), float(match[2])


def _check_bias(text: str) -> str:
    SamplingParams(logit_bias=dict([_bias(text)]))
    return text


def _sampling(name: str, help: str, *flags: str) -> Any:
    return setting(getattr(SamplingParams, name), help, flags=flags)


class SamplingSettings(Settings):
    """Sampling. A request's value beats these, and what the model's file recommends beats their defaults"""

    temperature: float = _sampling("temperature", "0 always takes the likeliest token", "--temp")
    top_k: int = _sampling("top_k", "Keep this many of the likeliest tokens. 0: all")
    top_p: float = _sampling("top_p", "Keep the likeliest tokens up to this total probability")
    min_p: float = _sampling("min_p", "Drop tokens below this share of the likeliest one's probability")
    typical_p: float = _sampling("typical_p", "Locally typical sampling. 1: off", "--typical")
    top_n_sigma: float = _sampling("top_n_sigma", "Keep logits this many sigmas from the top. -1: off", "--top-nsigma")
    xtc_probability: float = _sampling("xtc_probability", "How often XTC drops the likeliest tokens")
    xtc_threshold: float = _sampling("xtc_threshold", "The probability above which XTC drops them")
    repeat_penalty: float = _sampling("repeat_penalty", "Divides the logits of recent tokens. 1: off")
    repeat_last_n: int = _sampling("repeat_last_n", "Tokens that the three penalties look back. -1: all")
    presence_penalty: float = _sampling("presence_penalty", "Taken once from the logit of a recent token")
    frequency_penalty: float = _sampling("frequency_penalty", "Taken from it for each time that it occurred")
    dry_multiplier: float = _sampling("dry_multiplier", "Strength of DRY, which penalises repeated runs. 0: off")
    dry_base: float = _sampling("dry_base", "How fast DRY's penalty grows with a run's length")
    dry_allowed_length: int = _sampling("dry_allowed_length", "The longest run that DRY lets pass")
    dry_penalty_last_n: int = _sampling("dry_penalty_last_n", "Tokens that DRY looks back. -1: all")
    logit_bias: tuple[Annotated[str, AfterValidator(_check_bias)], ...] = setting(
        (), "A token id and a signed bias, such as 15043+1 or 15043-inf", flags=("-l",)
    )
    seed: int = setting(-1, "Seed of every request. -1: a random one each", flags=("-s",), ge=-1, lt=2**32)
    ignore_eos: bool = setting(False, "Never end a reply before its limit")

    @field_validator(*(field.name for field in fields(SamplingParams) if field.name != "logit_bias"))
    @classmethod
    def _in_range(cls, value: Any, info: ValidationInfo) -> Any:
        SamplingParams(**{str(info.field_name): value})
        return value

    def sampling_over(self, recommended: SamplingParams) -> SamplingParams:
        """`recommended`, with each of these settings that was really given."""
        given = {name: getattr(self, name) for name in self.model_fields_set & SamplingSettings.model_fields.keys()}
        return replace(recommended, **{**given, "logit_bias": dict(map(_bias, self.logit_bias))})


class EngineSettings(
    SamplingSettings,
    DraftModelSettings,
    SpeculationSettings,
    RopeSettings,
    DeviceSettings,
    ContextSettings,
    ModelSettings,
):
    """Everything that `Engine.load` takes. An argument beats its env var."""
