"""A plan in words for the log, and as data for `/props`."""

from dataclasses import asdict
from typing import Any

from speculative.fit.choices import trained_context
from speculative.fit.machine import HOST, MIB
from speculative.fit.plan import Part, Plan
from speculative.fit.usage import Usage

_KINDS = {
    "weights": "weights",
    "kv": "KV cache",
    "recurrent": "recurrent",
    "checkpoints": "rollback checkpoints",
    "compute": "compute",
    "drafters": "drafters",
    "projector": "projector",
    "adapters": "adapters",
    "embedding": "embedding context",
    "scratch": "scratch",
}


def _mib(size: int) -> float:
    return round(size / MIB, 2)


def _free(plan: Plan) -> dict[str, int]:
    return {**{device.name: device.free for device in plan.devices}, HOST: plan.machine.free}


def _placement_in_words(part: Part) -> str:
    placement = part.placement
    words = f"{placement.n_gpu_layers} of {len(part.shape.layers) + 1} layers on devices"
    return words + (f", experts of {len(placement.cpu_experts)} on the CPU" if placement.cpu_experts else "")


def cuts(plan: Plan) -> list[str]:
    """What fitting changed."""
    asked = plan.asked or plan
    before, after = asked.target.placement, plan.target.placement
    context, depth = plan.sizes.n_ctx_seq, plan.sizes.n_rs_seq
    experts, layers = len(after.cpu_experts - before.cpu_experts), before.n_gpu_layers - after.n_gpu_layers
    changes = {
        f"cut the context from {asked.sizes.n_ctx_seq} to {context} (-c or --fit-ctx gives more)": (
            context < asked.sizes.n_ctx_seq
        ),
        f"moved the experts of {experts} layers to the CPU": experts,
        f"cut the snapshots from {asked.sizes.n_rs_seq} to {depth}": depth < asked.sizes.n_rs_seq,
        f"moved {layers} of {before.n_gpu_layers} layers to the CPU": layers,
        "left out the model's MTP head": plan.target.runs_head != asked.target.runs_head,
        "kept rollback checkpoints in RAM": plan.sizes.device_checkpoints != asked.sizes.device_checkpoints,
        "moved the draft model to the CPU": plan.draft and plan.draft != asked.draft,
        "left out the draft model": asked.draft and not plan.draft,
    }
    return [words for words, happened in changes.items() if happened]


def plan_lines(plan: Plan) -> list[str]:
    sizes = plan.sizes
    sharing = (
        f"{'shared by' if sizes.unified else 'for each of'} {sizes.n_seq} slots" if sizes.n_seq > 1 else "for one slot"
    )
    lines = [
        *_device_lines(plan),
        f"Context: {sizes.n_ctx_seq} tokens {sharing}"
        + ("" if plan.settings.ctx_size else f", of the model's {plan.target.shape.n_ctx_train}"),
        _kernel_line(plan),
        f"Flash attention: {sizes.flash_attn} ({plan.flash_attention_reason})",
        f"KV cache: {sizes.type_k} keys, {sizes.type_v} values"
        + (" (faster than f16 on this CPU)" if (plan.settings.cache_type_k, sizes.type_k) == ("auto", "bf16") else ""),
    ]
    if plan.target.shape.state_bytes and plan.target.shape.takes_snapshots:
        lines.append(f"Snapshots: {sizes.n_rs_seq}; each further one takes {plan.snapshot_bytes / MIB:.1f} MiB")
    return lines + _memory_lines(plan)


def embedder_lines(plan: Plan) -> list[str]:
    """Those that hold for a model that only embeds or ranks."""
    return [*_device_lines(plan), _kernel_line(plan), *_memory_lines(plan)]


def _device_lines(plan: Plan) -> list[str]:
    threads, batch_threads = plan.threads
    devices = [f"{device.name} ({device.description})" for device in plan.devices]
    return [
        f"Devices: {', '.join([*devices, f'CPU ({threads} threads, {batch_threads} for batches)'])}",
        *([f"Model: {_placement_in_words(plan.target)}"] if plan.devices else []),
        *([f"Draft model: {_placement_in_words(plan.draft)}"] if plan.devices and plan.draft else []),
    ]


