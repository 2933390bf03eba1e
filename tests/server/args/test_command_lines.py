"""Command lines as llama-server's users write them, each on a real server process, and the presets."""

import os
import shlex
from unittest import mock

import pytest

from server.args.arguments import parse
from server.args.config import preset_names
from server.settings.server import ServerSettings
from speculative import Engine
from speculative.llama.runtime import installed_kernels
from tests.support.engines import complete, random_prompt
from tests.support.models.variants import adapter
from tests.support.moe import write_tiny
from tests.support.servers import process

# Our kernels copy the weights, so their file is not locked too.
LOCKED = "mlock" if installed_kernels().instruction_sets else "mmap+mlock"
# Each line, with what /props must then hold. Names are under `engine`, or under one of those that `check` adds.
LINES = {
    "moe-on-a-small-card": (
        "-m {moe} -c 32768 -ngl 99 --n-cpu-moe 2 -fa on --jinja -ctk q8_0 -ctv q8_0 -b 1024 -ub 256 -np 1 --no-mmap"
        " --temp 0.6 --top-p 0.9 --top-k 20 --min-p 0.0",
        {
            "context": {"n_ctx": 32768, "n_seq_max": 1, "type_k": "q8_0", "type_v": "q8_0", "flash_attn_type": "on"}
            | {"n_batch": 1024, "n_ubatch": 256},
            "model": {"cpu_moe_layers": [0, 1], "load_mode": "none"},
            "params": {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0},
        },
    ),
    "an-older-guide": (
        r"--model {moe} --ctx-size 4096 --n-gpu-layers 999 -fa -ot '.ffn_.*_exps.=CPU' -ot 'blk\.1\.attn=CUDA0'"
        " --mlock --seed 3407 --prio 2 --repeat-penalty 1.05 --cont-batching --jinja",
        {
            "context": {"n_ctx": 4096, "flash_attn_type": "on"},
            "model": {"tensor_overrides": [".ffn_.*_exps.=CPU", r"blk\.1\.attn=CPU"], "load_mode": LOCKED},
            "params": {"seed": 3407, "repeat_penalty": 1.05},
        },
    ),
    "long-context-with-yarn": (
        "-m {llama} -c 16384 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 4096 --rope-freq-base 1000000"
        " --flash-attn auto --cache-type-k q4_0 --cache-type-v q4_0 --no-context-shift --presence-penalty 1.5",
        {
            "context": {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 4096}
            | {"rope_freq_base": 1e6, "type_v": "q4_0", "flash_attn_type": "on"},
            "params": {"presence_penalty": 1.5},
        },
    ),
    "two-cards": (
        "-m {moe} -c 8192 -ngl all --split-mode row --tensor-split 3,1 --main-gpu 1 --device CUDA0,CUDA1 --cpu-moe"
        " --moe-cache-mib 512 --no-op-offload --fit off --parallel 2 --metrics --no-webui",
        {
            "context": {"n_ctx": 8192, "n_seq_max": 2, "kv_unified": False, "op_offload": False},
            "model": {"devices": [], "cpu_moe_layers": [0, 1, 2, 3]},
        },
    ),
    "a-numa-server": (
        "-m {qwen35} --ctx_size=2048 --threads 1 --threads_batch=2 --numa distribute --load-mode mmap -sm none -nkvo"
        " --no-warmup --log-timestamps --spec-type none",
        {
            "context": {"n_ctx": 2048, "n_threads": 1, "n_threads_batch": 2, "offload_kqv": False},
            "model": {"numa": "distribute", "load_mode": "mmap", "load_mtp": False},
            "speculation": {"drafters": []},
        },
    ),
    "a-draft-model": (
        "-m {qwen35} -md {llama} -c 2048 -ngl 99 -ngld 99 -ctkd q8_0 -ctvd q8_0 --spec-type draft-simple"
        " --spec-draft-n-max 6 --draft-p-min 0.7 -fa 1 --jinja",
        {
            "draft_context": {"type_k": "q8_0", "type_v": "q8_0", "n_ctx": 2048},
            "speculation": {"drafters": ["draft-simple"], "spec_draft_n_max": 6, "spec_draft_p_min": 0.7},
        },
    ),
    "mtp-on-a-mac": (
        "-m {qwen35} -c 4096 --spec-type draft-mtp --spec-draft-n-max 2 -np 1 -fa on --temp 1.0 --top-p 0.95"
        " --top-k 64 --no-mmproj --cache-reuse 256 --fit on --fit-target 2048 --fit-ctx 16384",
        {
            "context": {"n_rs_seq": 2},
            "speculation": {"drafters": ["draft-mtp"], "spec_draft_n_max": 2},
            "params": {"temperature": 1, "top_k": 64},
        },
    ),
    "ngram-for-an-agent": (
        "-m {qwen35} -a coder -c 4096 -np 3 -kvu --spec-type ngram-mod --spec-ngram-mod-n-match 12"
        " --spec-ngram-mod-n-min 4 --spec-ngram-mod-n-max 16 -fa off --jinja -lv 3 --ctx-checkpoints 8 -cram 256",
        {
            "context": {"n_seq_max": 3, "kv_unified": True, "n_rs_seq": 16, "flash_attn_type": "off"},
            "speculation": {"drafters": ["ngram-mod"], "spec_ngram_mod_n_match": 12, "spec_ngram_mod_n_min": 4},
        },
    ),
    "creative-writing": (
        "-m {gemma3} -c 2048 --swa-full --temp 1.1 --min-p 0.02 --xtc-probability 0.5 --xtc-threshold 0.15"
        " --dry-multiplier 0.8 --dry-allowed-length 3 --repeat-last-n 256 --frequency-penalty 0.1 --mirostat 0 -n 64"
        " --samplers 'min_p;temperature;dry;xtc' --dynatemp-range 0.3 --dry-sequence-breaker , --jinja",
        {
            "context": {"swa_full": True},
            "params": {"xtc_probability": 0.5, "xtc_threshold": 0.15, "dry_multiplier": 0.8, "dry_allowed_length": 3}
            | {"repeat_last_n": 256, "frequency_penalty": 0.1, "n_predict": 64, "dynatemp_range": 0.3}
            | {"samplers": ["min_p", "temperature", "dry", "xtc"], "dry_sequence_breakers": [","]},
        },
    ),
    "images-and-adapters": (
        "-m {qwen35} --mmproj {mmproj-qwen} --no-mmproj-offload --image-max-tokens 64 --lora {sql}"
        " --lora-scaled {sql}:0.5 -c 2048 -ngl 99 --jinja",
        {"props": {"modalities": {"vision": True, "video": False, "audio": False}}, "adapters": {0: 1, 1: 0.5}},
    ),
    "a-container-set-by-env-vars": (
        "LLAMA_ARG_MODEL={moe} LLAMA_ARG_CTX_SIZE=3072 LLAMA_ARG_N_PARALLEL=3 LLAMA_ARG_N_GPU_LAYERS=99"
        " LLAMA_ARG_FLASH_ATTN=1 LLAMA_ARG_NO_MMAP=1 LLAMA_ARG_JINJA=1 LLAMA_ARG_ENDPOINT_METRICS=1"
        " LLAMA_ARG_UBATCH=128 LLAMA_ARG_N_CPU_MOE=1 LLAMA_ARG_TOP_K=10 LLAMA_N_RS_SEQ=5",
        {
            "context": {"n_ctx": 3072, "n_seq_max": 3, "n_ubatch": 128, "n_rs_seq": 5, "flash_attn_type": "on"},
            "model": {"load_mode": "none", "cpu_moe_layers": [0]},
            "params": {"top_k": 10},
        },
    ),
}
PRESETS = {
    "ollama": ("-m {llama}", "lookup", {"context": {"n_seq_max": 4}}),
    "cpu": ("-m {llama}", "lookup", {"context": {"n_seq_max": 4, "flash_attn_type": "on"}}),
    "qwen35-mtp": (
        "-m {qwen35} -c 2048",
        "draft-mtp",
        {"context": {"n_rs_seq": 3}, "model": {"load_mtp": True}},
    ),
    "gemma4-assistant": (
        "-m {gemma4} -md {gemma4-assistant} -c 2048",
        "draft-mtp",
        {"draft_context": {"n_ctx": 2048}, "speculation": {"spec_draft_n_max": 3}},
    ),
    "draft-model": (
        "-m {gemma3} -md {llama} -c 2048",
        "draft-simple",
        {"draft_context": {"n_ctx": 2048}, "speculation": {"spec_draft_n_max": 8}},
    ),
    "hybrid-moe-8gb": (
        "-m {moe}",
        "ngram-mod",
        {
            "context": {"n_rs_seq": 7, "n_seq_max": 1, "n_ctx": 168192, "type_k": "q8_0", "type_v": "q8_0"},
            "model": {"cpu_moe_layers": [0, 1, 2, 3]},
            "speculation": {"drafters": ["ngram-mod"], "spec_ngram_mod_n_match": 24}
            | {"spec_ngram_mod_n_min": 7, "spec_ngram_mod_n_max": 7},
            "environment": {"GGML_OP_OFFLOAD_MIN_BATCH": "8"},
        },
    ),
}


