"""What computed a stored state, and whether this engine may load it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

# Recorded only. The engine converts between the layouts with and without flash attention.
_NOT_COMPARED = {"llama.cpp", "flash attention"}
# Each is a closer look at a model, which not every file has.
_DETAILS = {"model tensors": "model", "draft model tensors": "draft model"}
# The engine converts between these too.
_FLOAT_TYPE = re.compile(r"\b(f16|bf16|f32)\b")


@dataclass(frozen=True)
class Origin:
    identity: Mapping[str, str]
    vocabulary_size: int

    def differences(self, other: "Origin") -> list[str]:
        """The names of what makes a state of one wrong for the other."""
        names = {*self.identity, *other.identity} - _NOT_COMPARED
        found = {_DETAILS.get(name, name) for name in names if self._differs(other, name)}
        return sorted(found) if self.vocabulary_size == other.vocabulary_size else [*sorted(found), "vocabulary"]

    def is_same_model(self, other: "Origin") -> bool:
        return not {"model", "vocabulary"} & set(self.differences(other))

    def _differs(self, other: "Origin", name: str) -> bool:
        ours, theirs = self.identity.get(name), other.identity.get(name)
        if ours is None or theirs is None:
            return name not in _DETAILS
        if name.endswith("KV cache types"):
            return _FLOAT_TYPE.sub("float", ours) != _FLOAT_TYPE.sub("float", theirs)
        return ours != theirs
