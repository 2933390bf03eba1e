"""Fit a plan to free memory by changing only what the user left unset: context, experts, snapshots, layers."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from speculative.errors import LoadError
from speculative.fit.machine import HOST, MIB, Machine
from speculative.fit.memory import CELL_BLOCK, whole_blocks
from speculative.fit.placement import expert_layers
from speculative.fit.plan import Plan, asked_plan
from speculative.fit.shape import Shape
from speculative.settings import EngineSettings

# The share of the RAM beside the weights that a context may take. The rest is for the prompt cache and other programs.
_HOST_SHARE = 0.75
_RETRY_SHARES = (0.85, 0.6, 0.3)


def make_plan(settings: EngineSettings, machine: Machine, shape: Shape, draft: Shape | None = None) -> Plan:
    """Raises LoadError for what certainly cannot work. A plan that only seems too large is still worth a try."""
    plan = asked_plan(settings, machine, shape, draft)
    if settings.fit == "on":
        if settings.n_gpu_layers == "auto":
            steps = (_cut_context, _move_experts, _cut_snapshots, _move_layers, _move_draft_model)
        else:
            # A line that was tuned for llama-server has no room for snapshots, and must not get slower for them.
            steps = (_cut_context, _cut_snapshots, _move_experts, _move_layers, _move_draft_model)
        for step in steps:
            plan = step(plan)
    _refuse_the_impossible(plan)
    return plan


def smaller_plans(failed: Plan) -> Iterator[Plan]:
    """What to try when an allocation fails: plans for ever less than the failed one took."""
    machine, draft, last = failed.machine, failed.draft.shape if failed.draft else None, failed
    for share in _RETRY_SHARES:
        devices = tuple(
            replace(device, free=int(share * failed.usage[device.name].total) + failed.margin(device))
            if device in failed.devices
            else device
            for device in machine.devices
        )
        host = failed.usage[HOST]
        free = machine.free if failed.devices else host.weights + int(share * (host.total - host.weights))
        try:
            plan = make_plan(failed.settings, replace(machine, free=free, devices=devices), failed.target.shape, draft)
        except LoadError:
            return
        if plan.usage != last.usage:
            yield (last := plan)


def crowded_devices(plan: Plan, *, margins: bool = True) -> list[str]:
    return [
        device.name
        for device in plan.devices
        if (used := plan.usage[device.name].total) and used > device.free - (plan.margin(device) if margins else 0)
    ]


def _fits(plan: Plan) -> bool:
    host = plan.usage[HOST]
    # Weights can be paged in from their file, so they alone are no reason to cut a context that is on a device.
    spare = _HOST_SHARE * (plan.machine.free - host.weights)
    host_fits = not host.kv + host.recurrent or host.total - host.weights <= spare
    return host_fits and not crowded_devices(plan)


def _largest(values: range, variant: Callable[[int], Plan]) -> Plan:
    """The variant of the largest value that fits, or else of the smallest."""
    too_large = bisect_left(values, True, key=lambda value: not _fits(variant(value)))
    return variant(values[max(0, too_large - 1)])


def _sized(plan: Plan, **changes: Any) -> Plan:
    return replace(plan, sizes=replace(plan.sizes, **changes))


def _placed(plan: Plan, **changes: Any) -> Plan:
    return replace(plan, target=replace(plan.target, placement=replace(plan.target.placement, **changes)))


def _noted(before: Plan, after: Plan, cut: str) -> Plan:
    return before if after == before else replace(after, cuts=(*before.cuts, cut))


def _cut_context(plan: Plan) -> Plan:
    most = plan.sizes.n_ctx_seq
    if plan.settings.ctx_size or _fits(plan):
        return plan
    least = min(most, whole_blocks(max(plan.settings.fit_ctx, plan.sizes.n_batch // plan.sizes.streams)))
    cut = _largest(range(least, most + 1, CELL_BLOCK), lambda cells: _sized(plan, n_ctx_seq=cells))
    return _noted(plan, cut, f"cut the context from {most} to {cut.sizes.n_ctx_seq} (-c or --fit-ctx gives more)")


def _cut_snapshots(plan: Plan) -> Plan:
    if plan.settings.n_rs_seq != "auto" or _fits(plan):
        return plan
    cut = _largest(range(plan.sizes.n_rs_seq + 1), lambda depth: _sized(plan, n_rs_seq=depth))
    return _noted(plan, cut, f"cut the snapshots from {plan.sizes.n_rs_seq} to {cut.sizes.n_rs_seq}")


def _move_experts(plan: Plan) -> Plan:
    settings, shape = plan.settings, plan.target.shape
    if settings.n_cpu_moe is not None or settings.override_tensor:
        return plan
    # Layers that the user put on a device keep their experts for as long as they fit at all.
    if not crowded_devices(plan, margins=settings.n_gpu_layers == "auto"):
        return plan
    places, moved = plan.target.placement.layer_places(shape), plan
    for layer in expert_layers(shape):
        if places[layer] in crowded_devices(moved):
            moved = _placed(moved, cpu_experts=moved.target.placement.cpu_experts | {layer})
    return _noted(plan, moved, f"moved the experts of {len(moved.target.placement.cpu_experts)} layers to the CPU")


def _move_layers(plan: Plan) -> Plan:
    if plan.settings.n_gpu_layers != "auto" or not crowded_devices(plan):
        return plan
    most = plan.target.placement.n_gpu_layers
    moved = _first_uncrowded(_placed(plan, n_gpu_layers=count) for count in range(most, -1, -1))
    return _noted(plan, moved, f"moved {most - moved.target.placement.n_gpu_layers} of {most} layers to the CPU")


def _move_draft_model(plan: Plan) -> Plan:
    if not plan.draft or plan.settings.spec_draft_ngl != "auto" or not crowded_devices(plan, margins=False):
        return plan
    on_cpu = replace(plan.draft, placement=replace(plan.draft.placement, n_gpu_layers=0))
    return _noted(plan, replace(plan, draft=on_cpu), "moved the draft model to the CPU")


def _first_uncrowded(plans: Iterable[Plan]) -> Plan:
    """One by one: with several devices, fewer layers can mean more on one of them."""
    for plan in plans:
        if not crowded_devices(plan):
            break
    return plan


def _refuse_the_impossible(plan: Plan) -> None:
    # The system grants more RAM than it has, and then kills the process that uses it.
    def overflows(plan: Plan, ram: int) -> list[str]:
        host = plan.usage[HOST]
        return crowded_devices(plan, margins=False) + [HOST] * (host.kv + host.recurrent > ram)

    depth, machine = plan.sizes.n_rs_seq, plan.machine
    if plan.settings.n_rs_seq != "auto" and (full := overflows(plan, machine.free)):
        depths = range(depth)
        most = bisect_left(depths, True, key=lambda n: bool(overflows(_sized(plan, n_rs_seq=n), machine.free))) - 1
        if most >= 0:
            raise LoadError(
                f"LLAMA_N_RS_SEQ={depth} does not fit in the memory of {', '.join(full)}: each snapshot takes "
                f"{plan.snapshot_bytes / MIB:.1f} MiB for {plan.sizes.n_seq} slot(s), and at most {most} fit."
            )
    if HOST in overflows(plan, machine.limit):
        host = plan.usage[HOST]
        raise LoadError(
            f"A context of {plan.sizes.n_ctx} tokens for {plan.sizes.n_seq} slot(s) needs "
            f"{(host.kv + host.recurrent) // MIB} MiB of RAM, and there are {machine.limit // MIB}: lower -c or -np."
        )