@pytest.fixture(scope="module")
def paths(models, tmp_path_factory):
    moe = write_tiny(tmp_path_factory.mktemp("moe") / "moe.gguf", models / "qwen35.gguf")
    lora = adapter(moe.with_name("sql.gguf"), "qwen35", 3, 3)
    return {path.stem: shlex.quote(str(path)) for path in [*models.glob("*.gguf"), moe, lora]}


def assert_holds(found, expected):
    assert {part: {name: found[part][name] for name in names} for part, names in expected.items()} == expected


def check(line, expected):
    words = shlex.split(line)
    env = dict(word.split("=", 1) for word in words if word.startswith("LLAMA_"))
    # The fixed policy takes no timings, which two threads on a busy machine would drag out.
    with process("--spec-policy", "fixed", *words[len(env) :], env=env) as server:
        props = server.http.get("/props").json()
        reply = server.http.post("/v1/completions", json={"prompt": "hello", "max_tokens": 2, "ignore_eos": True})
        scales, log = [each["scale"] for each in server.http.get("/lora-adapters").json()], server.log
    params = props["default_generation_settings"]["params"]
    assert_holds({**props["engine"], "params": params, "props": props, "adapters": scales}, expected)
    assert reply.is_success, log
    assert reply.json()["usage"]["completion_tokens"] == 2
    return log


@pytest.mark.parametrize("name", LINES)
def test_a_llama_server_line_starts_and_takes_effect(paths, name):
    line, expected = LINES[name]
    log = check(line.format_map(paths), expected)
    assert log.count("Accepted, with no effect here") == 1
    assert "Devices: " in log
    assert "Memory on CPU: " in log


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_starts_and_takes_effect(paths, name):
    line, drafter, expected = PRESETS[name]
    argv = shlex.split(f"--config {name} -t 1 {line.format_map(paths)}")
    with mock.patch.dict(os.environ), Engine.load(parse(ServerSettings, argv, prog="", description="")[0]) as engine:
        assert_holds(engine.description, expected)
        assert len(complete(engine, random_prompt(8), 8)) == 8
        assert drafter in engine.description["speculation"]["drafters"]


def test_llama_cpp_itself_reads_a_config_files_variables(paths, tmp_path):
    (tmp_path / "my.env").write_text("GGML_SCHED_DEBUG=1\n")
    assert "## SPLIT #0" in check(f"-m {paths['llama']} -c 256 -v --config {tmp_path / 'my.env'}", {})
