"""How many bytes each part of the cache may take."""

import math
from dataclasses import dataclass

from server.cache.settings import CacheSettings

MIB = 1024 * 1024


@dataclass(frozen=True)
class Budget:
    """In bytes. No limit is `math.inf`."""

    ram: float
    checkpoints: float
    disk: float


def choose_budget(settings: CacheSettings, free_memory: int) -> Budget:
    # The defaults leave half of the free memory alone: a state is saved before room is made for it.
    return Budget(
        ram=_bytes(settings.cache_ram, default=min(8192 * MIB, free_memory // 3)),
        checkpoints=_bytes(settings.checkpoint_ram, default=min(4096 * MIB, free_memory // 6)),
        disk=_bytes(settings.cache_disk),
    )


def _bytes(mib: int | None, default: int = 0) -> float:
    if mib is None:
        return default
    return math.inf if mib < 0 else mib * MIB
