"""What computed a stored state, and whether this engine may load it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from speculative import Snapshot

# Recorded only. The engine converts between the layouts with and without flash attention.
_NOT_COMPARED = {"llama.cpp", "flash attention"}
# Each is a closer look at a model, which not every file has.
_DETAILS = {"model tensors": "model", "draft model tensors": "draft model"}
# These say only whose the drafters' states are. The target's state is as good without them.
_OF_DRAFTERS = {"model drafters", "draft model", "draft KV cache types"}
# The engine converts between these too.
_FLOAT_TYPE = re.compile(r"\b(f16|bf16|f32)\b")


@dataclass(frozen=True)
class Origin:
    identity: Mapping[str, str]
    vocabulary_size: int

    def differences(self, other: "Origin") -> list[str]:
        """The names of what makes a state of one wrong for the other."""
        found = sorted(self._differing(other) - _OF_DRAFTERS)
        return found if self.vocabulary_size == other.vocabulary_size else [*found, "vocabulary"]

    def usable_part(self, saved: Snapshot, other: "Origin") -> Snapshot:
        """A state of `other`, without what drafters other than this engine's have put in it."""
        if _OF_DRAFTERS.isdisjoint(self._differing(other)):
            return saved
        return replace(saved, drafters={}, checkpoints=tuple(replace(each, drafters={}) for each in saved.checkpoints))

    def is_same_model(self, other: "Origin") -> bool:
        return not {"model", "vocabulary"} & set(self.differences(other))

    def _differing(self, other: "Origin") -> set[str]:
        names = {*self.identity, *other.identity} - _NOT_COMPARED
        return {_DETAILS.get(name, name) for name in names if self._differs(other, name)}

    def _differs(self, other: "Origin", name: str) -> bool:
        ours, theirs = self.identity.get(name), other.identity.get(name)
        if ours is None or theirs is None:
            return name not in _DETAILS
        if name.endswith("KV cache types"):
            return _FLOAT_TYPE.sub("float", ours) != _FLOAT_TYPE.sub("float", theirs)
        return ours != theirs
