"""From a plan to llama.cpp's parameter structs, and back to words."""

import ctypes
import os
from typing import Any

import llama_cpp

from speculative.fit.machine import MIB
from speculative.fit.placement import expert_layers
from speculative.fit.plan import Part, Plan
from speculative.fit.usage import CACHE_TYPES
from speculative.llama.devices import buffer_handle, device_handle

# llama.cpp's enums, by the name of the struct's field.
_ENUMS: dict[str, dict[Any, int]] = {
    "split_mode": {"none": 0, "layer": 1, "row": 2, "tensor": 3},
    "load_mode": {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4},
    "lazy_mode": {"off": 0, "auto": 1, "on": 2},
    "flash_attn_type": {"auto": -1, "off": 0, "on": 1},
    "rope_scaling_type": {None: -1, "none": 0, "linear": 1, "yarn": 2},
    **{field: {name: ggml_id for name, (_, ggml_id) in CACHE_TYPES.items()} for field in ("type_k", "type_v")},
}
# For each type of an override: llama_model_kv_override_type, and the field that holds it.
_METADATA_FIELDS = {int: (0, "val_i64"), float: (1, "val_f64"), bool: (2, "val_bool"), str: (3, "val_str")}


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer", ctypes.c_void_p))


def model_values(plan: Plan, part: Part) -> dict[str, Any]:
    settings, placement = plan.settings, part.placement
    return {
        "n_gpu_layers": placement.n_gpu_layers,
        # The plan has already left only the main device, and with none at all llama.cpp refuses the other modes.
        "split_mode": settings.split_mode if len(placement.devices) > (part is not plan.target) else "layer",
        "main_gpu": settings.main_gpu if 0 < settings.main_gpu < len(placement.devices) else 0,
        "load_mode": plan.load_mode,
        "lazy_mode": settings.lazy_mode,
        "use_extra_bufts": settings.repack and not plan.kernels.paged,
        "no_host": settings.no_host,
        "check_tensors": settings.check_tensors,
        "load_mtp": part.runs_head,
    }


def context_values(plan: Plan, *, draft: Part | None = None) -> dict[str, Any]:
    """Of the target's context, or of the one in which a part drafts."""
    settings, small = plan.settings, plan.has_small_drafter and draft is plan.draft
    sizes = plan.draft_sizes if small else plan.follower_sizes if draft else plan.sizes
    threads = plan.draft_threads if draft else plan.threads
    values: dict[str, Any] = {
        "n_ctx": sizes.n_ctx,
        "n_seq_max": sizes.n_seq,
        "kv_unified": sizes.unified,
        "n_batch": sizes.n_batch,
        "n_ubatch": sizes.n_ubatch,
        "n_outputs_max": sizes.n_outputs,
        "n_rs_seq": sizes.n_rs_seq,
        "n_threads": threads[0],
        "n_threads_batch": threads[1],
        "flash_attn_type": sizes.flash_attn,
        "type_k": sizes.type_k,
        "type_v": sizes.type_v,
        "swa_full": sizes.swa_full,
        "offload_kqv": sizes.kv_offload,
        "op_offload": sizes.op_offload,
        # They stretch the target's context, and are not for a model of another family.
        **({} if small else rope_values(plan)),
    }
    if not draft and plan.target.placement.devices and expert_layers(plan.target.shape):
        values["moe_cache_size"] = settings.moe_cache_mib * MIB
        if settings.moe_cache_cpu_share is not None:
            values["moe_cache_cpu_share"] = settings.moe_cache_cpu_share
    return values


def rope_values(plan: Plan) -> dict[str, Any]:
    settings = plan.settings
    same_name = ("yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow")
    return {
        "rope_scaling_type": settings.rope_scaling,
        "rope_freq_base": settings.rope_freq_base,
        "rope_freq_scale": settings.frequency_scale,
        **{name: getattr(settings, name) for name in same_name},
    }


def model_params(plan: Plan, part: Part) -> llama_cpp.llama_model_params:
    params: Any = _filled(llama_cpp.llama_model_default_params(), model_values(plan, part))
    placement = part.placement
    overrides = [_Override(each.pattern.encode(), buffer_handle(each.device)) for each in placement.overrides]
    # Each array ends with a zeroed entry. llama.cpp keeps the pointers, so the struct must keep the arrays.
    params.arrays = {
        "devices": (ctypes.c_void_p * (len(placement.devices) + 1))(*map(device_handle, placement.devices)),
        "tensor_buft_overrides": (_Override * (len(overrides) + 1))(*overrides),
        "tensor_split": (ctypes.c_float * llama_cpp.llama_max_devices())(*placement.split),
    }
    params.overrides = plan.settings.metadata_overrides if part is plan.target else {}
    entries = [_metadata_entry(*each) for each in params.overrides.items()]
    params.arrays["kv_overrides"] = (llama_cpp.llama_model_kv_override * (len(entries) + 1))(*entries)
    kinds = dict(params._fields_)
    for name, array in params.arrays.items():
        setattr(params, name, ctypes.cast(array, kinds[name]))
    filled: llama_cpp.llama_model_params = params
    return filled


def maps_weights(params: llama_cpp.llama_model_params) -> bool:
    return params.load_mode not in (_ENUMS["load_mode"][mode] for mode in ("none", "mlock", "dio"))


def locks_weights(params: llama_cpp.llama_model_params) -> bool:
    return bool(params.load_mode == _ENUMS["load_mode"]["mlock"])


def _metadata_entry(key: str, value: int | float | bool | str) -> llama_cpp.llama_model_kv_override:
    tag, field = _METADATA_FIELDS[type(value)]
    entry = llama_cpp.llama_model_kv_override(tag, os.fsencode(key))
    setattr(entry.value, field, os.fsencode(value) if isinstance(value, str) else value)
    return entry


def context_params(plan: Plan, *, draft: Part | None = None) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    _filled(params, context_values(plan, draft=draft))
    return params


def _filled(params: Any, values: dict[str, Any]) -> Any:
    fields = dict(params._fields_)
    for name, value in values.items():
        # ctypes would take a name that is no field as a plain attribute, without a word.
        if name not in fields:
            raise AttributeError(f"llama-cpp-python's {type(params).__name__} has no field {name}")
        setattr(params, name, _ENUMS[name][value] if name in _ENUMS else value)
    return params
