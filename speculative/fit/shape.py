"""What a model's header says about the memory that it will need."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from speculative.errors import LoadError

# Architectures whose recurrent state llama.cpp can roll back by snapshots.
_SNAPSHOT_ARCHITECTURES = re.compile(
    r"qwen35(moe)?|qwen4exp|clover_moe|nemotron_h(_moe)?|lfm2(moe)?|lfm3|kimi-k31?|glm5-next|bailingmoe3|deepseek41?"
    r"|inkling2(_loop)?"
)
# Architectures for whose MTP head llama.cpp has a graph. To run another's crashes it.
_HEAD_ARCHITECTURES = re.compile(
    r"qwen35(moe)?|qwen3next|qwen4exp|clef|bailingmoe3|cohere2moe|deepseek(2|32|4|41)|mistral4|glm-dsa|glm4moe|glm5-next"
    r"|hy_v3|mellum|mimo2|nemotron_h_moe|step35|xing4_0"
)
# Where a file does not say: every n-th layer sees the whole context, and the others a sliding window.
_WINDOW_PERIODS = {
    **dict.fromkeys(("gemma2", "gpt-oss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone-moe", "llama4", "mellum", "olmo2"), 4),
    "gemma3n": 5,
    "gemma3": 6,
    "plamo3": 8,
}
# Architectures that read a whole text in one pass, and keep nothing of it.
_ENCODERS = re.compile(r".*bert.*|gemma-embedding2?")
_BLOCK = re.compile(r"blk\.(\d+)\.")
_RECURRENT_TENSOR = re.compile(r"blk\.\d+\.(ssm_|shortconv\.|time_mix_)")
_ATTENTION_TENSOR = re.compile(r"blk\.\d+\.attn_output\.")
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Header:
    """A GGUF's metadata, without its tokenizer, and the bytes of each tensor in all its files."""

    metadata: Mapping[str, Any]
    tensors: Mapping[str, int]
    n_vocab: int
    quantised_bytes: int = 0
    # Each tensor's type, as ggml names it.
    types: Mapping[str, str] = field(default_factory=dict)
    # Where each tensor begins, in the header of a single file.
    starts: Mapping[str, int] = field(default_factory=dict)
    has_chat_template: bool = False
    # Each tensor's four sizes, the innermost first.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Layer:
    # Values in the KV cache for each token. Both are 0 in a layer with no cache of its own.
    keys: int = 0
    values: int = 0
    heads: int = 0
    sliding: bool = False
    # Bytes of recurrent state for each sequence.
    state: int = 0


@dataclass(frozen=True)
class Shape:
    architecture: str
    tensors: Mapping[str, int]
    # The last `n_head_layers` of them are an MTP head.
    layers: tuple[Layer, ...]
    n_head_layers: int
    n_ctx_train: int
    n_vocab: int
    n_embd: int
    # The width of the activations of one token in a feed-forward block, over the experts that it uses.
    n_ff: int
    n_experts_used: int
    n_swa: int
    mostly_quantised: bool
    # Of a trained drafter: the target's layers whose inputs it reads, and their width.
    target_layers: tuple[int, ...] = ()
    target_width: int = 0
    n_experts: int = 0

    @property
    def n_trunk(self) -> int:
        return len(self.layers) - self.n_head_layers

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state. Each snapshot takes as much again."""
        return sum(layer.state for layer in self.layers)

    @property
    def bytes_per_token(self) -> int:
        """The weights that a pass of one row reads, which say how long it takes."""
        share = min(1, self.n_experts_used / self.n_experts) if self.n_experts else 1
        output = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"
        read = (name for name, layer in self.tensor_layers.items() if layer is not None or name == output)
        return int(sum(self.tensors[name] * (share if "_exps" in name else 1) for name in read))

    @property
    def keeps_memory(self) -> bool:
        return any(layer.keys or layer.state for layer in self.layers)

    @property
    def takes_snapshots(self) -> bool:
        return bool(_SNAPSHOT_ARCHITECTURES.fullmatch(self.architecture))

    @property
    def is_assistant(self) -> bool:
        """An MTP head in a file of its own, which reads the target's cache."""
        return self.architecture.endswith("-assistant")

    @property
    def can_run_head(self) -> bool:
        return self.is_assistant or (self.has_head and bool(_HEAD_ARCHITECTURES.fullmatch(self.architecture)))

    @property
    def needs_separate_caches(self) -> bool:
        """In a cache that several sequences share, llama.cpp would make its sparse attention dense."""
        return self.architecture == "minimax-m3"

    @property
    def has_head(self) -> bool:
        """A converter may leave the head's tensors out, or write them to a file of their own. Both announce it."""
        return self.is_assistant or (self.n_head_layers > 0 and self.n_trunk in self.tensor_layers.values())

    @property
    def is_head_only(self) -> bool:
        return self.is_assistant or (self.has_head and 0 not in self.tensor_layers.values())

    @cached_property
    def tensor_layers(self) -> Mapping[str, int | None]:
        """Each tensor's layer. The output counts as one more, and the input embeddings as None."""
        return {name: self._layer_of(name) for name in self.tensors}

    def _layer_of(self, name: str) -> int | None:
        if match := _BLOCK.match(name):
            return min(int(match[1]), len(self.layers))
        return None if "_embd" in name or name.startswith("token_types") else len(self.layers)


