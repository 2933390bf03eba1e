"""Llama, and the architectures that have its tensors: their shape, their recommended sampling and those tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType, get_tensor_name_map
from numpy.typing import NDArray

from server.models.errors import UnsupportedModelError
from server.models.importer.config import read_json
from server.models.importer.tokenizer import write_tokenizer
from server.models.importer.weights import Layout, Tensor

# "dynamic" changes nothing within the trained context.
_ROPE_TYPES = {"default", "dynamic", "linear", "llama3"}


def describe(writer: GGUFWriter, folder: Path, section: dict[str, Any], prefix: str = "model") -> Layout:
    config = LlamaConfig.read(section)
    config.write(writer)
    _write_sampling(writer, folder)
    write_tokenizer(writer, folder, config.vocab_size)
    divisors = config.rope_divisors()
    computed = {} if divisors is None else {"rope_freqs.weight": divisors}
    # Old checkpoints saved their rope frequencies, which follow from the config.
    return Layout("Llama", list(_tensors(config, writer.arch, prefix)), r".*rotary_emb\.inv_freq", computed)


def describe_smollm3(writer: GGUFWriter, folder: Path, section: dict[str, Any]) -> Layout:
    """llama.cpp leaves out the rotation in every fourth layer, and reads no key that could say otherwise."""
    layers, interval = range(1, section["num_hidden_layers"] + 1), section.get("no_rope_layer_interval", 4)
    rotated = section.get("no_rope_layers", [layer % interval for layer in layers])
    if list(map(bool, rotated[: len(layers)])) != [layer % 4 > 0 for layer in layers]:
        raise UnsupportedModelError("This SmolLM3 has no rotation in other layers than every fourth")
    return describe(writer, folder, {"tie_word_embeddings": True, "rope_theta": 2e6} | section)


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    context: int
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_embeddings: bool
    rope_base: float
    rope_type: str
    rope: dict[str, Any]

    @classmethod
    def read(cls, config: dict[str, Any]) -> "LlamaConfig":
        # transformers 5 renamed the section, and moved the base into it.
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope_type = rope.get("rope_type") or rope.get("type") or "default"
        if reason := _unsupported(config, rope_type):
            raise UnsupportedModelError(f"Only plain Llama-architecture safetensors can be imported, and {reason}")
        heads = config["num_attention_heads"]
        return cls(
            vocab_size=config["vocab_size"],
            context=config.get("max_position_embeddings", 2048),
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            feed_forward=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads", heads),
            head_size=config.get("head_dim", config["hidden_size"] // heads),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            tied_embeddings=config.get("tie_word_embeddings", False),
            rope_base=rope.get("rope_theta") or config.get("rope_theta", 10000.0),
            rope_type=rope_type,
            rope=rope,
        )

    def write(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(self.context)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)
        if self.rope_type == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope["factor"])

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3 slows its slow rotations by `factor`, keeps its fast ones, and blends those between."""
        if self.rope_type != "llama3":
            return None
        frequencies = self.rope_base ** (-np.arange(0, self.head_size, 2) / self.head_size)
        turns = self.rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [self.rope["low_freq_factor"], self.rope["high_freq_factor"]], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / self.rope["factor"]), dtype=np.float32)


def _unsupported(config: dict[str, Any], rope_type: str) -> str | None:
    if "quantization_config" in config:
        return "these weights are already quantised"
    if config.get("hidden_act", "silu") != "silu":
        return f"this model's activation is {config['hidden_act']}"
    if 0 < config.get("sliding_window", 0) < config.get("max_position_embeddings", 0):
        return "this model has a sliding window"
    if rope_type not in _ROPE_TYPES:
        return f"this model has {rope_type} rope scaling"
    return None


def _write_sampling(writer: GGUFWriter, folder: Path) -> None:
    generation = read_json(folder / "generation_config.json")
    for key, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_k", writer.add_sampling_top_k),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        if key in generation:
            add(generation[key])


def _tensors(config: LlamaConfig, architecture: str, prefix: str) -> Iterator[Tensor]:
    known = {name: each for each, name in MODEL_ARCH_NAMES.items()}
    names = get_tensor_name_map(known[architecture], config.layers)

    def tensor(source: str, *shape: int, heads: int = 0, required: bool = True) -> Tensor:
        module, _, kind = source.rpartition(".")
        return Tensor(source.replace("model", prefix, 1), f"{names[module]}.{kind}", shape, heads, required)

    width, hidden = config.width, config.feed_forward
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    yield tensor("model.embed_tokens.weight", config.vocab_size, width)
    yield tensor("model.norm.weight", width)
    # Without an output matrix, llama.cpp uses the embeddings.
    yield tensor("lm_head.weight", config.vocab_size, width, required=not config.tied_embeddings)
    for layer in (f"model.layers.{number}" for number in range(config.layers)):
        yield tensor(f"{layer}.input_layernorm.weight", width)
        yield tensor(f"{layer}.post_attention_layernorm.weight", width)
        for module, rows, columns, heads in (
            ("self_attn.q_proj", queries, width, config.heads),
            ("self_attn.k_proj", keys, width, config.kv_heads),
            ("self_attn.v_proj", keys, width, 0),
            ("self_attn.o_proj", width, queries, 0),
            ("mlp.gate_proj", hidden, width, 0),
            ("mlp.up_proj", hidden, width, 0),
            ("mlp.down_proj", width, hidden, 0),
        ):
            yield tensor(f"{layer}.{module}.weight", rows, columns, heads=heads)
            yield tensor(f"{layer}.{module}.bias", rows, heads=heads, required=False)
