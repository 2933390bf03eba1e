"""Fit a plan to free memory by changing only what the user left unset: context, head, experts, layers."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from speculative.errors import LoadError
from speculative.fit.embedding import asked_embedder_plan, pass_sizes
from speculative.fit.machine import HOST, MIB, Device, Machine
from speculative.fit.placement import Placement, expert_layers
from speculative.fit.plan import Plan, asked_plan
from speculative.fit.projector import projector_part
from speculative.fit.shape import Header, Shape
from speculative.fit.usage import CELL_BLOCK, whole_blocks
from speculative.settings.embedding import EmbedderSettings
from speculative.settings.engine import EngineSettings

# The share of the RAM beside the weights that a context may take. The rest is for the prompt cache and other programs.
_HOST_SHARE = 0.75
# After a failed allocation, the next plans may take these shares of what the first one did.
_RETRY_SHARES = (0.85, 0.6, 0.3, 0.1)
# A coding harness's instructions and tools alone take up to half of this.
_AGENT_CONTEXT = 32768


def make_plan(
    settings: EngineSettings,
    machine: Machine,
    shape: Shape,
    draft: Shape | None = None,
    projector: Header | None = None,
    adapters: Sequence[Header] = (),
) -> Plan:
    """The plan of an engine. Raises LoadError, as `fitted` does."""
    asked = replace(asked_plan(settings, machine, shape, draft), adapters=adapters)
    if projector:
        asked = replace(asked, projector=projector_part(settings, machine, projector))
    if isinstance(settings, EmbedderSettings) and settings.embeddings:
        pooling = settings.pooling or "none"
        sizes = pass_sizes(settings, shape, pooling, writes=True)
        asked = replace(asked, embedding_sizes=asked_embedder_plan(settings, machine, shape, pooling, sizes).sizes)
    return fitted(asked)


def fitted(asked: Plan) -> Plan:
    """Raises LoadError for what certainly cannot work. A plan that only seems too large is still worth a try."""
    plan = _fit(asked)
    _refuse_the_impossible(plan)
    return plan


def attempts(first: Plan) -> Iterator[Plan]:
    """`first`, and then ever smaller plans, to try for as long as an allocation fails."""
    yield (last := first)
    taken = {device.name: first.usage[device.name].total for device in first.devices}
    taken = {place: size for place, size in taken.items() if size} or {HOST: first.usage[HOST].beside_weights}
    for share in _RETRY_SHARES:
        plan = _fit(replace(first.asked or first, ceilings={place: int(share * size) for place, size in taken.items()}))
        if plan.usage != last.usage:
            yield (last := plan)


def crowded_devices(plan: Plan, *, margins: bool = True) -> list[str]:
    """By their own limits alone: to move weights off a device that shares the host's memory frees none of that."""

    def room(device: Device) -> int:
        return min(device.free - (plan.margin(device) if margins else 0), plan.ceilings.get(device.name, device.free))

    return [device.name for device in plan.devices if plan.usage[device.name].total > max(0, room(device))]


def _fit(asked: Plan) -> Plan:
    if asked.settings.fit == "off" or _fits(asked):
        return asked
    if lighter := _with_less_of_an_optional_drafter(asked):
        return replace(_fit(lighter), asked=asked)
    most = asked.sizes.n_ctx_seq
    # What only speculation needs and nobody asked for gives way before the context gets too short for an agent.
    spared = _drop_head(_drop_device_checkpoints(_shorten_context(asked, _AGENT_CONTEXT)))
    spared = _cut_snapshots(spared, least=asked.settings.spec_draft_n_max if spared.model_drafts else 0)
    plan = _cut_snapshots(_shorten_context(spared, 0))
    # If that is enough, no weights leave a card. A line that was tuned to fill one may use up the margin too.
    if crowded_devices(plan, margins=asked.settings.n_gpu_layers == "auto"):
        plan = _shorten_context(asked, 0)
        steps = _move_experts, _drop_head, _drop_device_checkpoints, _cut_snapshots, _move_layers, _move_draft_model
        for step in steps:
            plan = step(plan)
    # Whole layers leave room over, which the context gets back.
    return replace(_longest_context(plan, most), asked=asked).with_kernels()


def _with_less_of_an_optional_drafter(asked: Plan) -> Plan | None:
    """It never takes a card's room from an agent's context or the weights. A small one still pays on the CPU."""
    draft = asked.draft
    if not draft or not asked.settings.spec_draft_optional:
        return None
    if draft.placement.devices:
        if not crowded_devices(_drop_device_checkpoints(_shorten_context(asked, _AGENT_CONTEXT))):
            return None
        if asked.has_small_drafter:
            return replace(asked, draft=replace(draft, placement=Placement((), (), 0)))
    elif _fits_host(_shorten_context(asked, 0)):
        return None
    return replace(asked, draft=None).with_rollback().with_kernels()


