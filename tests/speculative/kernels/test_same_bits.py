"""On our kernels, a row's logits depend on its tokens alone."""

import functools

import gguf
import numpy as np
import pytest

from server.models import pull
from speculative import SamplingParams, Work
from speculative.llama.header import read_shape
from speculative.llama.runtime import installed_kernels
from speculative.target import Span
from tests.support.drafters import Recorder, erratic_oracle, with_drafters
from tests.support.engines import begin, finish, load, random_prompt
from tests.support.models.layout import TINY
from tests.support.moe import write_tiny
from tests.support.operations import same_bits

pytestmark = pytest.mark.skipif(not installed_kernels().instruction_sets, reason="our kernels do not run on this CPU")

GENERATED = ("llama", "qwen35", "experts", "gemma3", "gemma4", "mamba2")
every_model = pytest.mark.parametrize("name", ["Q8_0", "Q4_K_M", *GENERATED])
TEXT = random_prompt(14, seed=1)


def prompt_of(name):
    """On a generated model it is longer than the window, whose cells then wrap around."""
    return random_prompt(600 if name in GENERATED else 45)


@pytest.fixture(scope="module")
def path_of(models, tmp_path_factory):
    @functools.cache
    def path(name):
        if name == "experts":
            return write_tiny(tmp_path_factory.mktemp("moe") / "experts.gguf", models / "qwen35.gguf")
        return models / f"{name}.gguf" if name in GENERATED else pull(f"HuggingFaceTB/SmolLM2-135M-Instruct:{name}")

    return path


def start(engine, sequence, prompt):
    decoder = Recorder(engine, len(TEXT), tokens=TEXT)
    return decoder.rows, engine.begin(sequence, prompt, decoder)


def logits(engine, prompt, max_rows=512):
    rows, _ = start(engine, sequence := engine.open(), prompt)
    finish(engine, sequence, max_rows=max_rows)
    return rows


@pytest.fixture(scope="module")
def plain(path_of):
    """Cold, alone, on one thread and with no drafts."""
    return functools.cache(lambda name: logits(with_drafters(path_of(name), parallel=1, n_rs_seq=0), prompt_of(name)))


@every_model
def test_drafts_threads_and_the_cut_of_the_prompt_change_no_bit(path_of, plain, name):
    prompt = prompt_of(name)
    engine = with_drafters(
        path_of(name), erratic_oracle([prompt + TEXT], 6, seed=3), threads=2, ubatch_size=32, n_rs_seq=3
    )

    assert same_bits(logits(engine, prompt, max_rows=37), plain(name))
    assert 0 < engine.totals.tokens.accepted["oracle"] < engine.totals.tokens.drafted["oracle"]


@every_model
@pytest.mark.parametrize("unified", [True, False])
def test_company_and_a_restored_state_change_no_bit(path_of, plain, name, unified):
    prompt = prompt_of(name)
    engine = with_drafters(path_of(name), parallel=3, kv_unified=unified, ctx_size=3072, ubatch_size=32)
    neighbour, first, second = (engine.open() for _ in range(3))
    begin(engine, neighbour, random_prompt(9, seed=2), 900, SamplingParams(ignore_eos=True))
    begin(engine, first, prompt[:-10], 1)
    while first.decoder:
        engine.step([Work(neighbour, 3), Work(first, 11)])
    engine.restore(second, engine.save(first))
    engine.release(first)

    rows, reused = start(engine, second, prompt)
    while second.decoder:
        engine.step([Work(neighbour, 3), Work(second, 11)])
    assert reused == len(prompt) - 10
    assert same_bits(rows, plain(name))


def test_a_quantised_cache_keeps_the_same_bits(smollm):
    engine = with_drafters(smollm, cache_type_k="q8_0", cache_type_v="q8_0")
    assert same_bits(logits(engine, prompt_of("Q8_0")), logits(engine, prompt_of("Q8_0"), max_rows=7))


def test_logits_that_a_drafter_does_not_want_are_skipped_for_that_pass_alone(smollm):
    context, rows = with_drafters(smollm)._target, []
    for unwanted in (range(0), range(1003, 40_005), range(0)):
        rows.append(context.evaluate([Span(0, 0, TEXT, 2)], None, unwanted)[0].logits.copy())
        context.trim(0, 0)

    assert same_bits(rows[2], rows[0])
    assert np.isneginf(rows[1][:, 1008:40_000]).all()
    assert same_bits(*(np.delete(each, range(1003, 40_005), 1) for each in rows[:2]))


@pytest.mark.parametrize("mode", ["none", "mlock", "dio", "mmap+mlock"])
def test_the_way_that_weights_are_loaded_changes_no_bit(path_of, plain, mode):
    engine = with_drafters(path_of("experts"), load_mode=mode, check_tensors=True)
    assert same_bits(logits(engine, prompt_of("experts")), plain("experts"))


def test_weights_that_are_left_unpacked_give_the_same_bits(path_of, plain):
    engine = with_drafters(path_of("experts"), cpu_kernels=installed_kernels().instruction_sets[-1], repack=False)
    assert same_bits(logits(engine, prompt_of("experts")), plain("experts"))


@pytest.mark.parametrize(
    ("name", "settings", "answer"),
    [
        *((name, {}, "yes") for name in GENERATED),
        ("llama", {"cache_type_k": "q8_0", "cache_type_v": "bf16"}, "yes"),
        ("llama", {"cpu_kernels": "ggml"}, "no (ggml's kernels round by the size of a pass)"),
        ("llama", {"flash_attn": "off"}, "no (flash attention is off)"),
        ("llama", {"cache_type_k": "q4_0", "flash_attn": "on"}, "no (ggml's kernels compute FLASH_ATTN_EXT of q4_0)"),
    ],
)
def test_the_same_bits_are_promised_only_after_all_has_run_on_our_kernels(path_of, caplog, name, settings, answer):
    with caplog.at_level("INFO"), load(path_of(name), **settings) as engine:
        assert f"Same bits with drafts, the cache and other requests: {answer}" in caplog.messages
        assert engine.facts.same_bits == engine.description["cpu_kernels"]["same_bits"] == (answer == "yes")


def test_an_adapter_of_a_type_that_ggml_multiplies_ends_the_promise(models, tmp_path):
    ternary = gguf.GGMLQuantizationType.TQ2_0
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 1.0}
    writer = gguf.GGUFWriter(tmp_path / "adapter.gguf", read_shape(models / "llama.gguf").architecture)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("blk.0.attn_v.weight.lora_a", np.zeros((256, TINY.embd), np.float32))
    up = gguf.quantize(np.ones((TINY.head_dim, 256), np.float32), ternary)
    writer.add_tensor("blk.0.attn_v.weight.lora_b", up, raw_dtype=ternary)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()

    with load(models / "llama.gguf", lora_scaled=f"{tmp_path / 'adapter.gguf'}:0") as engine:
        assert engine.description["plan"][-1].endswith("no (ggml's kernels compute MUL_MAT of tq2_0)")
