"""Copies safetensors into a GGUF at full precision, one tensor in memory at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray
from safetensors import safe_open

from server.models.errors import UnsupportedModelError
from server.models.importer.config import LlamaConfig, read_json

INDEX = "model.safetensors.index.json"

# Importing ml_dtypes is also what lets safetensors give bfloat16 arrays.
_DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}


@dataclass(frozen=True)
class _Tensor:
    source: str
    name: str
    shape: tuple[int, ...]
    rotated_heads: int = 0
    required: bool = True


def weight_files(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values())) or ["model.safetensors"]


def write_weights(writer: GGUFWriter, shards: Sequence[Path], config: LlamaConfig) -> None:
    """Writes the whole file, so every key must be in `writer` already."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(shard, framework="numpy")) for shard in shards]
        holders = {source: file for file in files for source in file.keys()}  # noqa: SIM118
        tensors = _present(config, {source: file.get_slice(source).get_shape() for source, file in holders.items()})
        kinds = [
            _stored_kind(tensor, holders[tensor.source].get_slice(tensor.source).get_dtype()) for tensor in tensors
        ]

        for tensor, kind in zip(tensors, kinds, strict=True):
            size = math.prod(tensor.shape) * _DTYPES[kind].itemsize
            writer.add_tensor_info(tensor.name, tensor.shape, _DTYPES[kind], size, GGMLQuantizationType[kind])
        if (divisors := config.rope_divisors()) is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        for tensor, kind in zip(tensors, kinds, strict=True):
            values = holders[tensor.source].get_tensor(tensor.source).astype(_DTYPES[kind], copy=False)
            writer.write_tensor_data(_pair_rows(values, tensor.rotated_heads) if tensor.rotated_heads else values)
        if divisors is not None:
            writer.write_tensor_data(divisors)


def _expected(config: LlamaConfig) -> Iterator[_Tensor]:
    width, hidden = config.width, config.feed_forward
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    yield _Tensor("model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, width))
    yield _Tensor("model.norm.weight", "output_norm.weight", (width,))
    # Without an output matrix, llama.cpp uses the embeddings.
    yield _Tensor("lm_head.weight", "output.weight", (config.vocab_size, width), required=not config.tied_embeddings)
    for layer in range(config.layers):
        old, new = f"model.layers.{layer}", f"blk.{layer}"
        yield _Tensor(f"{old}.input_layernorm.weight", f"{new}.attn_norm.weight", (width,))
        yield _Tensor(f"{old}.post_attention_layernorm.weight", f"{new}.ffn_norm.weight", (width,))
        for source, name, rows, columns, heads in (
            ("self_attn.q_proj", "attn_q", queries, width, config.heads),
            ("self_attn.k_proj", "attn_k", keys, width, config.kv_heads),
            ("self_attn.v_proj", "attn_v", keys, width, 0),
            ("self_attn.o_proj", "attn_output", width, queries, 0),
            ("mlp.gate_proj", "ffn_gate", hidden, width, 0),
            ("mlp.up_proj", "ffn_up", hidden, width, 0),
            ("mlp.down_proj", "ffn_down", width, hidden, 0),
        ):
            yield _Tensor(f"{old}.{source}.weight", f"{new}.{name}.weight", (rows, columns), heads)
            yield _Tensor(f"{old}.{source}.bias", f"{new}.{name}.bias", (rows,), heads, required=False)


def _present(config: LlamaConfig, shapes: dict[str, list[int]]) -> list[_Tensor]:
    """The tensors to copy. One that is missing, misshapen or unknown would make a different model."""
    tensors = [tensor for tensor in _expected(config) if tensor.required or tensor.source in shapes]
    for tensor in tensors:
        if tensor.source not in shapes:
            raise UnsupportedModelError(f"The weights lack {tensor.source}")
        if (shape := tuple(shapes[tensor.source])) != tensor.shape:
            raise UnsupportedModelError(f"{tensor.source} has the shape {shape}, but config.json says {tensor.shape}")
    known = {tensor.source for tensor in tensors}
    for source in shapes:
        # Old checkpoints saved their rope frequencies, which follow from the config.
        if source not in known and not source.endswith("rotary_emb.inv_freq"):
            raise UnsupportedModelError(f"The weights hold {source}, which is no part of the Llama architecture")
    return tensors


def _stored_kind(tensor: _Tensor, kind: str) -> str:
    if kind not in _DTYPES:
        raise UnsupportedModelError(f"{tensor.source} holds {kind} numbers, which cannot be imported")
    # llama.cpp adds and scales by vectors in F32 only.
    return "F32" if len(tensor.shape) == 1 else kind


def _pair_rows(values: NDArray[Any], heads: int) -> NDArray[Any]:
    """transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours."""
    order = np.arange(len(values)).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()
    return values[order]
