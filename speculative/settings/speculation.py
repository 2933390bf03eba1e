"""Which drafters run, and how their drafts are chosen."""

from dataclasses import dataclass
from typing import Literal

from pydantic import field_validator

from speculative.settings.options import Settings, setting
from speculative.settings.registry import DRAFTERS

# llama-server's other n-gram drafters, in its order of preference. `lookup` serves them.
LOOKUP_ALIASES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache")
_UNSUPPORTED_TYPES = ("draft-lilicorr",)
_NGRAM_CACHE_DRAFT = 8
_BLOCK_DRAFT = 16
_SMALL_MODEL_DRAFT = 8


@dataclass(frozen=True)
class LookupLimits:
    shortest_match: int
    longest_draft: int
    # A draft ends where the chance that all of it is kept falls below this.
    least_chance: float


def _types() -> tuple[str, ...]:
    return ("auto", "none", *DRAFTERS, *LOOKUP_ALIASES)


def _size(default: int, help: str) -> int:
    size: int = setting(default, help, ge=1, le=1024)
    return size


class SpeculationSettings(Settings):
    """Speculation"""

    spec_type: tuple[str, ...] = setting(("auto",), f"Drafters to use, separated by commas: {', '.join(_types())}")
    spec_default: bool = setting(False, "Use ngram-mod too, as this flag does in llama-server")
    spec_policy: Literal["priced", "fixed"] = setting(
        "priced", "priced: measure what a pass costs, and draft only what pays. fixed: draft as the flags say"
    )

    spec_draft_n_max: int = setting(
        3,
        "Most tokens that a model drafter drafts. "
        f"Unset, the priced policy lets a small model draft {_SMALL_MODEL_DRAFT}, and a block have {_BLOCK_DRAFT}",
        flags=("--draft-max", "--draft", "--draft-n"),
        ge=0,
        le=1024,
    )
    spec_draft_n_min: int = setting(
        0, "A model drafter's shorter drafts are dropped", flags=("--draft-min", "--draft-n-min"), ge=0, le=1024
    )
    spec_draft_p_min: float = setting(
        0.0, "A model drafter stops at a token less probable than this", flags=("--draft-p-min",), ge=0, le=1
    )

    spec_lookup_n_max: int = setting(63, "Most tokens that lookup, prediction and grammar draft", ge=0, le=1024)
    spec_lookup_p_min: float = setting(
        0.4, "Under the fixed policy, lookup and prediction stop where a draft is less likely than this", ge=0, le=1
    )
    spec_lookup_ram: int = setting(
        128, "MiB that lookup may keep of finished requests, to draft from their replies. 0 keeps none", ge=0
    )

    spec_ngram_mod_n_match: int = _size(24, "Tokens that ngram-mod looks up")
    spec_ngram_mod_n_min: int = setting(48, "Shorter ngram-mod drafts are dropped", ge=0, le=1024)
    spec_ngram_mod_n_max: int = setting(64, "Most tokens that ngram-mod drafts", ge=0, le=1024)

    spec_ngram_simple_size_n: int = _size(12, "Shortest match for ngram-simple")
    spec_ngram_simple_size_m: int = _size(48, "Longest draft for ngram-simple")
    spec_ngram_simple_min_hits: int = setting(1, "Accepted, and has no effect", ge=1)
    spec_ngram_map_k_size_n: int = _size(12, "Shortest match for ngram-map-k")
    spec_ngram_map_k_size_m: int = _size(48, "Longest draft for ngram-map-k")
    spec_ngram_map_k_min_hits: int = setting(1, "Accepted, and has no effect", ge=1)
    spec_ngram_map_k4v_size_n: int = _size(12, "Shortest match for ngram-map-k4v")
    spec_ngram_map_k4v_size_m: int = _size(48, "Longest draft for ngram-map-k4v")
    spec_ngram_map_k4v_min_hits: int = setting(1, "Accepted, and has no effect", ge=1)

    @field_validator("spec_type")
    @classmethod
    def _known_types(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = " ".join(given).lower().replace("_", "-").split()
        for name in names or [""]:
            if name not in _types():
                problem = "is not supported" if name in _UNSUPPORTED_TYPES else "is not a drafter"
                raise ValueError(f"{name!r} {problem}; choose from {', '.join(_types())}")
        # As in llama-server, `none` anywhere in the list wins.
        return ("none",) if "none" in names else tuple(dict.fromkeys(names))

    @property
    def lookup_aliases(self) -> list[str]:
        return [name for name in LOOKUP_ALIASES if name in self.spec_type]

    def wants(self, drafter: str) -> bool | None:
        """Whether a drafter was asked for. None leaves a model drafter to whether there is a model for it."""
        if drafter in self.spec_type or (drafter == "lookup" and self.lookup_aliases):
            return True
        if drafter == "ngram-mod" and self.spec_default:
            return "none" not in self.spec_type
        if DRAFTERS[drafter].family in self.spec_type:
            return None
        if "auto" not in self.spec_type or not DRAFTERS[drafter].automatic:
            return False
        return None if DRAFTERS[drafter].has_model else True

    @property
    def least_text_chance(self) -> float:
        return self.spec_lookup_p_min if self.spec_policy == "fixed" else 0.0

    @property
    def lookup_limits(self) -> LookupLimits:
        """An alias's sizes bind when they are given, or under the fixed policy. Else the price decides."""
        fixed = self.spec_policy == "fixed"
        own = LookupLimits(1, self.spec_lookup_n_max, self.least_text_chance)
        if not self.lookup_aliases or "lookup" in self.spec_type:
            return own
        alias = self.lookup_aliases[0]
        if alias == "ngram-cache":
            return LookupLimits(1, _NGRAM_CACHE_DRAFT, own.least_chance) if fixed else own

        def size(suffix: str, otherwise: int) -> int:
            name = f"spec_{alias.replace('-', '_')}_size_{suffix}"
            return int(getattr(self, name)) if fixed or name in self.model_fields_set else otherwise

        return LookupLimits(size("n", own.shortest_match), size("m", own.longest_draft), 0.0)

    @property
    def longest_lookup(self) -> int:
        return self.lookup_limits.longest_draft

    @property
    def longest_block(self) -> int:
        """A block costs one pass at any length, so unless the flag is given, the price decides how much is sent."""
        return _BLOCK_DRAFT if self._price_decides else self.spec_draft_n_max

    @property
    def longest_model_draft(self) -> int:
        """A small model is stopped at its first doubt, so only a sure draft gets this long."""
        return _SMALL_MODEL_DRAFT if self._price_decides else self.spec_draft_n_max

    @property
    def _price_decides(self) -> bool:
        return self.spec_policy == "priced" and "spec_draft_n_max" not in self.model_fields_set

    @property
    def longest_draft(self) -> int:
        """The most tokens that any wanted drafter can propose."""
        wanted = {name: asked for name in DRAFTERS if (asked := self.wants(name)) is not False}
        # A block drafter that may not be there must not raise everyone's snapshots.
        limits = (DRAFTERS[name].n_max if asked else "spec_draft_n_max" for name, asked in wanted.items())
        return max((int(getattr(self, limit)) for limit in limits), default=0)
