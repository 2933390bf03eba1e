"""How much memory a model and its context take on each device."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Literal

from speculative.fit.machine import HOST
from speculative.fit.placement import EXPERTS, Placement
from speculative.fit.shape import Header, Layer, Shape

# llama.cpp rounds every cache up to this many cells.
CELL_BLOCK = 256
# Bytes for 32 values, and ggml's id of the type.
CACHE_TYPES = {
    "f32": (128, 0),
    "f16": (64, 1),
    "bf16": (64, 30),
    "f8_e4m3": (32, 43),
    "q8_0": (34, 8),
    "q5_1": (24, 7),
    "q5_0": (22, 6),
    "q4_1": (20, 3),
    "q4_0": (18, 2),
    "iq4_nl": (18, 20),
}

# Copies of the residual stream that live through a whole pass, as llama.cpp's own figures show.
_LIVE_STREAMS = 5

FlashAttention = Literal["on", "off", "auto"]


def is_quantised(cache_type: str) -> bool:
    return cache_type not in ("auto", "f32", "f16", "bf16", "f8_e4m3")


def whole_blocks(cells: int) -> int:
    return -(-cells // CELL_BLOCK) * CELL_BLOCK


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A context, as llama.cpp will make it."""

    # The most cells that one sequence can hold. With `unified`, all sequences share them.
    n_ctx_seq: int
    n_seq: int
    unified: bool
    n_batch: int
    n_ubatch: int
    n_outputs: int
    n_rs_seq: int = 0
    # Whether the checkpoint that undoes a long draft stays where the state is, in a copy for each sequence.
    device_checkpoints: bool = False
    # "auto" leaves it to llama.cpp, which turns it on where the device has it.
    flash_attn: FlashAttention = "on"
    type_k: str = "f16"
    type_v: str = "f16"
    swa_full: bool = False
    kv_offload: bool = True
    op_offload: bool = True

    @property
    def streams(self) -> int:
        return 1 if self.unified else self.n_seq

    @property
    def n_ctx(self) -> int:
        return self.n_ctx_seq * self.streams


@dataclass(frozen=True)
class Usage:
    """Bytes in one place."""

    weights: int = 0
    kv: int = 0
    recurrent: int = 0
    checkpoints: int = 0
    compute: int = 0
    # A draft model or an MTP head's context, all told.
    drafters: int = 0
    projector: int = 0
    adapters: int = 0
    # The second context of a model that writes and also embeds.
    embedding: int = 0
    # What our kernels take beside the compute buffer, which llama.cpp does not report.
    scratch: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @property
    def beside_weights(self) -> int:
        return self.total - self.weights

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(own + more for own, more in zip(astuple(self), astuple(other), strict=True)))


def add_up(*usages: Mapping[str, Usage]) -> dict[str, Usage]:
    totals: dict[str, Usage] = defaultdict(Usage)
    for usage in usages:
        for place, part in usage.items():
            totals[place] += part
    return dict(totals)


def weight_usage(shape: Shape, placement: Placement, *, with_head: bool) -> dict[str, Usage]:
    weights: dict[str, int] = defaultdict(int)
    unused = range(0) if with_head else range(shape.n_trunk, len(shape.layers))
    for name, place in placement.tensor_places(shape).items():
        if shape.tensor_layers[name] not in unused:
            weights[place] += shape.tensors[name]
    # A model with no output matrix uses its embeddings, of which a device needs a copy.
    if "output.weight" not in shape.tensors and (output := placement.layer_places(shape)[-1]) != HOST:
        weights[output] += shape.tensors.get("token_embd.weight", 0)
    return {place: Usage(weights=size) for place, size in weights.items()}


def adapter_usage(adapters: Iterable[Header], shape: Shape, placement: Placement) -> dict[str, Usage]:
    """A LoRA adapter's tensors lie where the weights that they change do."""
    sizes: dict[str, int] = defaultdict(int)
    for adapter in adapters:
        places = placement.tensor_places(shape)
        for name, size in adapter.tensors.items():
            sizes[places.get(name.rpartition(".lora_")[0], HOST)] += size
    return {place: Usage(adapters=size) for place, size in sizes.items()}