class _Keys:
    """The numbers under the architecture's name. A per-layer key may hold one number, or one for each layer."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.architecture = str(metadata.get("general.architecture", ""))
        self._metadata = metadata

    def raw(self, key: str) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}")

    def __call__(self, key: str, layer: int | None = None) -> int:
        value = self.raw(key)
        if isinstance(value, list):
            value = max(value if layer is None else value[layer : layer + 1], default=0)
        return max(0, value) if isinstance(value, int) else 0


def shape_of(header: Header) -> Shape:
    keys = _Keys(header.metadata)
    n_layers = keys("block_count")
    if not 0 < n_layers <= _MOST_LAYERS or not header.tensors or not header.n_vocab:
        raise LoadError("it is not a language model")
    n_head_layers = min(keys("nextn_predict_layers"), n_layers)
    recurrent = _layers_with(header, _RECURRENT_TENSOR)
    # Some hybrids have both kinds in one layer, and some a layer with neither.
    attention = _layers_with(header, _ATTENTION_TENSOR) if recurrent else set(range(n_layers))
    cacheless = keys.architecture.endswith("-assistant") or _ENCODERS.fullmatch(keys.architecture)
    own_cache = 0 if cacheless else n_layers - keys("attention.shared_kv_layers")
    layers = []
    for index in range(n_layers):
        sliding = index < n_layers - n_head_layers and _is_sliding(keys, index)
        heads = keys("attention.head_count", index) if index in attention else 0
        widths = _cache_widths(keys, index, sliding) if heads and index < own_cache else (0, 0)
        layers.append(Layer(*widths, heads, sliding, _state_bytes(keys) if index in recurrent else 0))
    n_experts_used = keys("expert_used_count")
    expert_width = keys("expert_feed_forward_length") or keys("feed_forward_length")
    return Shape(
        architecture=keys.architecture,
        tensors=header.tensors,
        layers=tuple(layers),
        n_head_layers=n_head_layers,
        n_ctx_train=keys("context_length"),
        n_vocab=header.n_vocab,
        n_embd=keys("embedding_length"),
        n_ff=max(keys("feed_forward_length"), n_experts_used * expert_width),
        n_experts_used=n_experts_used,
        n_experts=keys("expert_count"),
        n_swa=keys("attention.sliding_window"),
        mostly_quantised=2 * header.quantised_bytes > sum(header.tensors.values()),
        target_layers=tuple(read) if isinstance(read := keys.raw("target_layers"), list) else (),
        target_width=keys("target_hidden_size" if keys.architecture == "eagle3" else "embedding_length"),
    )


def _layers_with(header: Header, pattern: re.Pattern[str]) -> set[int]:
    return {int(name.split(".")[1]) for name in header.tensors if pattern.match(name)}


def _is_sliding(keys: _Keys, index: int) -> bool:
    if not keys("attention.sliding_window"):
        return False
    if isinstance(keys.raw("attention.sliding_window_pattern"), list):
        return bool(keys("attention.sliding_window_pattern", index))
    period = keys("attention.sliding_window_pattern") or _WINDOW_PERIODS.get(keys.architecture, 1)
    return index % period < period - 1


def _cache_widths(keys: _Keys, index: int, sliding: bool) -> tuple[int, int]:
    heads = keys("attention.head_count", index)
    kv_heads = heads if keys.raw("attention.head_count_kv") is None else keys("attention.head_count_kv", index)

    def width(key: str) -> int:
        return kv_heads * ((sliding and keys(f"{key}_swa")) or keys(key) or keys("embedding_length") // heads)

    # Latent attention reads its values from the keys.
    latent = keys("attention.key_length_mla")
    return width("attention.key_length"), 0 if latent else width("attention.value_length")


def _state_bytes(keys: _Keys) -> int:
    """One layer's state, which is always f32."""
    n_embd, history = keys("embedding_length"), max(0, keys("ssm.conv_kernel") - 1)
    if head := keys("wkv.head_size"):
        return 4 * n_embd * ((keys("token_shift_count") or 2) + head)
    if length := keys("shortconv.l_cache"):
        return 4 * n_embd * (length - 1)
    if head := keys("kda.head_dim"):
        return 4 * keys("attention.head_count") * head * (3 * (history or 3) + head)
    inner, state = keys("ssm.inner_size"), keys("ssm.state_size")
    return 4 * (history * (inner + 2 * keys("ssm.group_count") * state) + state * inner)
