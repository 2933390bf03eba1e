"""From settings and files to an engine, through the real llama.cpp."""

import shutil
import subprocess
import sys

import gguf
import pytest
from pydantic import ValidationError

from speculative import Engine, EngineSettings, LoadError
from speculative.llama.header import read_header, read_shape
from tests.support.engines import complete, load, random_prompt
from tests.support.moe import write_tiny
from tests.support.servers import ROOT


def test_the_library_reads_its_own_env_vars_and_an_argument_beats_them(models, monkeypatch):
    variables = {"LLAMA_ARG_MODEL": models / "qwen35.gguf", "LLAMA_N_RS_SEQ": '"5"', "LLAMA_ARG_N_PARALLEL": " 2\r"}
    for name, value in (variables | {"LLAMA_ARG_THREADS": 1, "LLAMA_ARG_CTX_SIZE": ""}).items():
        monkeypatch.setenv(name, str(value))
    with Engine.load() as engine:
        assert (engine.traits.n_rs_seq, engine.traits.n_seq, engine.traits.n_ctx_seq) == (5, 2, 8192)
    assert EngineSettings(n_rs_seq=0).n_rs_seq == 0


@pytest.mark.parametrize("value", ["-1", "seven", "1.5", "²"])
def test_a_depth_must_be_a_whole_number_or_auto(monkeypatch, value):
    monkeypatch.setenv("LLAMA_N_RS_SEQ", value)
    with pytest.raises(ValidationError, match="expected auto or a whole number from 0 up"):
        EngineSettings()


@pytest.mark.parametrize(("name", "reason"), [("mamba2", "by checkpoints only"), ("gemma3", "no recurrent state")])
def test_a_depth_that_the_architecture_ignores_gets_a_warning(models, caplog, name, reason):
    with load(models / f"{name}.gguf", n_rs_seq=7, ubatch_size=8) as engine:
        assert engine.traits.n_rs_seq == 0
    assert ["LLAMA_N_RS_SEQ=7 is ignored" in line and reason in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("settings", "logged"),
    [
        ({"mmap": False}, "load_mode = none"),
        ({"mlock": True, "cpu_kernels": "ggml"}, "load_mode = mmap+mlock"),
        ({"mmap": False, "mlock": True}, "load_mode = mlock"),
        ({"load_mode": "dio"}, "load_mode = dio"),
        ({"flash_attn": "on", "cpu_kernels": "ggml"}, "flash_attn = enabled"),
        ({"cpu_kernels": "ggml"}, "flash_attn = disabled"),
        ({}, "CPU_PANELS model buffer size"),
        ({"rope_freq_base": 5e5}, "freq_base = 500000.0"),
        ({"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 1000}, "n_ctx_train adjusted to 4000"),
        ({"n_cpu_moe": 2}, "tensor blk.1.ffn_up_exps.weight (0 MiB f32) buffer type overridden to CPU"),
        *(
            ({"cache_type_k": kind}, f"K ({kind})")
            for kind in ("f32", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
        ),
    ],
)
def test_llama_cpp_says_that_it_got_the_setting(moe, llama_log, settings, logged):
    load(moe, spec_type="none", **settings).close()
    assert logged in " ".join(llama_log.text.split())


def test_sampling_comes_from_the_settings_then_the_file_then_the_defaults(models, tmp_path):
    path = write_tiny(tmp_path / "moe.gguf", models / "qwen35.gguf", recommended={"temp": 0.5, "top_k": 20})
    # 40 is also the default, and must still beat the file.
    with load(path, top_k=40, logit_bias="65+2,66-inf") as engine:
        sampling = engine.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.5, 40, 0.95)
    assert sampling.logit_bias == {65: 2, 66: float("-inf")}


def test_the_header_tells_quantised_weights_from_floats(moe, smollm):
    assert (read_shape(smollm).mostly_quantised, read_shape(moe).mostly_quantised) == (True, False)


def test_a_split_model_is_planned_and_run_as_the_whole_one(models, moe, tmp_path):
    first = write_tiny(tmp_path / "split.gguf", models / "qwen35.gguf", tensors_per_file=30)
    assert read_header(first).tensors == read_header(moe).tensors
    with load(first) as split, load(moe) as whole:
        assert complete(split, random_prompt(20), 1) == complete(whole, random_prompt(20), 1)
    second = tmp_path / first.name.replace("00001-of", "00002-of")
    with pytest.raises(LoadError, match="give the file named NAME-00001-of-00003"):
        load(second)
    second.unlink()
    with pytest.raises(LoadError, match=f"{second.name} does not exist"):
        load(first)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"<html>Not found</html>",
        lambda data: data[:30],
        lambda data: data[:3000],
        lambda data: data[:-100],
        lambda data: data[:4] + b"\x09" + data[5:],
        lambda data: data[:8] + b"\xff" * 16 + data[24:],
        lambda data: data[:24] + b"\xff" * 7 + data[31:],
        lambda data: data.replace(b"blk.0.ssm_out", b"blk.x.ssm_out"),
        lambda data: data.replace(b"qwen35moe", b"qwen99moe"),
    ],
)
def test_a_damaged_file_is_one_line_that_names_it(moe, damage):
    moe.write_bytes(damage(moe.read_bytes()))
    with pytest.raises(LoadError, match=moe.name) as error:
        load(moe)
    assert "\n" not in str(error.value)


