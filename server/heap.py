"""Keeps glibc from holding on to freed memory. With another C library, nothing here has any effect."""

import asyncio
import ctypes
import os
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8
# Longer than most tool calls, so that an agent's next turn finds the pages still there.
QUIET_SECONDS = 10.0


def share_one_heap() -> None:
    """Call it before any thread starts.

    Threads otherwise get heaps of their own, up to eight for each core. Each grows to the most that it ever held, which
    looks like a slow leak, and only the first can be wholly given back.
    """
    chosen = "MALLOC_ARENA_MAX" in os.environ or "glibc.malloc.arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    if _GLIBC and not chosen:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


class HeapTrimmer:
    """Gives free pages back to the system once requests pause. Only the event loop uses it."""

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def request_ended(self) -> None:
        if self._timer:
            self._timer.cancel()
        if _GLIBC:
            self._timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, _GLIBC.malloc_trim, ctypes.c_size_t(0))
