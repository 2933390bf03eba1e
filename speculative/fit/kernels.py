"""Whose kernels compute on the CPU, and whether a row's logits then depend on its tokens alone."""

from dataclasses import dataclass

from speculative.errors import LoadError
from speculative.fit.machine import MIB, Machine
from speculative.fit.placement import Placement
from speculative.fit.shape import Shape
from speculative.fit.usage import Sizes
from speculative.settings.loading import ModelSettings

# What our kernels read, as ggml names it. Other types are left to ggml's.
WEIGHT_TYPES = frozenset(
    (
        *("f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"),
        *("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs", "mxfp4"),
    )
)
READ_CACHE_TYPES = frozenset(("f16", "bf16", "q8_0"))
# Packed weights cannot be paged out, so they must leave room for a context.
_MOST_PACKED = 0.9
_HEAD_MULTIPLE = 16
# Their logits move with the cut of a prompt, in operations that ggml computes.
_VARYING_ARCHITECTURES = frozenset(("cogvlm", "grok", "inkling2", "jamba", "mamba", "minimax-01", "minimax-m3"))


@dataclass(frozen=True)
class Kernels:
    # "ggml", or the instruction set of ours.
    name: str
    reason: str
    beside_device: bool = False
    # The weights do not fit in RAM, so they must stay as they are in their file.
    paged: bool = False

    @property
    def ours(self) -> bool:
        return self.name != "ggml"

    @property
    def packs(self) -> bool:
        return self.ours and not self.beside_device


GGML = Kernels("ggml", "as set")


def choose_kernels(settings: ModelSettings, machine: Machine, weights: int, beside_device: bool) -> Kernels:
    """`weights` is the bytes of them that the CPU holds."""
    wanted, usable = settings.cpu_kernels, machine.instruction_sets
    if wanted == "ggml":
        return GGML
    if wanted != "auto":
        if wanted not in usable:
            cause = f"this CPU can run {', '.join(usable)}" if usable else machine.why_no_kernels
            raise LoadError(f"--cpu-kernels {wanted} cannot run: {cause}.")
        return Kernels(wanted, "Forerun's, as set", beside_device)
    if weights > _MOST_PACKED * machine.free:
        return Kernels("ggml", f"{weights // MIB} MiB of weights may have to be paged from their file", paged=True)
    if not usable:
        return Kernels("ggml", f"Forerun's cannot run: {machine.why_no_kernels}")
    if not settings.repack:
        return Kernels("ggml", "--no-repack")
    return Kernels(usable[-1], "Forerun's, the fastest that this CPU has", beside_device)


def attention_scratch(kernels: Kernels, sizes: Sizes, threads: int) -> int:
    """A little more than `Attention` in kernels/src takes: a block's scores and a list of cells for each thread."""
    return threads * (5 * MIB // 4 + 12 * sizes.n_ctx_seq) + 16 * sizes.n_ctx if kernels.ours else 0


def why_bits_vary(kernels: Kernels, shape: Shape, placement: Placement, sizes: Sizes) -> str:
    """Empty if a row's logits depend on its tokens alone."""
    if placement.devices:
        return "a device rounds by the size of a pass"
    if not kernels.ours:
        return "ggml's kernels round by the size of a pass"
    if types := {*shape.tensor_types.values()} - WEIGHT_TYPES - {"i32"}:
        return f"ggml's kernels multiply the {', '.join(sorted(types))} weights"
    if shape.architecture in _VARYING_ARCHITECTURES:
        return f"ggml's kernels compute a part of {shape.architecture} that rounds by the size of a pass"
    attends = any(layer.heads for layer in shape.layers)
    if attends and sizes.flash_attn == "off":
        return "flash attention is off"
    if attends and (shape.alibi or any(width % _HEAD_MULTIPLE for width in shape.head_widths)):
        return "ggml's kernels compute this model's kind of attention"
    if attends and (types := {sizes.type_k, sizes.type_v} - READ_CACHE_TYPES):
        return f"ggml's kernels read the {', '.join(sorted(types))} cache"
    return ""