def test_a_gguf_that_is_no_language_model_is_refused(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(LoadError, match="not a language model"):
        load(tmp_path / "mmproj.gguf")


def test_the_identity_changes_with_what_a_state_depends_on_and_with_nothing_else(models, moe, tmp_path):
    def identity(path, **settings):
        with load(path, spec_policy="fixed", **settings) as engine:
            return engine.identity

    plain = identity(moe)
    moved = shutil.copy(moe, tmp_path / "moved.gguf")
    assert identity(moved, ctx_size=1024, n_rs_seq=1, spec_type="ngram-mod", temperature=0) == plain
    assert identity(moe, spec_draft_model=models / "llama.gguf") == plain
    others = [
        identity(write_tiny(tmp_path / "tuned.gguf", models / "qwen35.gguf", seed=1)),
        identity(moe, flash_attn="off"),
        identity(moe, cache_type_k="q8_0"),
        identity(moe, parallel=2),
        identity(moe, rope_freq_base=5e5),
        identity(models / "gemma4.gguf"),
        identity(models / "gemma4.gguf", spec_draft_model=models / "gemma4-assistant.gguf"),
    ]
    assert len({str(each) for each in [plain, *others]}) == 8


UNDER_A_LIMIT = """
import resource, sys, psutil
from speculative import LoadError
from tests.support.engines import complete, load

limit = psutil.Process().memory_info().vms + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
settings = {"rope_scaling": "yarn", "rope_scale": 8, "flash_attn": "off", "spec_type": "none"}
engine = load(sys.argv[1], ctx_size=None, **settings)
print(engine.traits.n_ctx, len(complete(engine, [65], 4)))
try:
    load(sys.argv[1], ctx_size=65536, **settings)
except LoadError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a limit on address space")
def test_a_failed_allocation_gets_a_smaller_plan_and_then_one_line(models):
    command = [sys.executable, "-c", UNDER_A_LIMIT, models / "qwen35.gguf"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    sizes, refusal = result.stdout.splitlines()
    n_ctx, tokens = map(int, sizes.split())
    assert 4096 <= n_ctx < 16384
    assert tokens == 4
    assert refusal.startswith("Out of memory, and no smaller plan is left")


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("llama", "qwen3.block_count", 1000, "LLAMA_MAX_LAYERS"),
        ("llama", "qwen3.rope.dimension_count", 2, "n_embd_head == n_rot"),
        ("llama", "qwen3.attention.key_length", 2**32 - 1, "key_length cannot be"),
        ("qwen35", "qwen35.nextn_predict_layers", 1000, "n_layer_nextn"),
        ("qwen35", "qwen35.ssm.inner_size", 3, "GGML_ASSERT"),
        ("qwen35", "qwen35.full_attention_interval", 0, "interval cannot be 0"),
        ("qwen35", "qwen35.rope.dimension_count", 0, "count cannot be 0"),
        ("qwen35", "qwen35.rope.dimension_count", 3, "count cannot be 3"),
        ("qwen35", "qwen35.rope.dimension_sections", 1000, "sections cannot be"),
        ("llama", "tokenizer.ggml.tokens", ord("a"), "token_to_id"),
    ],
)
def test_metadata_that_llama_cpp_would_abort_on_is_one_line_and_the_process_goes_on(
    models, tmp_path, name, key, value, cause
):
    path = shutil.copy(models / f"{name}.gguf", tmp_path / "damaged.gguf")
    field = gguf.GGUFReader(path, "r+").fields[key]
    field.parts[field.data[ord("b") if "tokens" in key else 0]][0] = value
    with pytest.raises(LoadError, match=rf"^[^\n]*damaged.gguf[^\n]*{cause}[^\n]*$"):
        load(path, spec_type="none")
    assert len(complete(load(models / "llama.gguf", spec_type="none"), random_prompt(8), 2)) == 2


def test_a_limit_on_drafts_that_no_pass_can_reach_is_reported(models, caplog):
    load(models / "llama.gguf", spec_type="none", spec_lookup_n_max=255, spec_ngram_mod_n_max=300)
    assert caplog.messages == ["--spec-ngram-mod-n-max is 300, but drafts end at 255 tokens: a pass can check no more."]
