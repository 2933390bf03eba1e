"""Hooks the compiled kernels into the ggml that is loaded, if it is the one that they were written for."""

import ctypes
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import CDLL, CFUNCTYPE, Structure, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speculative.fit.kernels import Kernels
from speculative.fit.machine import usable_cores
from speculative.kernel_builds import INSTRUCTION_SETS, library_name

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent

# What src/ggml_abi.h was written against.
BINDINGS, GGML_COMMIT = "0.3.38", "f5e6915"
_TENSOR_OVERHEAD = 368
_OPS = {28: "MUL_MAT", 29: "MUL_MAT_ID", 71: "FLASH_ATTN_EXT", 73: "SSM_CONV", 83: "GATED_DELTA_NET"}
# In the order of `Ggml` in src/hook.cpp.
_FUNCTIONS = (
    "_Z39ggml_backend_cpu_get_extra_buffer_typesv",
    "ggml_backend_buffer_init",
    "ggml_barrier",
    "ggml_threadpool_chunk_set",
    "ggml_threadpool_chunk_add",
    "ggml_get_type_traits",
)
_NO_PACKING, _FROM_COPY, _FROM_MAPPED_FILE, _LOCKED = range(4)


class _Ran(Structure):
    _fields_ = (("left", c_int), ("left_type", c_int), ("own_attention", c_int))


@dataclass(frozen=True)
class Ran:
    # A product or an attention that was left to ggml, and ggml's id of the type that it read.
    left: tuple[str, int] | None = None
    own_attention: bool = False


@dataclass(frozen=True)
class Installed:
    """Kernels are selected for one thread and one call, so that engines with different ones can share a process."""

    why_none: str = ""
    hook: CDLL | None = None
    # The address of each usable instruction set's kernels, the fastest last.
    tables: Mapping[str, int] = field(default_factory=dict)

    @property
    def instruction_sets(self) -> tuple[str, ...]:
        return tuple(self.tables)

    @contextmanager
    def loading(self, kernels: Kernels, *, mapped: bool, locked: bool = False) -> Iterator[None]:
        """Weights that are loaded meanwhile are packed, and if they came from a `mapped` file its pages are let go."""
        packing = _FROM_MAPPED_FILE if mapped else _LOCKED if locked else _FROM_COPY
        with self._selected(kernels, packing, usable_cores()):
            yield
            if self.hook and kernels.ours and packing == _LOCKED and not self.hook.forerun_locked():
                log.warning("The weights could not all be locked in RAM. Raise the limit that `ulimit -l` shows.")

    @contextmanager
    def computing(self, kernels: Kernels, n_vocab: int = 0, unwanted: range = range(0)) -> Iterator[None]:
        """The logits of the `unwanted` tokens may be left as minus infinity."""
        with self._selected(kernels, _NO_PACKING):
            if self.hook and unwanted and kernels.ours:
                self.hook.forerun_skip_logits(n_vocab, unwanted.start, unwanted.stop)
            yield

    def take_ran(self) -> Ran:
        """What the passes of this thread have done under our kernels since the last call."""
        ran = _Ran()
        if self.hook:
            self.hook.forerun_take_ran(byref(ran))
        return Ran((_OPS[ran.left], ran.left_type) if ran.left else None, bool(ran.own_attention))

    @contextmanager
    def _selected(self, kernels: Kernels, packing: int, threads: int = 1) -> Iterator[None]:
        if not self.hook or not kernels.ours:
            yield
            return
        self.hook.forerun_select(c_void_p(self.tables[kernels.name]), packing, threads, kernels.beside_device)
        try:
            yield
        finally:
            self.hook.forerun_select(None, _NO_PACKING, 1, False)


def install(ggml: CDLL, bindings: str) -> Installed:
    """Call once, before a model is loaded. `bindings` is llama-cpp-python's version."""
    if not _path("hook").exists():
        return Installed("they were not built, which takes x86-64 Linux and a C++20 compiler")
    if mismatch := _mismatch(ggml, bindings):
        return Installed(mismatch)
    hook = CDLL(str(_path("hook")))
    usable = hook.forerun_instruction_sets()
    # An old compiler leaves the newer instruction sets out.
    names = [name for bit, name in enumerate(INSTRUCTION_SETS) if usable >> bit & 1 and _path(name).exists()]
    if not names:
        return Installed("they were not built for this CPU" if usable else "this CPU lacks AVX2")
    registry = _call(ggml, "ggml_backend_cpu_reg", c_void_p)
    device = _call(ggml, "ggml_backend_reg_dev_get", c_void_p, c_void_p(registry), c_size_t(0))
    plain = _call(ggml, "ggml_backend_cpu_buffer_type", c_void_p)
    addresses = [*(ctypes.cast(ggml[name], c_void_p) for name in _FUNCTIONS), device, plain]
    hook.forerun_install((c_void_p * len(addresses))(*addresses))
    return Installed("", hook, {name: _call(CDLL(str(_path(name))), "forerun_kernels", c_void_p) for name in names})


def _path(part: str) -> Path:
    return FOLDER / f"{library_name(part)}.abi3.so"


def _mismatch(ggml: CDLL, bindings: str) -> str:
    if bindings != BINDINGS:
        return f"they need llama-cpp-python {BINDINGS}, not {bindings}"
    if not all(hasattr(ggml, name) for name in (*_FUNCTIONS, "ggml_commit", "ggml_backend_cpu_reg")):
        return "this build of ggml does not export its CPU backend"
    # A build that had no git does not know its commit, so the layout is looked at too.
    commit = _call(ggml, "ggml_commit", c_char_p).decode()
    if commit.removesuffix("-dirty") != "unknown" and not commit.startswith(GGML_COMMIT):
        return f"they need ggml {GGML_COMMIT}, not {commit}"
    ops = {number: _call(ggml, "ggml_op_name", c_char_p, c_int(number)).decode() for number in _OPS}
    if ops != _OPS or _call(ggml, "ggml_tensor_overhead", c_size_t) != _TENSOR_OVERHEAD:
        return f"they need ggml {GGML_COMMIT}, and this one is laid out differently"
    return ""


def _call(library: CDLL, name: str, result: Any, *arguments: Any) -> Any:
    return CFUNCTYPE(result, *map(type, arguments))((name, library))(*arguments)
