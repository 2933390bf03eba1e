"""A plan for a load, and the first one: just what the settings ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from speculative.errors import LoadError
from speculative.fit.choices import (
    choose_attention,
    choose_cache_types,
    choose_snapshots,
    keeps_checkpoints_on_device,
    trained_context,
)
from speculative.fit.kernels import READ_CACHE_TYPES, Kernels, attention_scratch, choose_kernels
from speculative.fit.machine import HOST, MIB, Device, Machine
from speculative.fit.placement import Placement, choose_devices, expert_layers, read_overrides
from speculative.fit.projector import ProjectorPart
from speculative.fit.shape import Header, Shape
from speculative.fit.trained import check_fit, check_named, feature_usage, trained_kind, trained_sizes
from speculative.fit.usage import (
    CELL_BLOCK,
    Sizes,
    Usage,
    adapter_usage,
    add_up,
    context_usage,
    spread,
    weight_usage,
    whole_blocks,
)
from speculative.settings.engine import EngineSettings

_AUTO_SLOTS = 4
# Logits take 1 MB a row on a large vocabulary, and llama.cpp sizes its compute buffer for the most in a pass.
_MOST_OUTPUTS = 256
# For a file that names no context, and a ceiling on what rope scaling can make of one.
_UNKNOWN_DEFAULT, _LONGEST_DEFAULT = 4096, 1 << 24
# A small model guesses nearly as well from the last 256 tokens as from all. On a CPU, more would slow its passes.
_WINDOW_ON_CPU, _WINDOW_ON_DEVICE = 512, 2048


@dataclass(frozen=True)
class Part:
    """One model file in a plan."""

    shape: Shape
    placement: Placement
    # Whether its MTP head is loaded and run.
    runs_head: bool


@dataclass(frozen=True)
class Plan:
    settings: EngineSettings
    machine: Machine
    sizes: Sizes
    target: Part
    draft: Part | None
    flash_attention_reason: str
    kernels: Kernels
    projector: ProjectorPart | None = None
    adapters: Sequence[Header] = ()
    # Of a second context, in which the target embeds texts.
    embedding_sizes: Sizes | None = None
    # The most that it may take in a place where an allocation has failed.
    ceilings: Mapping[str, int] = field(default_factory=dict)
    # The plan that this one was cut down from.
    asked: "Plan | None" = None

    @property
    def threads(self) -> tuple[int, int]:
        """For generation, and for batches."""
        settings = self.settings
        single = settings.threads if settings.threads > 0 else self.machine.cores
        return single, settings.threads_batch if settings.threads_batch > 0 else single

    @property
    def draft_threads(self) -> tuple[int, int]:
        single, batch = self.settings.spec_draft_threads, self.settings.spec_draft_threads_batch
        default = (single, single) if single > 0 else self.threads
        return default[0], batch if batch > 0 else default[1]

    @property
    def has_small_drafter(self) -> bool:
        """Whether the draft model writes text by itself, and reads nothing of the target."""
        return self.draft is not None and not self.draft.runs_head and not trained_kind(self.draft.shape)

    @property
    def follower_sizes(self) -> Sizes:
        """A head or a trained drafter follows the target's sequences, and asks for one row of logits at a time."""
        own = replace(self.sizes, n_rs_seq=0, device_checkpoints=False, n_outputs=self.sizes.n_seq)
        part = self.draft if self.draft and not self.has_small_drafter else self.target
        if part.shape.is_assistant:
            return own
        return self._with_draft_cache(trained_sizes(own) if trained_kind(part.shape) else own, part)

    @property
    def draft_sizes(self) -> Sizes:
        """Of the draft model's context. A small model has a window for each sequence, in one cache."""
        if not (self.draft and self.has_small_drafter):
            return self.follower_sizes
        sizes, usual = self.follower_sizes, _WINDOW_ON_DEVICE if self.draft.placement.n_gpu_layers else _WINDOW_ON_CPU
        window = min(self.settings.spec_draft_window or usual, sizes.n_ctx_seq, self.draft.shape.n_ctx_train or usual)
        cells = whole_blocks(window * sizes.n_seq)
        rows = min(sizes.n_ubatch, cells)
        own = replace(
            sizes, n_ctx_seq=cells, unified=True, swa_full=True, n_batch=max(rows, sizes.n_seq), n_ubatch=rows
        )
        return self._with_draft_cache(own, self.draft)

    def _with_draft_cache(self, sizes: Sizes, part: Part) -> Sizes:
        settings, fast_bf16 = self.settings, _fast_bf16(self.machine, part.placement, sizes.flash_attn)
        keys, values = choose_cache_types(
            settings.spec_draft_type_k, settings.spec_draft_type_v, part.shape, fast_bf16=fast_bf16
        )
        return replace(sizes, type_k=keys, type_v=values)

    @property
    def devices(self) -> tuple[Device, ...]:
        parts = [self.target, *([self.draft] if self.draft else [])]
        own = [self.projector.device] if self.projector and self.projector.device else []
        return tuple(dict.fromkeys([*(device for part in parts for device in part.placement.devices), *own]))

    @property
    def snapshot_bytes(self) -> int:
        """What one more snapshot for every slot takes."""
        return self.target.shape.state_bytes * self.sizes.n_seq

    @cached_property
    def usage(self) -> dict[str, Usage]:
        """By the name of the device. The CPU is always there."""
        target, draft = self.target, self.draft
        drafters = []
        if target.runs_head:
            drafters.append(context_usage(target.shape, target.placement, self.follower_sizes, head=True))
        if draft:
            drafters.append(weight_usage(draft.shape, draft.placement, with_head=draft.runs_head))
            drafters.append(context_usage(draft.shape, draft.placement, self.draft_sizes, head=draft.runs_head))
            drafters.append(feature_usage(draft.shape, target.shape, target.placement, self.sizes))
        embedding = context_usage(target.shape, target.placement, self.embedding_sizes) if self.embedding_sizes else {}
        cached = self.settings.moe_cache_mib * MIB if expert_layers(target.shape) else 0
        shares = zip(target.placement.devices, target.placement.split, strict=True)
        usage = add_up(
            {device.name: Usage() for device in self.devices},
            {device.name: Usage(weights=int(cached * share / sum(target.placement.split))) for device, share in shares},
            weight_usage(target.shape, target.placement, with_head=target.runs_head),
            context_usage(target.shape, target.placement, self.sizes),
            {place: Usage(drafters=part.total) for place, part in add_up(*drafters).items()},
            adapter_usage(self.adapters, target.shape, target.placement),
            {HOST: Usage(scratch=attention_scratch(self.kernels, self.sizes, max(self.threads)))},
            {place: Usage(embedding=part.total) for place, part in embedding.items()},
        )
        usage = spread(usage, target.placement) if self.settings.split_mode == "tensor" else usage
        projector = self.projector
        return add_up(usage, {projector.place: Usage(projector=projector.nbytes)}) if projector else usage

    @property
    def load_mode(self) -> str:
        """Weights that our kernels pack are a copy. To lock their file too would take twice the memory."""
        mode = self.settings.effective_load_mode
        return "mlock" if mode == "mmap+mlock" and self.kernels.packs else mode

    @cached_property
    def ram(self) -> Usage:
        """The one account of the host's memory. Mapped weights count, though the system calls their pages free."""
        return sum((self.usage[device.name] for device in self.devices if device.shares_ram), self.usage[HOST])

    @property
    def spare_ram(self) -> int:
        """What is left for caches. Weights that cannot all stay are paged anyway, and then leave them a quarter."""
        free, ram = self.machine.free, self.ram
        return free - ram.total if ram.total < free else max(0, free - ram.beside_weights) // 4

    @property
    def pipelined(self) -> bool:
        """By llama.cpp's own rule."""
        settings, placement = self.settings, self.target.placement
        whole = placement.n_gpu_layers > len(self.target.shape.layers) and not placement.overrides
        return len(placement.devices) > 1 and whole and settings.split_mode == "layer" and settings.kv_offload

    @property
    def model_drafts(self) -> bool:
        return self.target.runs_head or self.draft is not None

    def with_rollback(self) -> "Plan":
        """With the recurrent snapshots that its drafters call for, and checkpoints only if a draft can be longer."""
        depth = choose_snapshots(self.settings, self.target.shape, self.sizes, model_drafts=self.model_drafts)
        checkpoints = self.sizes.device_checkpoints and depth < self.settings.longest_draft
        return replace(self, sizes=replace(self.sizes, n_rs_seq=depth, device_checkpoints=checkpoints))

    def with_kernels(self) -> "Plan":
        """With the kernels for the weights that fitting has left on the CPU."""
        weights, beside_device = _host_weights(self.target, self.draft), bool(self.target.placement.devices)
        return replace(self, kernels=choose_kernels(self.settings, self.machine, weights, beside_device))

    def margin(self, device: Device) -> int:
        return _margin(self.settings, self.devices.index(device))


