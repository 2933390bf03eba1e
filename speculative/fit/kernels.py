"""Whose kernels compute on the CPU."""

from dataclasses import dataclass

from speculative.errors import LoadError
from speculative.fit.machine import MIB, Machine
from speculative.fit.usage import Sizes
from speculative.settings.loading import ModelSettings

# What our attention reads.
READ_CACHE_TYPES = frozenset(("f16", "bf16", "q8_0"))
# Packed weights cannot be paged out, so they must leave room for a context.
_MOST_PACKED = 0.9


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
