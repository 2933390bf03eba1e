"""Whether a row's logits depend on its tokens alone. The answer comes from passes of the loaded model."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

from speculative.adapters import Adapter, adapter_set
from speculative.fit.plan import Plan
from speculative.llama.context import Context
from speculative.llama.ggml import type_name
from speculative.llama.runtime import installed_kernels
from speculative.target import Span

# Enough for a full vector of rows and a rest, which ggml rounds in other ways than a single row.
_ROWS = 18


@dataclass(frozen=True)
class Rounding:
    # Why drafts, the cache or other requests may change a logit's last bits. Empty if they cannot.
    varies_because: str
    # Whether our attention runs, which reads only a sequence's own cells.
    own_attention: bool = False

    @property
    def line(self) -> str:
        answer = f"no ({self.varies_because})" if self.varies_because else "yes"
        return f"Same bits with drafts, the cache and other requests: {answer}"


def try_rounding(plan: Plan, target: Context, adapters: Iterable[Adapter]) -> Rounding:
    """The target must be empty, and is left so."""
    if plan.target.placement.devices:
        return Rounding("a device rounds by the size of a pass")
    if not plan.kernels.ours:
        return Rounding("ggml's kernels round by the size of a pass")
    # A request may turn any adapter on.
    every = adapter_set(replace(adapter, scale=1.0) for adapter in adapters)
    traits = target.traits
    tokens = [(997 * row + 300) % traits.n_vocab for row in range(min(_ROWS, traits.n_batch))]

    def result(*pieces: list[int]) -> bytes:
        for piece in filter(None, pieces):
            (rows,) = target.evaluate([Span(0, target.length(0), piece, 1, adapters=every)])
        # A recurrent state can differ for long before a logit shows it.
        found = hashlib.sha256(rows.logits.tobytes())
        found.update(target.save(0, partial=True) if traits.recurrent else b"")
        target.trim(0, 0)
        return found.digest()

    installed_kernels().take_ran()
    whole, cut = result(tokens), result(tokens[:-1], tokens[-1:])
    ran = installed_kernels().take_ran()
    if ran.left:
        operation, kind = ran.left
        return Rounding(f"ggml's kernels compute {operation} of {type_name(kind)}", ran.own_attention)
    if traits.attends and not ran.own_attention:
        return Rounding("flash attention is off")
    if whole != cut:
        return Rounding("ggml's kernels compute a part of this model that rounds by the size of a pass", traits.attends)
    return Rounding("", traits.attends)
