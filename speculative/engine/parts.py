"""What an engine is made of. Loading makes these for a real model; benchmarks and tests make their own."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from speculative.adapters import Adapter
from speculative.drafters.base import Drafter
from speculative.fit.machine import HOST, host_memory
from speculative.fit.usage import Usage
from speculative.policy.base import Clock, Policy
from speculative.settings.sampling_params import SamplingParams
from speculative.target import Target

if TYPE_CHECKING:
    from speculative.engine.vision import Vision
    from speculative.fit.plan import Plan
    from speculative.llama.vocabulary import Vocabulary


@dataclass(frozen=True)
class Facts:
    """What callers steer by. `description` is only for display."""

    # Whether a row's logits depend on its tokens alone.
    same_bits: bool = False
    # Whether our attention runs. With any other, a pass in a unified cache pays for every cell that is in use.
    own_attention: bool = False
    # As planned: the KV cache, all that the model takes, and the part of that on devices.
    kv_bytes: int = 0
    total_bytes: int = 0
    device_bytes: int = 0
    # Bytes of RAM that the plan leaves for caches.
    spare_ram: int = field(default_factory=lambda: host_memory()[0])

    @classmethod
    def of(cls, plan: "Plan") -> "Facts":
        whole = sum(plan.usage.values(), Usage())
        on_devices = whole.total - plan.usage[HOST].total
        return cls(kv_bytes=whole.kv, total_bytes=whole.total, device_bytes=on_devices, spare_ram=plan.spare_ram)


@dataclass(frozen=True)
class Parts:
    target: Target
    vocabulary: "Vocabulary"
    policy: Policy
    drafters: Sequence[Drafter] = ()
    clock: Clock = time.perf_counter
    # The defaults for a request that sets nothing.
    sampling: SamplingParams = field(default_factory=SamplingParams)
    adapters: tuple[Adapter, ...] = ()
    # The model, and each setting that a saved state depends on.
    identity: Mapping[str, str] = field(default_factory=dict)
    description: Mapping[str, Any] = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)
    # Raises ModelChangedError if a file of mapped weights has been written to.
    check_weights: Callable[[], None] = lambda: None
    on_close: Callable[[], None] = lambda: None
    vision: "Vision | None" = None
