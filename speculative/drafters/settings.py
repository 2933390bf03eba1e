"""Which drafters run, and how their drafts are chosen."""

from dataclasses import dataclass
from typing import Literal

from pydantic import field_validator

from speculative.options import Settings, setting

MODEL_TYPES = ("draft-simple", "draft-mtp")
# llama-server's other n-gram drafters, in its order of preference. `lookup` serves them.
LOOKUP_ALIASES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache")
TYPES = ("auto", "none", "lookup", "ngram-mod", "grammar", "prediction", *MODEL_TYPES, *LOOKUP_ALIASES)
_UNSUPPORTED_TYPES = ("draft-eagle3", "draft-dflash", "draft-dspark", "draft-dflash2", "draft-lilicorr")
_NGRAM_CACHE_DRAFT = 8


@dataclass(frozen=True)
class LookupLimits:
    shortest_match: int
    longest_draft: int
    # A draft ends where the chance that all of it is kept falls below this.
    least_chance: float


def _size(default: int, help: str) -> int:
    size: int = setting(default, help, ge=1, le=1024)
    return size


class SpeculationSettings(Settings):
    spec_type: str = setting("auto", f"Drafters to use, separated by commas: {', '.join(TYPES)}")
    spec_default: bool = setting(False, "Add ngram-mod to --spec-type, as llama-server does")
    spec_policy: Literal["priced", "fixed"] = setting(
        "priced", "priced: measure what a pass costs, and draft only what pays. fixed: draft as the flags say"
    )

    spec_draft_n_max: int = setting(3, "Most tokens that a model drafter drafts", ge=0, le=1024)
    spec_draft_n_min: int = setting(0, "A model drafter's shorter drafts are dropped", ge=0, le=1024)
    spec_draft_p_min: float = setting(
        0.0, "A model drafter stops at a token less probable than this", flags=("--draft-p-min",), ge=0, le=1
    )

    spec_lookup_n_max: int = setting(63, "Most tokens that lookup, prediction and grammar draft", ge=0, le=1024)
    spec_lookup_p_min: float = setting(
        0.4, "Under the fixed policy, lookup stops where its draft is less likely than this", ge=0, le=1
    )
    spec_lookup_history: int = setting(
        262_144, "Tokens of earlier requests that lookup keeps to draft from, over all cache scopes", ge=0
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

    @field_validator("spec_type", mode="before")
    @classmethod
    def _known_types(cls, value: object) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        names = text.lower().replace("_", "-").replace(",", " ").split()
        for name in names or [text]:
            if name not in TYPES:
                problem = "is not supported" if name in _UNSUPPORTED_TYPES else "is not a drafter"
                raise ValueError(f"{name!r} {problem}; choose from {', '.join(TYPES)}")
        # As in llama-server, `none` anywhere in the list wins.
        return "none" if "none" in names else ",".join(dict.fromkeys(names))

    @property
    def spec_types(self) -> tuple[str, ...]:
        return (*self.spec_type.split(","), *(["ngram-mod"] if self.spec_default else []))

    @property
    def lookup_aliases(self) -> list[str]:
        return [name for name in LOOKUP_ALIASES if name in self.spec_types]

    def wants(self, drafter: str) -> bool | None:
        """Whether a drafter was asked for. None leaves a model drafter to whether there is a model for it."""
        if drafter in self.spec_types or (drafter == "lookup" and self.lookup_aliases):
            return True
        if "auto" not in self.spec_types:
            return False
        return None if drafter in MODEL_TYPES else drafter != "ngram-mod"

    @property
    def lookup_limits(self) -> LookupLimits:
        """An alias's sizes bind when they are given, or under the fixed policy. Else the price decides."""
        fixed = self.spec_policy == "fixed"
        own = LookupLimits(1, self.spec_lookup_n_max, self.spec_lookup_p_min if fixed else 0.0)
        if not self.lookup_aliases or "lookup" in self.spec_types:
            return own
        alias = self.lookup_aliases[0]
        if alias == "ngram-cache":
            return LookupLimits(1, _NGRAM_CACHE_DRAFT, own.least_chance) if fixed else own

        def size(suffix: str, otherwise: int) -> int:
            name = f"spec_{alias.replace('-', '_')}_size_{suffix}"
            return int(getattr(self, name)) if fixed or name in self.model_fields_set else otherwise

        return LookupLimits(size("n", own.shortest_match), size("m", own.longest_draft), 0.0)

    @property
    def longest_draft(self) -> int:
        """The most tokens that any wanted drafter can propose."""
        longest = {
            "lookup": self.lookup_limits.longest_draft,
            "ngram-mod": self.spec_ngram_mod_n_max,
            "grammar": self.spec_lookup_n_max,
            "prediction": self.spec_lookup_n_max,
            **dict.fromkeys(MODEL_TYPES, self.spec_draft_n_max),
        }
        return max((length for name, length in longest.items() if self.wants(name) is not False), default=0)
