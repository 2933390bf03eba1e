"""Which small model drafts for a model that has no head of its own."""

import re
from dataclasses import dataclass

from server.models.names import ModelName
from speculative import internal

# The model must be so many times as large as its drafter. One of its family also has to beat the universal one,
# which guesses less well but costs next to nothing.
_LEAST_RATIO, _LEAST_RATIO_IN_FAMILY = 5, 10


@dataclass(frozen=True)
class SmallModel:
    name: ModelName
    megabytes: int


UNIVERSAL = SmallModel(ModelName.parse("HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M"), 105)
# By a pattern for the architecture and the size of the vocabulary.
_FAMILIES = {
    r"qwen3(moe|vl|vlmoe)? 151936": SmallModel(ModelName.parse("ggml-org/Qwen3-0.6B-GGUF:Q8_0"), 640),
    r"qwen2 15(1936|2064)": SmallModel(ModelName.parse("Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0"), 530),
    r"gemma3 262(144|208)": SmallModel(ModelName.parse("ggml-org/gemma-3-270m-it-GGUF:Q8_0"), 290),
    r"llama 128256": SmallModel(ModelName.parse("bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"), 810),
}


def drafters_for(shape: "internal.Shape") -> list[ModelName]:
    """Those that can pay, the best first."""
    kind = f"{shape.architecture} {shape.n_vocab}"
    family = [(small, _LEAST_RATIO_IN_FAMILY) for pattern, small in _FAMILIES.items() if re.fullmatch(pattern, kind)]
    ratios = [*family, (UNIVERSAL, _LEAST_RATIO)]
    return [small.name for small, ratio in ratios if shape.bytes_per_token >= ratio * small.megabytes * 1e6]
