"""A model's shape and its recommended sampling, from its JSON files to GGUF keys."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from server.models.errors import UnsupportedModelError

_ARCHITECTURES = {"LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM"}
# "dynamic" changes nothing within the trained context.
_ROPE_TYPES = {"default", "dynamic", "linear", "llama3"}


def read_json(path: Path) -> dict[str, Any]:
    """A missing file is an empty one. A null is an absent key, as it is to transformers."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    return {key: value for key, value in content.items() if value is not None}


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
    def read(cls, folder: Path) -> "LlamaConfig":
        config = read_json(folder / "config.json")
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
    architecture = (config.get("architectures") or [config.get("model_type", "of no named kind")])[0]
    if architecture not in _ARCHITECTURES:
        return f"this model is {architecture}"
    if "quantization_config" in config:
        return "these weights are already quantised"
    if config.get("hidden_act", "silu") != "silu":
        return f"this model's activation is {config['hidden_act']}"
    if 0 < config.get("sliding_window", 0) < config.get("max_position_embeddings", 0):
        return "this model has a sliding window"
    if rope_type not in _ROPE_TYPES:
        return f"this model has {rope_type} rope scaling"
    return None


def write_sampling(writer: GGUFWriter, folder: Path) -> None:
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
