"""What one owner may see of the slots: counts, never text, and of another's slot only whether it is busy.

Any thread may call this. It reads while the worker writes, so two figures can be a step apart.
"""

import math
from typing import Any

from server.cache.shelf import Shelf
from server.slots.run import Slot


def describe_slot(slot: Slot, owner: str, n_ctx: int) -> dict[str, Any]:
    run, sequence = slot.run, slot.sequence
    seen: dict[str, Any] = {"id": slot.id, "n_ctx": n_ctx, "is_processing": run is not None}
    if run is not None and run.key.scope.owner == owner:
        seen |= {
            "state": "generating" if run.emitted else "reading",
            "id_task": run.number,
            "n_prompt_tokens": len(run.job.prompt),
            "n_prompt_tokens_cache": run.cached,
            "n_prompt_tokens_processed": max(0, min(slot.length, len(run.job.prompt)) - run.cached),
            "n_decoded": run.emitted,
        }
    elif run is None and slot.key.scope.owner == owner and slot.length:
        seen["state"] = "cached"
    else:
        return seen if run else seen | {"state": "empty", "n_tokens": 0, "n_checkpoints": 0}
    return seen | {"n_tokens": slot.length, "n_checkpoints": len(sequence.checkpoints)}


def describe_shelf(shelf: Shelf[Any]) -> dict[str, Any]:
    return {"bytes": shelf.nbytes, "limit": None if math.isinf(shelf.limit) else shelf.limit, "entries": len(shelf)}
