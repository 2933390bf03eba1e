"""What `previous_response_id`, `item_reference` and `GET /v1/responses/{id}` read."""

import json
import secrets
from collections import OrderedDict
from typing import Any

# What a key, a dict slot and a bytes object cost beyond their text, rounded up.
_OVERHEAD = 400
_RANDOM_BYTES = 16
# Where a cluster's replica finds, in the ASGI scope, the key by which the request was routed.
AFFINITY = "forerun.affinity"


def new_response_id(affinity: str = "") -> str:
    """In a cluster an id ends with its routing key, so that a request that names it finds the replica that holds it."""
    return f"resp_{secrets.token_hex(_RANDOM_BYTES)}{affinity}"


def affinity_of(response_id: str) -> str:
    return response_id[len("resp_") + 2 * _RANDOM_BYTES :]


class ResponseStore:
    """JSON values by owner and id, within a bound in bytes. The least recently used go first.

    Values are kept as text, so the bound is on real memory. Only the event loop uses a store.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._values: OrderedDict[tuple[str, str], bytes] = OrderedDict()

    def put(self, owner: str, id: str, value: Any) -> bool:
        """False if the value alone is over the bound. Nothing is dropped for such a value."""
        text = json.dumps(value, separators=(",", ":")).encode()
        if len(text) + _OVERHEAD > self._capacity:
            return False
        self.discard(owner, id)
        self._values[owner, id] = text
        self._size += len(text) + _OVERHEAD
        while self._size > self._capacity:
            self.discard(*next(iter(self._values)))
        return True

    def get(self, owner: str, id: str) -> Any | None:
        text = self._values.get((owner, id))
        if text is None:
            return None
        self._values.move_to_end((owner, id))
        return json.loads(text)

    def discard(self, owner: str, id: str) -> None:
        if (text := self._values.pop((owner, id), None)) is not None:
            self._size -= len(text) + _OVERHEAD

    def clear(self, owner: str) -> None:
        for key in [key for key in self._values if key[0] == owner]:
            self.discard(*key)
