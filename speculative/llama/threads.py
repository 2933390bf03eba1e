"""ggml's thread pools: how many threads compute, on which CPUs, and how eagerly."""

import logging
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, Structure, byref, c_bool, c_int, c_uint32
from dataclasses import replace
from typing import Any

import llama_cpp

from speculative.errors import LoadError
from speculative.llama.ggml import Pointer, bind
from speculative.settings.threads import MOST_THREADS, Pool

log = logging.getLogger(__name__)

_SOFT_PAUSE = 1  # omp_pause_resource_t


class _Params(Structure):
    _fields_ = (
        ("cpumask", c_bool * MOST_THREADS),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


_new = bind("ggml_threadpool_new", Pointer, POINTER(_Params))
_free = bind("ggml_threadpool_free", None, Pointer)
_attach = bind("llama_attach_threadpool", None, Pointer, Pointer, Pointer)


def dismiss_team() -> None:
    """End the calling thread's OpenMP helpers, which OpenMP would keep for good.

    Once it has more threads than there are cores, idle or not, those of every other pass sleep at each barrier.
    """
    library = llama_cpp.llama_cpp._lib
    # LLVM's OpenMP has no such rule, and its pause would reach the other threads too.
    if hasattr(library, "omp_pause_resource_all") and not hasattr(library, "__kmpc_fork_call"):
        library.omp_pause_resource_all(_SOFT_PAUSE)


class ThreadPools:
    """All of an engine's contexts share them. Without one, ggml makes and ends a pool for each pass."""

    def __init__(self, single: Pool, batch: Pool) -> None:
        self._single = self._start(single)
        self._batch = None if batch == single else self._start(batch)

    def attach(self, context: Any) -> None:
        _attach(context, self._single, self._batch)

    def _start(self, pool: Pool) -> int:
        pool = _permitted(pool)
        mask = (c_bool * MOST_THREADS)(*(cpu in pool.cpus for cpu in range(MOST_THREADS)))
        # A pool that starts paused leaves this thread's priority and CPUs alone. Its first pass wakes it.
        handle: int = _new(byref(_Params(mask, pool.threads, pool.priority, pool.poll, pool.strict, True)))
        if not handle:
            raise LoadError(f"Cannot start {pool.threads} threads.")
        weakref.finalize(self, _free, handle)
        return handle


def _permitted(pool: Pool) -> Pool:
    """ggml would try again what the system refuses, and print a line about it, for every pass."""
    if sys.platform != "linux":
        return pool
    usable = os.sched_getaffinity(0)
    if pool.cpus and not pool.cpus & usable:
        raise LoadError(
            f"--cpu-mask and --cpu-range name none of the CPUs that this process may use: {sorted(usable)}."
        )
    if pool.priority > 0:
        # A thread's priority ends with it.
        with ThreadPoolExecutor(1) as trial:
            if trial.submit(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(1)).exception():
                log.warning("--prio %d is ignored: this user may not raise a priority.", pool.priority)
                pool = replace(pool, priority=0)
    return replace(pool, cpus=pool.cpus & usable)