def asked_plan(settings: EngineSettings, machine: Machine, shape: Shape, draft_shape: Shape | None = None) -> Plan:
    """Whatever is unset is at its most: the model's whole context, and every layer on a device."""
    devices = choose_devices(settings.device, machine, settings)
    n_cpu_moe = len(shape.layers) if settings.cpu_moe else settings.n_cpu_moe or 0
    placement = Placement(
        devices,
        _split(settings, devices, settings.tensor_split),
        _layers(settings.n_gpu_layers, shape) if devices else 0,
        read_overrides(settings.override_tensor, machine, devices),
        frozenset(layer for layer in expert_layers(shape) if layer < n_cpu_moe),
        frozenset(range(min(settings.n_cpu_ffn, len(shape.layers)))),
    )
    check_named(settings, draft_shape)
    draft = _draft_part(settings, machine, draft_shape, shape) if draft_shape else None
    own_head = shape.can_run_head and _drafts_with(settings, "draft-mtp") and not (draft and draft.runs_head)
    target = Part(shape, placement, own_head)
    kernels = choose_kernels(settings, machine, _host_weights(target, draft), bool(placement.devices))
    sizes, flash_attention_reason = _asked_sizes(settings, machine, shape, placement, kernels)
    return Plan(settings, machine, sizes, target, draft, flash_attention_reason, kernels).with_rollback()