def context_usage(shape: Shape, placement: Placement, sizes: Sizes, *, head: bool = False) -> dict[str, Usage]:
    """The context of the model's trunk, or of its MTP `head`."""
    *places, output = placement.layer_places(shape)
    indexes = range(shape.n_trunk, len(shape.layers)) if head else range(shape.n_trunk)
    widest = max(layer.values for layer in shape.layers)
    usages = []
    for index in indexes:
        layer = shape.layers[index]
        # Without flash attention, V is stored transposed, and every layer is as wide as the widest.
        values = widest if layer.values and sizes.flash_attn == "off" else layer.values
        row = (layer.keys * CACHE_TYPES[sizes.type_k][0] + values * CACHE_TYPES[sizes.type_v][0]) // 32
        kv = row * _cells(shape, layer, sizes) * sizes.streams
        recurrent = layer.state * sizes.n_seq * (1 + sizes.n_rs_seq)
        checkpoints = layer.state * sizes.n_seq if sizes.device_checkpoints else 0
        usages.append({places[index] if sizes.kv_offload else HOST: Usage(0, kv, recurrent, checkpoints)})

    borrowed = _borrowed_weights(shape, placement) if sizes.op_offload and placement.devices else 0
    for place in {HOST, output, *places, *(device.name for device in placement.devices[:1] if borrowed)}:
        # The first device computes large batches for the CPU's layers too.
        helps = borrowed and place == placement.devices[0].name
        layers = [shape.layers[index] for index in indexes if helps or places[index] == place]
        size = _compute_buffer(shape, sizes, layers, logits=place == output, on_host=place == HOST)
        usages.append({place: Usage(compute=size + (borrowed if helps else 0))})
    return add_up(*usages)


def spread(usage: Mapping[str, Usage], placement: Placement) -> dict[str, Usage]:
    """Where each device holds a part of every layer, and computes all of them."""
    on_devices = [usage[device.name] for device in placement.devices if device.name in usage]
    whole, compute = sum(on_devices, Usage()), max((each.compute for each in on_devices), default=0)
    return {**usage} | {
        device.name: replace(
            Usage(*(int(size * share / sum(placement.split)) for size in astuple(whole))), compute=compute
        )
        for device, share in zip(placement.devices, placement.split, strict=True)
    }


def attention_scores(n_ctx_seq: int, n_ubatch: int, heads: int) -> int:
    """The bytes of compute buffer that flash attention saves."""
    return 4 * n_ctx_seq * n_ubatch * heads


def _cells(shape: Shape, layer: Layer, sizes: Sizes) -> int:
    if not layer.sliding or sizes.swa_full:
        return sizes.n_ctx_seq
    windows = shape.n_swa * (sizes.n_seq if sizes.unified else 1)
    return whole_blocks(min(sizes.n_ctx_seq, windows + sizes.n_ubatch))


def _borrowed_weights(shape: Shape, placement: Placement) -> int:
    """The largest weight that a device may be lent for one operation. It holds two of a layer's experts at once."""
    places = placement.tensor_places(shape)
    lent = [name for name, layer in shape.tensor_layers.items() if layer is not None and places[name] == HOST]
    return max((shape.tensors[name] * (2 if re.search(EXPERTS, name) else 1) for name in lent), default=0)


def _compute_buffer(shape: Shape, sizes: Sizes, layers: list[Layer], *, logits: bool, on_host: bool) -> int:
    """The inputs, plus the largest stage of a pass: ggml reuses each stage's memory for the next."""
    rows = sizes.n_ubatch
    stream = 4 * rows * shape.n_embd
    # The host fills the masks, wherever the layers are.
    windows = {_cells(shape, layer, sizes) for layer in (shape.layers if on_host else layers) if layer.heads}
    masks = sum(windows) * rows * (4 if sizes.flash_attn == "off" else 2)
    stages = [4 * min(rows, sizes.n_outputs) * shape.n_vocab if logits else 0]
    for layer in set(layers):
        stages.append(4 * rows * (3 * shape.n_ff + shape.n_experts_used * shape.n_embd))
        cells = _cells(shape, layer, sizes)
        if sizes.flash_attn == "off":
            stages.append(attention_scores(cells, rows, layer.heads) + stream)
        elif not on_host and (sizes.type_k, sizes.type_v) != ("f16", "f16"):
            # A GPU reads prompts from a copy of the layer's cache in f16.
            stages.append(2 * (layer.keys + layer.values) * cells * sizes.streams)
        stages.append(layer.state * sizes.n_seq * (2 + sizes.n_rs_seq))
    return masks + _LIVE_STREAMS * stream + max(stages)