def _kernel_line(plan: Plan) -> str:
    return f"CPU kernels: {plan.kernels.name} ({plan.kernels.reason})"


def _memory_lines(plan: Plan) -> list[str]:
    lines = [f"To fit memory: {cut}" for cut in cuts(plan)]
    for place, free in _free(plan).items():
        usage = plan.usage[place]
        parts = ", ".join(f"{_KINDS[kind]} {size / MIB:.1f}" for kind, size in asdict(usage).items() if size)
        lines.append(f"Memory on {place}: {usage.total / MIB:.1f} MiB ({parts or 'unused'}); {free // MIB} are free")
    return lines


def plan_warnings(plan: Plan) -> list[str]:
    settings, shape, warnings = plan.settings, plan.target.shape, []
    if not plan.machine.devices and settings.n_gpu_layers != 0 and "none" not in settings.device:
        asks = settings.n_gpu_layers != "auto" or settings.device
        if asks or plan.machine.nvidia_driver:
            cause = "-ngl or --device asks for a GPU" if asks else "This machine has an NVIDIA driver"
            warnings.append(
                f"{cause}, but this build of llama.cpp sees none, so everything runs on the CPU. "
                "Rebuild with `make install BACKEND=cuda` (or metal, or vulkan)."
            )
    if settings.n_rs_seq not in ("auto", 0) and not shape.takes_snapshots:
        why = "rolls back by checkpoints only" if shape.state_bytes else "has no recurrent state"
        warnings.append(f"LLAMA_N_RS_SEQ={settings.n_rs_seq} is ignored: {shape.architecture} {why}.")
    if shape.has_head and not shape.can_run_head and settings.wants("draft-mtp") is not False:
        warnings.append(f"The model's MTP head is left out: llama.cpp cannot run one of {shape.architecture}.")
    if settings.spec_draft_model and not (plan.asked or plan).draft:
        why = "no drafter can use it" if settings.spec_draft_optional else "--spec-type names no drafter that uses it"
        warnings.append(f"{settings.spec_draft_model.name} is not loaded: {why}.")
    if 0 < (trained := trained_context(settings, shape)) < min(plan.sizes.n_ctx_seq, settings.ctx_size or 0):
        warnings.append(f"The model was trained for {trained} tokens of context. Its answers get worse beyond that.")
    taken = plan.usage | {HOST: plan.ram}
    if full := [place for place, free in _free(plan).items() if taken[place].total > free]:
        warnings.append(f"The plan needs more memory than is free on {', '.join(full)}: it may fail, or be slow.")
    return warnings


def _describe_part(part: Part) -> dict[str, Any]:
    placement = part.placement
    return {
        "architecture": part.shape.architecture,
        "devices": [device.name for device in placement.devices],
        "n_gpu_layers": placement.n_gpu_layers,
        "tensor_split": list(placement.split),
        "cpu_moe_layers": sorted(placement.cpu_experts),
        "tensor_overrides": [f"{override.pattern}={override.place}" for override in placement.overrides],
    }


def describe_plan(plan: Plan) -> dict[str, Any]:
    def in_mib(usage: Usage) -> dict[str, float]:
        return {kind: _mib(size) for kind, size in {**asdict(usage), "total": usage.total}.items()}

    return {
        "model": {**_describe_part(plan.target), "n_ctx_train": plan.target.shape.n_ctx_train},
        "draft_model": _describe_part(plan.draft) if plan.draft else None,
        "memory_mib": {
            **in_mib(sum(plan.usage.values(), Usage())),
            "spare_ram": _mib(plan.spare_ram),
            "each_further_snapshot": _mib(plan.snapshot_bytes if plan.target.shape.takes_snapshots else 0),
            "devices": {
                place: {**in_mib(plan.usage[place]), "free": _mib(free)} for place, free in _free(plan).items()
            },
        },
        "cpu_kernels": asdict(plan.kernels),
        "fit": cuts(plan),
        "plan": plan_lines(plan),
    }
