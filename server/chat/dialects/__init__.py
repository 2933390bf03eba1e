"""One module for each family of models. To add one, describe it and list it here: the probe finds who speaks it."""

from server.chat.dialects import (
    deepseek,
    gemma,
    glm,
    harmony,
    hermes,
    json_lists,
    kimi,
    lfm,
    llama,
    message_runs,
    minimax,
    mistral,
    qwen,
)
from server.chat.dialects.dialect import THINK, Dialect, Thinking
from server.chat.dialects.generic import GENERIC, UNMARKED

__all__ = ["BY_NAME", "DIALECTS", "GENERIC", "THINK", "THINKING", "UNMARKED", "Dialect", "Thinking"]

# Where several read a template's call, the first is taken.
DIALECTS = (
    *(hermes.HERMES, hermes.MINIMAX_M1, hermes.GIGACHAT, hermes.GIGACHAT_3),
    *(qwen.QWEN_XML, qwen.SEED),
    *(glm.GLM, glm.HY3, glm.HORIZON),
    gemma.GEMMA,
    harmony.HARMONY,
    *(message_runs.SOLAR, message_runs.INKLING, message_runs.MUSE),
    *(mistral.MISTRAL, mistral.MISTRAL_LIST),
    *(json_lists.NEMOTRON, json_lists.GRANITE, json_lists.FIREFUNCTION),
    *(json_lists.APRIEL, json_lists.APERTUS, json_lists.COHERE),
    *(deepseek.DEEPSEEK, deepseek.DEEPSEEK_R1, deepseek.DEEPSEEK_V32, deepseek.DEEPSEEK_V4),
    *(kimi.KIMI, kimi.KIMI_K3),
    *(minimax.MINIMAX, minimax.MINICPM),
    lfm.LFM2,
    *(llama.FUNCTIONARY, llama.LLAMA),
)
BY_NAME = {dialect.name: dialect for dialect in (*DIALECTS, GENERIC)}
THINKING = (
    harmony.HARMONY_THINKING,
    gemma.GEMMA_THINKING,
    *(message_runs.SOLAR_THINKING, message_runs.INKLING_THINKING, message_runs.MUSE_THINKING),
    qwen.SEED_THINKING,
    mistral.MISTRAL_THINKING,
    kimi.KIMI_K3_THINKING,
    glm.HY3_THINKING,
    THINK,
    Thinking("<mm:think>", "</mm:think>"),
    *glm.HORIZON_THINKING,
    *(json_lists.COHERE_THINKING, json_lists.APERTUS_THINKING, json_lists.APRIEL_THINKING),
)
