"""From the settings to llama.cpp's parameter structs."""

import os

import llama_cpp

from speculative.settings import EngineSettings

# Logits take 1 MB a row on a large vocabulary, and llama.cpp sizes its compute buffer for the most in a pass.
_MOST_OUTPUTS = 256


def model_params(settings: EngineSettings) -> llama_cpp.llama_model_params:
    params = llama_cpp.llama_model_default_params()
    params.load_mtp = settings.wants("draft-mtp") is not False
    return params


def context_params(settings: EngineSettings, n_ctx: int, *, draft: bool = False) -> llama_cpp.llama_context_params:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = n_ctx
    params.n_seq_max = settings.parallel if settings.parallel > 0 else 4
    params.kv_unified = settings.parallel < 1 if settings.kv_unified is None else settings.kv_unified
    params.n_batch, params.n_ubatch = settings.batch_size, settings.ubatch_size
    params.n_outputs_max = params.n_seq_max if draft else max(_MOST_OUTPUTS, params.n_seq_max)
    params.n_threads = params.n_threads_batch = settings.threads if settings.threads > 0 else os.cpu_count() or 1
    params.flash_attn_type = int(settings.flash_attn == "on")
    params.swa_full = settings.swa_full
    params.n_rs_seq = 0 if draft else 7 if settings.n_rs_seq == "auto" else settings.n_rs_seq
    return params
