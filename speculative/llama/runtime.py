"""Starts llama.cpp once, and routes its log into `logging`."""

import ctypes
import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

from speculative.kernels.loader import Installed, install

log = logging.getLogger("llama.cpp")

_ERROR = 4  # ggml_log_level
_collectors: list[list[str]] = []


def _receive(level: int, text: bytes | None, _: object) -> None:
    line = (text or b"").decode(errors="replace").strip()
    if level == _ERROR:
        for errors in _collectors:
            errors.append(line)
    # Even its errors are routine here (a full cache, a refused state), and each is reported in our own words.
    if line.strip("."):
        log.debug("%s", line)


_callback = llama_cpp.llama_log_callback(_receive)


@functools.cache
def initialise() -> None:
    """llama.cpp reads its GGML_* variables from here on, so they must be set before."""
    llama_cpp.llama_log_set(_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    installed_kernels()


@functools.cache
def installed_kernels() -> Installed:
    # Looking through libllama finds the very copies of ggml's libraries that it loaded.
    return install(llama_cpp.llama_cpp._lib, llama_cpp.__version__)


@contextmanager
def collected_errors() -> Iterator[list[str]]:
    """The errors that llama.cpp logs meanwhile: a call that returns NULL tells its cause nowhere else."""
    errors: list[str] = []
    _collectors.append(errors)
    try:
        yield errors
    finally:
        _collectors[:] = [other for other in _collectors if other is not errors]


def first_cause(errors: list[str]) -> str:
    """The first error, without the name of the C++ function that logged it."""
    if not errors:
        return "llama.cpp gave no reason"
    function, _, cause = errors[0].partition(": ")
    return " ".join((cause if cause and " " not in function else errors[0]).split())


def llama_version() -> str:
    return f"llama-cpp-python {llama_cpp.__version__}"
