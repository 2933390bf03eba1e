"""Makes sure of memory before a call in which llama.cpp would abort for the lack of it."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from speculative.errors import TooLargeError
from speculative.fit.machine import MIB, host_memory

# Asking takes longer than a call that needs less than this.
_UNCHECKED = 16 * MIB

_lock = threading.Lock()
_reserved: list[int] = []


@contextmanager
def headroom(size: int, what: str) -> Iterator[None]:
    """Raises TooLargeError unless so many bytes are free, beside those of such calls on other threads."""
    if size < _UNCHECKED:
        yield
        return
    with _lock:
        total = size + sum(_reserved)
        if total > host_memory()[0] or not _can_map(total):
            raise TooLargeError(f"{what} may take {size // MIB} MiB of memory, and there is not so much free.")
        _reserved.append(size)
    try:
        yield
    finally:
        with _lock:
            _reserved.remove(size)


def _can_map(size: int) -> bool:
    """This finds a limit on address space or on data, and touches no page."""
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True
