"""Plans for made-up machines. Nothing here loads a model."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from speculative import EmbedderSettings, EngineSettings, LoadError
from speculative.fit.machine import HOST, MIB, Device, Machine
from speculative.fit.planner import attempts, crowded_devices, make_plan
from speculative.fit.report import cuts, describe_plan, plan_lines, plan_warnings
from speculative.fit.shape import Header, Layer, shape_of
from tests.support.moe import large_header

GIB = 1024 * MIB
MOE = shape_of(large_header())


def dense_shape(layers=32, layer_mib=120, context=131072):
    keys = {"block_count": layers, "context_length": context, "embedding_length": 4096, "feed_forward_length": 14336}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    tensors = {f"blk.{layer}.ffn_up.weight": layer_mib * MIB for layer in range(layers)}
    tensors |= {"token_embd.weight": 300 * MIB, "output.weight": 400 * MIB}
    metadata = {"general.architecture": "llama", **{f"llama.{key}": value for key, value in keys.items()}}
    return shape_of(Header(metadata, tensors, 128256))


DENSE = dense_shape()
WITH_HEAD = replace(
    MOE,
    layers=(*MOE.layers, Layer(512, 512, 16)),
    n_head_layers=1,
    tensors={**MOE.tensors, "blk.40.nextn.eh_proj.weight": 500 * MIB},
)


def machine(*cards_gib, ram_gib=64, **others):
    devices = [
        Device(f"CUDA{n}", "a card", int(gib * GIB), int(gib * GIB), f"CUDA{n}") for n, gib in enumerate(cards_gib)
    ]
    return Machine(8, int(ram_gib * GIB), int(ram_gib * GIB), tuple(devices), **others)


def plan_for(shape, on, draft=None, **settings):
    return make_plan(EngineSettings(**settings), on, shape, draft)


def test_the_35b_model_has_502_mib_of_recurrent_state_at_depth_seven():
    plan = plan_for(MOE, machine(), n_rs_seq=7, parallel=1, ctx_size=4096)
    memory = describe_plan(plan)["memory_mib"]
    assert (memory["recurrent"], memory["each_further_snapshot"]) == (502.5, 62.81)
    assert "recurrent 502.5" in plan_lines(plan)[-1]


@pytest.mark.parametrize("ctx_size", [None, 32768, 131072])
def test_an_8_gb_card_keeps_attention_and_as_many_experts_as_fit(ctx_size):
    plan = plan_for(MOE, machine(8), ctx_size=ctx_size)
    places = plan.target.placement.tensor_places(MOE)
    assert all("_exps" in name for name, place in places.items() if place == HOST and name != "token_embd.weight")
    assert plan.usage[HOST].kv == plan.usage[HOST].recurrent == 0
    one_layer_of_experts = sum(size for name, size in MOE.tensors.items() if "blk.0." in name and "_exps" in name)
    assert 7 * GIB - one_layer_of_experts < plan.usage["CUDA0"].total <= 7 * GIB
    assert not plan_warnings(plan)


def test_what_fits_is_left_alone():
    plan = plan_for(MOE, machine(80))
    assert (plan.sizes.n_ctx, plan.target.placement.n_gpu_layers, cuts(plan)) == (262144, 41, [])


def test_the_context_is_cut_before_anything_moves():
    plan = plan_for(MOE, machine(26))
    assert 4096 < plan.sizes.n_ctx < 262144
    assert [cut.split()[:3] for cut in cuts(plan)] == [["cut", "the", "context"]]
    assert crowded_devices(replace(plan, sizes=replace(plan.sizes, n_ctx_seq=plan.sizes.n_ctx_seq + 256)))


def test_layers_move_last():
    plan = plan_for(MOE, machine(2.5))
    assert 0 < plan.target.placement.n_gpu_layers < 41
    assert len(plan.target.placement.cpu_experts) == 40
    assert plan.sizes.n_rs_seq == 0


def test_fit_ctx_is_the_floor_and_fit_target_the_margin():
    plan = plan_for(DENSE, machine(6), fit_ctx=16384, fit_target="2048")
    assert 16384 <= plan.sizes.n_ctx < 20000
    assert 3.5 * GIB < plan.usage["CUDA0"].total <= 4 * GIB


def test_each_card_gives_up_its_own_experts():
    plan = plan_for(MOE, machine(8, 12), ctx_size=32768, fit_target="512,2048")
    assert 7 * GIB < plan.usage["CUDA0"].total <= 7.5 * GIB
    assert 9.5 * GIB < plan.usage["CUDA1"].total <= 10 * GIB
    assert plan.target.placement.n_gpu_layers == 41


@pytest.mark.parametrize("settings", [{"fit": "off"}, {"ctx_size": 262144, "n_gpu_layers": 99, "n_cpu_moe": 0}])
def test_what_the_user_fixed_stays_even_if_it_seems_too_large(settings):
    plan = plan_for(MOE, machine(8), **settings)
    assert (plan.sizes.n_ctx, plan.target.placement.n_gpu_layers) == (262144, 41)
    assert not plan.target.placement.overrides
    assert "more memory than is free on CUDA0" in plan_warnings(plan)[0]


def test_a_tightly_tuned_line_gives_up_our_extras_and_nothing_of_its_own():
    line = {"ctx_size": 32768, "n_gpu_layers": 99}
    bare = plan_for(WITH_HEAD, machine(80), spec_type="none", **line).usage["CUDA0"].total
    plan = plan_for(WITH_HEAD, machine((bare + 600 * MIB) / GIB), **line)
    assert not plan.target.placement.overrides
    assert plan.usage["CUDA0"].total == bare
    assert cuts(plan) == [
        "cut the snapshots from 3 to 0",
        "left out the model's MTP head",
        "kept rollback checkpoints in RAM",
    ]


def test_all_layers_on_a_small_card_move_experts_and_keep_the_extras():
    plan = plan_for(WITH_HEAD, machine(8), n_gpu_layers=99, ctx_size=32768)
    assert (plan.sizes.n_rs_seq, plan.target.runs_head, crowded_devices(plan)) == (3, True, [])


def test_drafters_count():
    alone, drafted = (plan_for(DENSE, machine(12), draft) for draft in (None, dense_shape(8, 50)))
    assert drafted.usage["CUDA0"].drafters > 800 * MIB
    assert drafted.sizes.n_ctx < alone.sizes.n_ctx
    assert plan_for(WITH_HEAD, machine(80)).usage["CUDA0"].drafters >= 262144 * 1024 * 2


def test_the_default_context_is_cut_to_fit_ram():
    plan = plan_for(DENSE, machine(ram_gib=12))
    assert 32768 < plan.sizes.n_ctx < 65536
    assert any("cut the context from 131072" in line for line in plan_lines(plan))


def test_weights_beyond_ram_still_start():
    assert plan_for(MOE, machine(ram_gib=8)).sizes.n_ctx == 4096
    assert plan_for(MOE, machine(16, ram_gib=8), cpu_moe=True).sizes.n_ctx == 262144


def test_a_context_beyond_ram_is_refused_before_the_system_kills_us():
    with pytest.raises(LoadError, match=r"1048576 tokens .* needs 131072 MiB of RAM"):
        plan_for(DENSE, machine(), ctx_size=1 << 20)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (8192, 4, True)),
        ({"parallel": 2}, (8192, 2, False)),
        ({"parallel": 3, "ctx_size": 6000}, (2048, 3, False)),
        ({"parallel": 2, "ctx_size": 6000, "kv_unified": True}, (6144, 2, True)),
        ({"rope_scaling": "yarn", "rope_scale": 4}, (32768, 4, True)),
    ],
)
def test_slots_share_the_context_as_in_llama_server(settings, expected):
    sizes = plan_for(dense_shape(context=8192), machine(), **settings).sizes
    assert (sizes.n_ctx_seq, sizes.n_seq, sizes.unified) == expected


@pytest.mark.parametrize(
    ("settings", "depth"),
    [
        ({}, 3),
        ({"parallel": 1}, 12),
        ({"parallel": 1, "rs_budget": 130}, 2),
        ({"parallel": 1, "spec_type": "ngram-mod", "spec_ngram_mod_n_max": 7}, 7),
        ({"parallel": 1, "ubatch_size": 8}, 6),
        ({"spec_type": "none"}, 0),
        ({"n_rs_seq": 15, "rs_budget": 0}, 15),
    ],
)
def test_automatic_snapshots_are_the_most_that_is_useful_within_the_budget(settings, depth):
    assert plan_for(MOE, machine(), ctx_size=4096, **settings).sizes.n_rs_seq == depth


def test_a_depth_that_cannot_fit_is_refused_with_the_depth_that_can():
    line = {"ctx_size": 4096, "n_gpu_layers": "all", "cpu_moe": True}
    with pytest.raises(LoadError, match=r"LLAMA_N_RS_SEQ=63 .* CUDA0: .* 251\.2 MiB .* at most 21 fit"):
        plan_for(MOE, machine(8), n_rs_seq=63, **line)
    assert not plan_warnings(plan_for(MOE, machine(8), n_rs_seq=21, **line))
    with pytest.raises(LoadError, match=r"LLAMA_N_RS_SEQ=400 .* CPU"):
        plan_for(MOE, machine(), n_rs_seq=400)


@pytest.mark.parametrize(
    ("on", "settings", "choice"),
    [
        (machine(), {"ctx_size": 8192}, "off"),
        (machine(), {"ctx_size": 8192, "cache_type_k": "q8_0"}, "off"),
        (machine(), {"ctx_size": 8192, "cache_type_v": "q8_0"}, "on"),
        (machine(), {"ctx_size": 8192, "flash_attn": "on"}, "on"),
        (machine(), {"ubatch_size": 512}, "on"),
        (machine(24), {"ctx_size": 8192}, "auto"),
        (machine(24), {"ctx_size": 8192, "n_gpu_layers": 0}, "off"),
        # Fitting cuts these to a short context, and to no layers. The choice must not flip with free memory.
        (machine(ram_gib=5), {"ubatch_size": 512}, "on"),
        (machine(0.5), {"ctx_size": 8192}, "auto"),
    ],
)
def test_flash_attention_follows_a_fixed_rule(on, settings, choice):
    plan = plan_for(DENSE, on, **settings)
    assert plan.sizes.flash_attn == choice
    assert any(line.startswith(f"Flash attention: {choice} (") for line in plan_lines(plan))


@pytest.mark.parametrize(
    ("ctx_size", "expected"),
    [(32768, ("off", 512)), (65536, ("off", 256)), (131072, ("off", 128)), (140000, ("on", 512))],
)
def test_a_long_context_on_a_cpu_gives_up_micro_batch_before_it_takes_flash_attention(ctx_size, expected):
    sizes = plan_for(DENSE, machine(), ctx_size=ctx_size).sizes
    assert (sizes.flash_attn, sizes.n_ubatch) == expected


@pytest.mark.parametrize(
    ("on", "quantised", "settings", "types"),
    [
        (machine(bf16=True), True, {}, ("bf16", "bf16")),
        (machine(bf16=True), True, {"cache_type_k": "f16"}, ("f16", "f16")),
        (machine(bf16=True), True, {"cache_type_k": "q8_0"}, ("q8_0", "f16")),
        (machine(bf16=True), True, {"flash_attn": "on"}, ("f16", "f16")),
        (machine(bf16=True), False, {}, ("f16", "f16")),
        (machine(24, bf16=True), True, {"flash_attn": "off"}, ("f16", "f16")),
        (machine(), True, {}, ("f16", "f16")),
    ],
)
def test_the_kv_cache_is_bf16_only_where_that_is_faster_and_loses_nothing(on, quantised, settings, types):
    plan = plan_for(replace(DENSE, mostly_quantised=quantised), on, ctx_size=8192, **settings)
    assert (plan.sizes.type_k, plan.sizes.type_v) == types
    assert any(line.startswith("KV cache: {} keys, {} values".format(*types)) for line in plan_lines(plan))


def test_a_draft_models_cache_follows_its_own_weights():
    plan = plan_for(DENSE, machine(bf16=True), replace(DENSE, mostly_quantised=True), ctx_size=8192)
    assert (plan.sizes.type_k, plan.draft_sizes.type_k) == ("f16", "bf16")


def test_the_users_overrides_come_first():
    plan = plan_for(MOE, machine(24, 24), override_tensor=r"blk\.1\.ffn_up=cuda1", n_cpu_moe=2, tensor_split="1,0")
    places = plan.target.placement.tensor_places(MOE)
    assert [places[f"blk.{layer}.ffn_up_exps.weight"] for layer in (0, 1, 2, 10)] == [HOST, "CUDA1", "CUDA0", "CUDA0"]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["CUDA0", "CUDA1"]),
        ({"device": "CUDA1,CUDA0"}, ["CUDA1", "CUDA0"]),
        ({"device": "none"}, []),
        ({"split_mode": "none", "main_gpu": 1}, ["CUDA1"]),
    ],
)
def test_devices_are_chosen_by_name_or_index(settings, names):
    assert [device.name for device in plan_for(DENSE, machine(8, 8), **settings).devices] == names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "CUDA7"}, "no device CUDA7: this machine has CUDA0, CUDA1"),
        ({"override_tensor": "exps=Vulkan0"}, "no device Vulkan0"),
        ({"override_tensor": "exps=CUDA1", "device": "CUDA0"}, "devices in use are CUDA0"),
        ({"split_mode": "none", "main_gpu": 2}, "--main-gpu 2 does not exist"),
        ({"flash_attn": "off", "cache_type_v": "q4_0"}, "needs flash attention"),
        ({"n_rs_seq": 7, "ubatch_size": 8}, "micro-batch of at least 9, not 8"),
        ({"n_rs_seq": 7, "batch_size": 8}, "micro-batch of at least 9, not 8"),
        ({"parallel": 8, "batch_size": 4}, "8 slots need a --batch-size of at least 8"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(LoadError, match=message):
        plan_for(MOE, machine(8, 8), **settings)


@pytest.mark.parametrize(
    ("driver", "settings", "warned"),
    [
        (False, {}, False),
        (False, {"n_gpu_layers": 99}, True),
        (False, {"device": "CUDA0"}, True),
        (True, {}, True),
        (True, {"n_gpu_layers": 0}, False),
        (True, {"device": "none"}, False),
    ],
)
def test_a_cpu_build_warns_whoever_expects_a_gpu(driver, settings, warned):
    warnings = plan_warnings(plan_for(DENSE, machine(nvidia_driver=driver), **settings))
    assert ["make install BACKEND=cuda" in warning for warning in warnings] == [True] * warned


def test_each_further_attempt_is_smaller():
    sizes = [plan.usage["CUDA0"].total for plan in attempts(plan_for(MOE, machine(8)))]
    assert len(sizes) > 3
    assert sizes == sorted(set(sizes), reverse=True)
    assert len(list(attempts(plan_for(MOE, machine(8), fit="off")))) == 1


@hypothesis_settings(max_examples=25)
@given(
    st.sampled_from([MOE, DENSE, WITH_HEAD]),
    st.lists(st.floats(0, 30), min_size=1, max_size=3),
    st.sampled_from([0, 8192, 65536]),
    st.sampled_from([-1, 1, 3]),
)
def test_an_automatic_plan_leaves_the_margin_on_any_cards(shape, cards, ctx_size, parallel):
    plan = plan_for(shape, machine(*cards), ctx_size=ctx_size, parallel=parallel, op_offload=False)
    for device in plan.devices:
        assert plan.usage[device.name].total <= max(0, device.free - GIB)
    loaded = sum(usage.weights for usage in plan.usage.values())
    assert loaded == sum(size for name, size in shape.tensors.items() if plan.target.runs_head or "nextn" not in name)


def test_adapters_and_a_context_for_embeddings_take_their_room_from_the_context():
    adapter = Header({}, {"blk.0.ffn_up.weight.lora_a": 300 * MIB, "token_embd.weight.lora_b": 7 * MIB}, 0)
    plain = make_plan(EngineSettings(), machine(12), DENSE)
    adapted = make_plan(EngineSettings(), machine(12), DENSE, adapters=[adapter])
    assert (adapted.usage["CUDA0"].adapters, adapted.usage[HOST].adapters) == (300 * MIB, 7 * MIB)
    embedding = make_plan(EmbedderSettings(embeddings=True, pooling="last"), machine(12), DENSE)
    # The keys and values of 8,192 tokens take 1 GiB.
    assert GIB < embedding.usage["CUDA0"].embedding < 1.25 * GIB
    assert embedding.sizes.n_ctx < adapted.sizes.n_ctx < plain.sizes.n_ctx
    assert not crowded_devices(adapted) and not crowded_devices(embedding)


SMALL = dense_shape(layers=4, layer_mib=20, context=8192)


@pytest.mark.parametrize(("cards", "cells"), [((), 4 * 512), ((80,), 4 * 2048)])
def test_a_small_model_has_a_window_for_each_slot_however_long_the_context(cards, cells):
    plan = plan_for(DENSE, machine(*cards), SMALL)
    assert (plan.sizes.n_ctx, plan.draft_sizes.n_ctx) == (131072, cells)


@pytest.mark.parametrize("gib", [4, 6, 9.5])
def test_an_optional_small_model_takes_no_room_on_a_full_card(gib):
    alone, plan = plan_for(DENSE, machine(gib)), plan_for(DENSE, machine(gib), SMALL, spec_draft_optional=True)
    assert plan.usage["CUDA0"] == alone.usage["CUDA0"]
    assert "moved the draft model to the CPU" in cuts(plan)


def test_an_optional_small_model_is_left_out_where_ram_has_no_room_for_it():
    on = machine(ram_gib=6)
    plan = plan_for(DENSE, on, SMALL, spec_draft_optional=True)
    assert (plan.draft, plan.sizes) == (None, plan_for(DENSE, on).sizes)
    assert "left out the draft model" in cuts(plan)
    assert not plan_warnings(plan)
    assert plan_for(DENSE, on, SMALL).draft
    assert plan_for(DENSE, machine(ram_gib=8), SMALL, spec_draft_optional=True).draft


def mac(gib):
    """With 3 GiB wired, and Metal's usual limit."""
    metal = Device("MTL0", "Apple", gib * GIB * 3 // 4, gib * GIB * 3 // 4, "MTL0", shares_ram=True)
    return Machine(8, gib * GIB * 5 // 6 - 3 * GIB, 2 * gib * GIB, (metal,))


def test_no_weight_leaves_a_device_that_shares_ram_unless_its_own_limit_binds():
    roomy, crowded = plan_for(MOE, mac(36)), plan_for(MOE, replace(mac(36), free=21 * GIB))

    assert roomy.target.placement == crowded.target.placement == (roomy.asked or roomy).target.placement
    assert roomy.sizes.n_ctx_seq > 131_072 > crowded.sizes.n_ctx_seq
    assert plan_for(MOE, mac(24)).target.placement.cpu_experts


def test_shared_and_mapped_weights_are_in_the_account_of_ram():
    shared, mapped = plan_for(MOE, mac(48)), plan_for(MOE, machine(8, ram_gib=30))

    assert shared.ram.total > sum(MOE.tensors.values()) > 20 * shared.usage[HOST].total
    assert mapped.ram.weights > 14 * GIB
    assert [plan.spare_ram + plan.ram.total for plan in (shared, mapped)] == [shared.machine.free, 30 * GIB]


def test_a_context_ends_with_the_models_table_of_positions():
    shape = replace(DENSE, n_ctx_train=1024, tensors={**DENSE.tensors, "position_embd.weight": MIB})

    assert plan_for(shape, machine(), ctx_size=8192).sizes.n_ctx_seq == 1024