def _host_weights(*parts: Part | None) -> int:
    usages = (weight_usage(part.shape, part.placement, with_head=part.runs_head) for part in parts if part)
    return add_up(*usages).get(HOST, Usage()).weights


def _asked_sizes(
    settings: EngineSettings, machine: Machine, shape: Shape, placement: Placement, kernels: Kernels
) -> tuple[Sizes, str]:
    n_seq = settings.parallel if settings.parallel > 0 else _AUTO_SLOTS
    shares = settings.parallel < 0 and not shape.needs_separate_caches
    unified = shares if settings.kv_unified is None else settings.kv_unified
    streams = 1 if unified else n_seq
    if settings.ctx_size:
        n_ctx_seq = whole_blocks(whole_blocks(settings.ctx_size) // streams)
    else:
        n_ctx_seq = whole_blocks(min(trained_context(settings, shape), _LONGEST_DEFAULT) or _UNKNOWN_DEFAULT)
    if "position_embd.weight" in shape.tensors:
        # llama.cpp aborts at a position beyond the table.
        n_ctx_seq = min(n_ctx_seq, max(CELL_BLOCK, shape.n_ctx_train // CELL_BLOCK * CELL_BLOCK))
    n_batch = min(settings.batch_size, n_ctx_seq * streams)
    if n_batch < n_seq:
        raise LoadError(f"{n_seq} slots need a --batch-size of at least {n_seq}, not {n_batch}.")
    own_kernel = kernels.ours and {settings.cache_type_k, settings.cache_type_v} <= {"auto", *READ_CACHE_TYPES}
    flash_attn, n_ubatch, reason = choose_attention(
        settings,
        shape,
        n_ctx_seq,
        min(settings.ubatch_size, n_batch),
        on_cpu=not placement.n_gpu_layers,
        own_kernel=own_kernel,
    )
    fast_bf16 = _fast_bf16(machine, placement, flash_attn)
    keys, values = choose_cache_types(settings.cache_type_k, settings.cache_type_v, shape, fast_bf16=fast_bf16)
    sizes = Sizes(
        n_ctx_seq=n_ctx_seq,
        n_seq=n_seq,
        unified=unified,
        n_batch=n_batch,
        n_ubatch=n_ubatch,
        n_outputs=min(_MOST_OUTPUTS, n_batch),
        device_checkpoints=keeps_checkpoints_on_device(settings, shape, placement),
        flash_attn=flash_attn,
        type_k=keys,
        type_v=values,
        swa_full=settings.swa_full,
        kv_offload=settings.kv_offload,
        op_offload=settings.op_offload,
    )
    return sizes, reason


def _draft_part(settings: EngineSettings, machine: Machine, shape: Shape, target: Shape) -> Part | None:
    """None if --spec-type has no use for it."""
    is_head = shape.is_head_only or (shape.has_head and settings.wants("draft-mtp") is True and not target.has_head)
    trained = trained_kind(shape)
    if not _drafts_with(settings, trained or ("draft-mtp" if is_head else "draft-simple")):
        return None
    if is_head and not shape.can_run_head:
        if settings.spec_draft_optional:
            return None
        raise LoadError(f"llama.cpp cannot run an MTP head of {shape.architecture}: leave the draft model out.")
    if trained:
        check_fit(shape, target)
    devices = choose_devices(settings.spec_draft_device or settings.device, machine, settings)
    n_cpu_moe = len(shape.layers) if settings.spec_draft_cpu_moe else settings.spec_draft_n_cpu_moe
    placement = Placement(
        devices,
        _split(settings, devices, () if settings.spec_draft_device else settings.tensor_split),
        _layers(settings.spec_draft_ngl, shape) if devices else 0,
        read_overrides(settings.spec_draft_override_tensor, machine, devices),
        frozenset(layer for layer in expert_layers(shape) if layer < n_cpu_moe),
    )
    return Part(shape, placement, is_head)


def _drafts_with(settings: EngineSettings, drafter: str) -> bool:
    return settings.spec_draft_n_max > 0 and settings.wants(drafter) is not False


def _fast_bf16(machine: Machine, placement: Placement, flash_attn: str) -> bool:
    return machine.bf16 and not placement.devices and flash_attn == "off"


def _layers(wanted: int | str, shape: Shape) -> int:
    every = len(shape.layers) + 1
    return min(wanted, every) if isinstance(wanted, int) else every


def _margin(settings: EngineSettings, index: int) -> int:
    return int(settings.fit_target[min(index, len(settings.fit_target) - 1)] * MIB)


def _split(settings: EngineSettings, devices: Sequence[Device], given: Sequence[float]) -> tuple[float, ...]:
    shares = [*given, *[0.0] * len(devices)][: len(devices)]
    if not any(shares) and settings.split_mode == "tensor":
        # Each layer waits for the device with the largest part.
        shares = [1.0] * len(devices)
    elif not any(shares):
        shares = [max(1, (device.free - _margin(settings, index)) // MIB) for index, device in enumerate(devices)]
    return tuple(shares)
