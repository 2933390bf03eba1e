"""Whether a model fits beside those that are loaded. A child measures, so that the router never touches a device."""

from dataclasses import dataclass

from server.settings.server import ServerSettings
from speculative import Embedder, LoadError
from speculative.internal import plan_serving

HOST = "CPU"


@dataclass(frozen=True)
class Need:
    """What a model needs at the least: all its layers where they were asked for, and the shortest context."""

    # The devices that it would use, and those of them that have too little memory free now.
    devices: frozenset[str]
    crowded: frozenset[str]
    host_bytes: int

    def lacks(self, host_room: int) -> frozenset[str]:
        return self.crowded | ({HOST} if self.host_bytes > host_room else set())


def measure(settings: ServerSettings) -> Need:
    """Raises LoadError for a model that would not load even alone."""
    least = settings.model_copy(update={"fit": "off"})
    # Neither a context that was asked for, even as 0, nor an embedder's is ever shortened.
    if settings.ctx_size is None and not Embedder.is_only_use(settings):
        least = least.model_copy(update={"ctx_size": settings.fit_ctx * max(settings.parallel, 1)})
    try:
        plan, refused = plan_serving(least), False
    except LoadError:
        # A number of recurrent snapshots that was asked for is refused if it does not fit in what is free now.
        plan, refused = plan_serving(least.model_copy(update={"n_rs_seq": "auto"})), True
    used = [device for device in plan.devices if plan.usage[device.name].total]
    devices = frozenset(device.name for device in used)
    crowded = frozenset(each.name for each in used if plan.usage[each.name].total > each.free - plan.margin(each))
    return Need(devices, (devices or frozenset([HOST])) if refused else crowded, plan.ram.total)


def planned_host_bytes(settings: ServerSettings) -> int:
    """What a load would take now."""
    return plan_serving(settings).ram.total
