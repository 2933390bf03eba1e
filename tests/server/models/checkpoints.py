"""Tiny Llama checkpoints as transformers saves them, with random weights and tokenizers trained on one paragraph."""

import json
from collections import Counter
from itertools import pairwise

import ml_dtypes
import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save

TEXT = "The quick brown fox doesn't jump over 12345 lazy dogs.\n\n  def theOther(x): return x + 100  # naïve café\n"
TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
SIZE = 384

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
PATTERNS = {
    "llama3": _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "qwen2": _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Keyword arguments of `checkpoint`. Each takes a path through the importer that the others do not.
VARIANTS = {
    "llama2": {"tokenizer": "sentencepiece", "dtype": np.float16, "num_key_value_heads": 4},
    "llama3": {"tokenizer": "llama3", "shards": 3, "rope_scaling": _LLAMA_3_ROPE, "tie_word_embeddings": True},
    "transformers5": {"tokenizer": "qwen2", "rope_parameters": _LLAMA_3_ROPE | {"rope_theta": 500.0}},
    "linear-rope": {"tokenizer": "gpt2", "dtype": np.float32, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "biases": {"tokenizer": "llama3-merged", "attention_bias": True, "mlp_bias": True},
    "mistral": {"tokenizer": "tekken", "architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    | {"head_dim": 32, "sliding_window": None},
    "smollm3": {"tokenizer": "llama3", "architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3"}
    | {"num_hidden_layers": 5, "pad_token_id": 0},
}


def checkpoint(tokenizer="gpt2", dtype=ml_dtypes.bfloat16, shards=1, generation=None, edit=None, **changes):
    """A repository's files, by name. `changes` go into config.json, and `edit` may change the tensors."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    } | changes
    documents = {
        "config.json": config,
        "tokenizer.json": _sentencepiece() if tokenizer == "sentencepiece" else _byte_level(tokenizer),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
    }
    if generation:
        documents["generation_config.json"] = generation
    tensors = {name: values.astype(dtype) for name, values in _weights(config).items()}
    if edit:
        edit(tensors)
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    homes = {name: names[n % shards] if shards > 1 else "model.safetensors" for n, name in enumerate(tensors)}
    if shards > 1:
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": homes}
    return {name: json.dumps(document).encode() for name, document in documents.items()} | {
        file: save({name: tensors[name] for name in homes if homes[name] == file}, {"format": "pt"})
        for file in sorted(set(homes.values()))
    }


def _weights(config):
    # The legacy generator's stream is frozen, so expected values outlive numpy upgrades.
    random = np.random.RandomState(0)
    width, hidden = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (SIZE, width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (SIZE, width)
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    feed_forward = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        shapes[f"{layer}.input_layernorm.weight"] = shapes[f"{layer}.post_attention_layernorm.weight"] = (width,)
        for block, bias, matrices in (("self_attn", "attention_bias", attention), ("mlp", "mlp_bias", feed_forward)):
            for name, shape in matrices.items():
                shapes[f"{layer}.{block}.{name}_proj.weight"] = shape
                if config.get(bias):
                    shapes[f"{layer}.{block}.{name}_proj.bias"] = shape[:1]
    return {name: ("norm" in name) + random.normal(0, 0.2, shape) for name, shape in shapes.items()}


def _train(symbols, vocabulary, count=90):
    """Byte-pair merges. They cross word boundaries, so that a wrong split of the text gives wrong ids."""
    merges = []
    while len(merges) < count and len(symbols) > 1:
        pairs = Counter(pairwise(symbols))
        best = min(pairs, key=lambda pair: (len("".join(pair)), -pairs[pair], pair))
        merges.append(best)
        symbols = "\0".join(["", *symbols, ""]).replace("\0{}\0{}\0".format(*best), f"\0{''.join(best)}\0")
        symbols = symbols.strip("\0").split("\0")
    merges = list(dict.fromkeys(merges))
    tokens = dict.fromkeys([*vocabulary, *map("".join, merges)])
    return {token: id_ for id_, token in enumerate(tokens)}, merges


def _tokenizer(vocab, merges, options, **stages):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": vocab[text], "content": text, "special": text != "<call>", **plain} for text in _ADDED]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, **options}
    return {"version": "1.0", "added_tokens": added, "model": model, **stages}


_ADDED = ("<unk>", "<s>", "</s>", "<turn>", "<call>")
_ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}


def _byte_level(kind):
    alphabet = bytes_to_unicode()
    vocab, merges = _train([alphabet[byte] for byte in TEXT.encode()], [*_ADDED, *alphabet.values()])
    split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": kind == "gpt2"}
    if kind != "gpt2":
        pattern = {"Regex": PATTERNS.get(kind.removesuffix("-merged"), kind)}
        steps = [{"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}, split]
        split = {"type": "Sequence", "pretokenizers": steps}
    options = {"ignore_merges": kind in ("llama3", "tekken")}
    bos = _ADDS_BOS if kind == "llama3" else None
    return _tokenizer(vocab, merges, options, pre_tokenizer=split, post_processor=bos)


def _sentencepiece():
    symbols = [symbol for symbol in TEXT.replace(" ", "▁") if symbol not in "\nï"]
    pieces = [*_ADDED, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(symbols))]
    vocab, _ = _train(symbols, pieces, count=60)
    # As in a converted SentencePiece model, every way to cut a piece in two is a merge.
    cuts = ((piece[:at], piece[at:]) for piece in vocab for at in range(1, len(piece)))
    merges = [" ".join(cut) for cut in cuts if all(half in vocab for half in cut)]
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    normalizer = {"type": "Sequence", "normalizers": steps}
    options = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    return _tokenizer(vocab, merges, options, normalizer=normalizer, post_processor=_ADDS_BOS)