def _fits(plan: Plan) -> bool:
    return _fits_host(plan) and not crowded_devices(plan)


def _fits_host(plan: Plan) -> bool:
    ram = plan.ram
    within_share = ram.beside_weights <= _HOST_SHARE * (plan.machine.free - ram.weights)
    within_ceiling = plan.usage[HOST].beside_weights <= plan.ceilings.get(HOST, plan.machine.free)
    # Weights can be paged in from their file, so they are no reason to cut a context that is wholly on cards.
    return not ram.kv + ram.recurrent or (within_share and within_ceiling)


def _largest(values: range, variant: Callable[[int], Plan]) -> Plan:
    """The variant of the largest value that fits, or else of the smallest."""
    too_large = bisect_left(values, True, key=lambda value: not _fits(variant(value)))
    return variant(values[max(0, too_large - 1)])


def _sized(plan: Plan, **changes: Any) -> Plan:
    return replace(plan, sizes=replace(plan.sizes, **changes))


def _placed(plan: Plan, **changes: Any) -> Plan:
    return replace(plan, target=replace(plan.target, placement=replace(plan.target.placement, **changes)))


def _longest_context(plan: Plan, most: int, floor: int = 0) -> Plan:
    if plan.settings.ctx_size is not None:
        return plan
    least = min(most, whole_blocks(max(plan.settings.fit_ctx, plan.sizes.n_batch, floor)))
    return _largest(range(least, most + 1, CELL_BLOCK), lambda cells: _sized(plan, n_ctx_seq=cells))


def _shorten_context(plan: Plan, floor: int) -> Plan:
    return _longest_context(plan, plan.sizes.n_ctx_seq, floor)


def _drop_device_checkpoints(plan: Plan) -> Plan:
    return _sized(plan, device_checkpoints=False) if crowded_devices(plan) else plan


def _cut_snapshots(plan: Plan, least: int = 0) -> Plan:
    if plan.settings.n_rs_seq != "auto":
        return plan
    return _largest(
        range(min(least, plan.sizes.n_rs_seq), plan.sizes.n_rs_seq + 1), lambda depth: _sized(plan, n_rs_seq=depth)
    )


def _move_experts(plan: Plan) -> Plan:
    settings, shape = plan.settings, plan.target.shape
    if settings.n_cpu_moe is not None or settings.override_tensor:
        return plan
    places = plan.target.placement.layer_places(shape)
    for layer in expert_layers(shape):
        if places[layer] in crowded_devices(plan):
            plan = _placed(plan, cpu_experts=plan.target.placement.cpu_experts | {layer})
    return plan


def _move_layers(plan: Plan) -> Plan:
    if plan.settings.n_gpu_layers != "auto":
        return plan
    # One by one: with several devices, fewer layers can mean more on one of them.
    while crowded_devices(plan) and plan.target.placement.n_gpu_layers:
        plan = _placed(plan, n_gpu_layers=plan.target.placement.n_gpu_layers - 1)
    return plan


def _drop_head(plan: Plan) -> Plan:
    if not plan.target.runs_head or plan.settings.wants("draft-mtp") or not crowded_devices(plan):
        return plan
    return replace(plan, target=replace(plan.target, runs_head=False)).with_rollback()


def _move_draft_model(plan: Plan) -> Plan:
    if not plan.draft or plan.settings.spec_draft_ngl != "auto" or not crowded_devices(plan, margins=False):
        return plan
    return replace(plan, draft=replace(plan.draft, placement=replace(plan.draft.placement, n_gpu_layers=0)))


def _refuse_the_impossible(plan: Plan) -> None:
    # The system grants more RAM than it has, and then kills the process that uses it.
    def overflows(plan: Plan, ram: int) -> list[str]:
        return crowded_devices(plan, margins=False) + [HOST] * (plan.ram.kv + plan.ram.recurrent > ram)

    depth, machine = plan.sizes.n_rs_seq, plan.machine
    if plan.settings.n_rs_seq != "auto" and (full := overflows(plan, machine.free)):
        depths = range(depth)
        most = bisect_left(depths, True, key=lambda n: bool(overflows(_sized(plan, n_rs_seq=n), machine.free))) - 1
        if most >= 0:
            raise LoadError(
                f"LLAMA_N_RS_SEQ={depth} does not fit in the memory of {', '.join(full)}: each snapshot takes "
                f"{plan.snapshot_bytes / MIB:.1f} MiB over all slots, and at most {most} fit."
            )
    if HOST in overflows(plan, machine.limit):
        raise LoadError(
            f"A context of {plan.sizes.n_ctx} tokens over all slots needs "
            f"{(plan.ram.kv + plan.ram.recurrent) // MIB} MiB of RAM, and there are {machine.limit // MIB}: "
            "lower -c or -np."
        )
