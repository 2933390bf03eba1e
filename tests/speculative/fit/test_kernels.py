"""Whose kernels a plan takes, and what it tells the user. Nothing here loads a model."""

from dataclasses import replace

import pytest

from speculative import LoadError
from speculative.fit.report import plan_lines
from speculative.llama.params import model_values
from tests.speculative.fit.test_planner import DENSE, machine, plan_for

SETS = {"instruction_sets": ("avx2", "avx512")}


@pytest.mark.parametrize(
    ("on", "settings", "line"),
    [
        (machine(**SETS), {}, "avx512 (Forerun's, the fastest that this CPU has)"),
        (machine(**SETS), {"cpu_kernels": "avx2"}, "avx2 (Forerun's, as set)"),
        (machine(**SETS), {"cpu_kernels": "ggml"}, "ggml (as set)"),
        (machine(**SETS), {"repack": False}, "ggml (--no-repack)"),
        (machine(why_no_kernels="this CPU lacks AVX2"), {}, "ggml (Forerun's cannot run: this CPU lacks AVX2)"),
        (machine(ram_gib=4, **SETS), {}, "ggml (4540 MiB of weights may have to be paged from their file)"),
    ],
)
def test_the_plan_says_whose_kernels_run_and_why(on, settings, line):
    plan = plan_for(DENSE, on, ctx_size=1024, **settings)
    assert f"CPU kernels: {line}" in plan_lines(plan)
    assert plan.sizes.flash_attn == ("on" if plan.kernels.ours else "off")


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    with pytest.raises(LoadError, match="avx512-vnni cannot run: this CPU can run avx2, avx512"):
        plan_for(DENSE, machine(**SETS), cpu_kernels="avx512-vnni")


def test_weights_that_fitting_or_a_draft_model_puts_in_ram_count_for_paging():
    assert plan_for(DENSE, machine(8, ram_gib=3, **SETS), ctx_size=1024).kernels.ours
    assert not plan_for(DENSE, machine(2, ram_gib=3, **SETS), ctx_size=1024).kernels.ours
    assert plan_for(DENSE, machine(ram_gib=8, **SETS), ctx_size=1024).kernels.ours
    assert not plan_for(DENSE, machine(ram_gib=8, **SETS), DENSE, ctx_size=1024).kernels.ours


def test_weights_that_must_be_paged_are_not_repacked_and_keep_their_room():
    paged, packed = (plan_for(DENSE, machine(ram_gib=ram, **SETS), ctx_size=1024) for ram in (4, 64))

    assert [model_values(plan, plan.target)["use_extra_bufts"] for plan in (paged, packed)] == [False, True]
    assert paged.spare_ram <= paged.machine.free // 4
    assert packed.spare_ram == packed.machine.free - packed.ram.total


def test_the_scratch_of_each_thread_of_our_attention_is_counted():
    few, many = (plan_for(DENSE, machine(ram_gib=256, **SETS), ctx_size=131072, threads=count) for count in (2, 64))

    assert many.usage["CPU"].total - few.usage["CPU"].total > 62 * 2**20


def test_sparse_attention_gets_a_cache_for_each_slot():
    plan = plan_for(replace(DENSE, architecture="minimax-m3"), machine(**SETS))

    assert not plan.sizes.unified
