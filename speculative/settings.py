"""The engine's settings. A setting that llama-server has keeps its flag, env name and meaning."""

from pathlib import Path
from typing import Literal

from speculative.drafters.settings import SpeculationSettings
from speculative.options import Settings, setting


class ModelSettings(Settings):
    """Model"""

    model: Path | None = setting(None, "The GGUF file", flags=("-m",))
    spec_draft_model: Path | None = setting(None, "A draft model or an MTP assistant", flags=("-md", "--model-draft"))


class ContextSettings(Settings):
    """Context"""

    ctx_size: int = setting(0, "Tokens of context; 0 is the model's", flags=("-c",), ge=0)
    parallel: int = setting(-1, "Slots; -1 is four, with a unified cache", flags=("-np",), env="LLAMA_ARG_N_PARALLEL")
    kv_unified: bool | None = setting(None, "One KV cache for all slots", flags=("-kvu",))
    batch_size: int = setting(2048, "Most rows in a pass", flags=("-b",), env="LLAMA_ARG_BATCH", ge=1)
    ubatch_size: int = setting(512, "Most rows in a micro-batch", flags=("-ub",), env="LLAMA_ARG_UBATCH", ge=1)
    threads: int = setting(-1, "Threads for generation", flags=("-t",))
    flash_attn: Literal["on", "off", "auto"] = setting("auto", "Flash attention", flags=("-fa",), bare="on")
    swa_full: bool = setting(False, "Keep a full-size cache for sliding-window layers")
    n_rs_seq: int | Literal["auto"] = setting("auto", "Recurrent snapshots for each slot", env="LLAMA_N_RS_SEQ")


class EngineSettings(SpeculationSettings, ContextSettings, ModelSettings):
    """Everything that `Engine.load` reads."""
