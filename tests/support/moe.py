"""A hybrid mixture of experts: the header of a 35B model, and a tiny file with random weights that really runs."""

import math
from dataclasses import dataclass

import gguf
import numpy as np

from speculative.fit.shape import Header

ARCHITECTURE = "qwen35moe"


@dataclass(frozen=True)
class Dimensions:
    layers: int = 4
    interval: int = 2
    context: int = 8192
    embd: int = 64
    heads: int = 2
    kv_heads: int = 1
    head_dim: int = 32
    experts: int = 4
    experts_used: int = 2
    expert_ff: int = 64
    state: int = 32
    k_heads: int = 2
    v_heads: int = 2
    vocab: int = 260


TINY = Dimensions()
LARGE = Dimensions(40, 4, 262144, 2048, 16, 2, 256, 256, 8, 512, 128, 16, 32, 248320)


def metadata(d):
    return {
        "block_count": d.layers,
        "full_attention_interval": d.interval,
        "context_length": d.context,
        "embedding_length": d.embd,
        "attention.head_count": d.heads,
        "attention.head_count_kv": d.kv_heads,
        "attention.key_length": d.head_dim,
        "attention.value_length": d.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 32,
        "rope.dimension_sections": [6, 5, 5, 0],
        "expert_count": d.experts,
        "expert_used_count": d.experts_used,
        "expert_feed_forward_length": d.expert_ff,
        "expert_shared_feed_forward_length": d.expert_ff,
        "ssm.conv_kernel": 4,
        "ssm.state_size": d.state,
        "ssm.group_count": d.k_heads,
        "ssm.time_step_rank": d.v_heads,
        "ssm.inner_size": d.state * d.v_heads,
    }


def tensor_shapes(d):
    inner, channels, ff = d.state * d.v_heads, d.state * (2 * d.k_heads + d.v_heads), d.expert_ff
    every_layer = {
        "attn_norm": (d.embd,), "post_attention_norm": (d.embd,), "ffn_gate_inp": (d.experts, d.embd),
        "ffn_gate_exps": (d.experts, ff, d.embd), "ffn_up_exps": (d.experts, ff, d.embd),
        "ffn_down_exps": (d.experts, d.embd, ff), "ffn_gate_inp_shexp": (d.embd,),
        "ffn_gate_shexp": (ff, d.embd), "ffn_up_shexp": (ff, d.embd), "ffn_down_shexp": (d.embd, ff),
    }  # fmt: skip
    attention = {
        "attn_q": (2 * d.heads * d.head_dim, d.embd), "attn_output": (d.embd, d.heads * d.head_dim),
        "attn_k": (d.kv_heads * d.head_dim, d.embd), "attn_v": (d.kv_heads * d.head_dim, d.embd),
        "attn_q_norm": (d.head_dim,), "attn_k_norm": (d.head_dim,),
    }  # fmt: skip
    recurrent = {
        "attn_qkv": (channels, d.embd), "attn_gate": (inner, d.embd), "ssm_conv1d": (channels, 4),
        "ssm_dt.bias": (d.v_heads,), "ssm_a": (d.v_heads,), "ssm_beta": (d.v_heads, d.embd),
        "ssm_alpha": (d.v_heads, d.embd), "ssm_norm": (d.state,), "ssm_out": (d.embd, inner),
    }  # fmt: skip
    shapes = {"token_embd": (d.vocab, d.embd), "output": (d.vocab, d.embd), "output_norm": (d.embd,)}
    for layer in range(d.layers):
        own = recurrent if (layer + 1) % d.interval else attention
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in (every_layer | own).items()}
    return {name if name.endswith(("bias", "ssm_a")) else f"{name}.weight": shape for name, shape in shapes.items()}


def large_header():
    """Experts at 5 bits and the rest at 8.5, which makes the usual 22 GB."""
    sizes = {
        name: int(math.prod(shape) * (32, 8.5, 5)[len(shape) - 1] / 8) for name, shape in tensor_shapes(LARGE).items()
    }
    keys = {f"{ARCHITECTURE}.{key}": value for key, value in metadata(LARGE).items()}
    return Header({"general.architecture": ARCHITECTURE, **keys}, sizes, LARGE.vocab)


def write_tiny(path, tokenizer_from, *, tensors_per_file=0, seed=0, recommended=None):
    """Returns the first file. `recommended` holds the `general.sampling.` keys."""
    writer = gguf.GGUFWriter(path, ARCHITECTURE, split_max_tensors=tensors_per_file)
    keys = {f"{ARCHITECTURE}.{key}": value for key, value in metadata(TINY).items()}
    keys |= {f"general.sampling.{key}": value for key, value in (recommended or {}).items()}
    for key, value in keys.items():
        {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)](key, value)
    for key, field in gguf.GGUFReader(tokenizer_from).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    rng = np.random.default_rng(seed)
    for name, shape in tensor_shapes(TINY).items():
        values = np.ones(shape) if "norm" in name else rng.standard_normal(shape) / shape[-1] ** 0.5
        writer.add_tensor(name, (-abs(values) if name.endswith("ssm_a") else values).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
