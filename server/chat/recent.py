"""A cache that is bounded by the size of what it holds, for the threads that prepare requests."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class Recent(Generic[Value]):
    def __init__(self, capacity: int) -> None:
        self._items: LRUCache[tuple[str, Hashable], tuple[Value, int]] = LRUCache(capacity, itemgetter(1))
        self._lock = threading.Lock()

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        with self._lock:
            for key in [key for key in self._items if unwanted(key[0])]:
                del self._items[key]

    def get(self, key: tuple[str, Hashable], size: int, make: Callable[[], Value]) -> Value:
        """A key starts with its scope."""
        with self._lock, suppress(KeyError):
            return self._items[key][0]
        value = make()
        # One that is larger than the whole cache is not kept.
        with self._lock, suppress(ValueError):
            self._items[key] = value, size
        return value
