"""One module for each family of models. To add one, describe it and list it here: the probe finds who speaks it."""

from server.chat.dialects import deepseek, gemma, glm, harmony, hermes, kimi, llama, minimax, mistral, qwen
from server.chat.dialects.dialect import THINK, Dialect, Thinking
from server.chat.dialects.generic import GENERIC, UNMARKED

__all__ = ["DIALECTS", "GENERIC", "THINK", "THINKING", "UNMARKED", "Dialect", "Thinking"]

DIALECTS = (
    hermes.HERMES,
    qwen.QWEN_XML,
    qwen.SEED,
    glm.GLM,
    gemma.GEMMA,
    harmony.HARMONY,
    mistral.MISTRAL,
    mistral.MISTRAL_LIST,
    deepseek.DEEPSEEK,
    deepseek.DEEPSEEK_R1,
    deepseek.DEEPSEEK_V32,
    deepseek.DEEPSEEK_V4,
    kimi.KIMI,
    minimax.MINIMAX,
    llama.LLAMA,
)
THINKING = (
    harmony.HARMONY_THINKING,
    gemma.GEMMA_THINKING,
    qwen.SEED_THINKING,
    mistral.MISTRAL_THINKING,
    THINK,
    Thinking("<mm:think>", "</mm:think>"),
    *(Thinking(f"<ifm|{tag}>", f"</ifm|{tag}>") for tag in ("think", "think_fast", "think_faster")),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
)
