"""ggml's devices: which there are, their memory, and their handles."""

import functools
import os
import socket
from collections.abc import Iterable
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_bool, c_char_p, c_int, c_size_t
from dataclasses import replace

import llama_cpp

from speculative.errors import LoadError
from speculative.fit.machine import Device, Machine, has_nvidia_driver, host_memory, usable_cores
from speculative.llama.ggml import Pointer, bind
from speculative.llama.runtime import initialise, installed_kernels


class _Properties(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("card", c_char_p),
        ("capabilities", c_bool * 16),
    )


_count = bind("ggml_backend_dev_count", c_size_t)
_get = bind("ggml_backend_dev_get", Pointer, c_size_t)
_by_name = bind("ggml_backend_dev_by_name", Pointer, c_char_p)
_properties = bind("ggml_backend_dev_get_props", None, Pointer, POINTER(_Properties))
_buffer_type = bind("ggml_backend_dev_buffer_type", Pointer, Pointer)
_buffer_name = bind("ggml_backend_buft_name", c_char_p, Pointer)
_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", Pointer)
_load_backend = bind("ggml_backend_load", Pointer, c_char_p)
_backend = bind("ggml_backend_reg_by_name", Pointer, c_char_p)
_backend_function = bind("ggml_backend_reg_get_proc_address", Pointer, Pointer, c_char_p)
_register = bind("ggml_backend_register", None, Pointer)

_DISCRETE, _INTEGRATED = 1, 2  # ggml_backend_dev_type
_NUMA = {"distribute": 1, "isolate": 2, "numactl": 3}  # ggml_numa_strategy
_CONNECT_SECONDS = 5


def survey(rpc_servers: Iterable[str] = ()) -> Machine:
    """The machine as it is now. Its devices are in llama.cpp's order: those of `rpc_servers` first."""
    _load_extra_backend()
    endpoints = list(rpc_servers)
    for endpoint in endpoints:
        _add_rpc_server(endpoint)
    free, limit = host_memory()
    remote, local = [], []
    for handle in map(_get, range(_count())):
        name = _buffer_name(_buffer_type(handle)).decode()
        # ggml cannot forget a server that an earlier load named, and aborts if it is asked about one that has gone.
        if name.startswith("RPC"):
            remote += [_describe(handle, free)[0] for endpoint in endpoints if name.endswith(f"[{endpoint}]")][:1]
        elif (found := _describe(handle, free))[1].type in (_DISCRETE, _INTEGRATED):
            local.append(found)
    best = min((properties.type for _, properties in local), default=_DISCRETE)
    cards = [properties.card for _, properties in local]
    devices = [
        replace(device, default=properties.type == best and not (properties.card and properties.card in cards[:index]))
        for index, (device, properties) in enumerate(local)
    ]
    bf16 = b"AVX512_BF16 = 1" in llama_cpp.llama_print_system_info()
    kernels = installed_kernels()
    return Machine(
        usable_cores(),
        free,
        limit,
        (*remote, *devices),
        has_nvidia_driver(),
        bf16,
        kernels.instruction_sets,
        kernels.why_none,
    )


def device_handle(device: Device) -> int:
    handle: int = _by_name(device.name.encode())
    return handle


def buffer_handle(device: Device | None) -> int:
    """A device's memory, or with None the CPU's."""
    handle: int = _buffer_type(device_handle(device)) if device else _cpu_buffer_type()
    return handle


@functools.cache
def set_numa(strategy: str) -> None:
    initialise()
    llama_cpp.llama_numa_init(_NUMA[strategy])


def _describe(handle: int, host_free: int) -> tuple[Device, _Properties]:
    found = _Properties()
    _properties(handle, byref(found))
    # A device that reports no memory at all uses the host's.
    free, total = (found.free, found.total) if found.total else (host_free, host_free)
    description = (found.description or b"").decode(errors="replace").strip()
    name, buffer = found.name.decode(), _buffer_name(_buffer_type(handle)).decode()
    # Metal calls itself a discrete device, and a Mac's memory is one pool all the same.
    shares_ram = found.type == _INTEGRATED or not found.total or description.startswith("Apple")
    # An integrated GPU that has more than the host has been given a part of the RAM for itself.
    shares_ram = shares_ram and total <= host_memory()[1]
    return Device(name, description, free, total, buffer, shares_ram=shares_ram), found


@functools.cache
def _load_extra_backend() -> None:
    # llama.cpp reads this variable only in a build that has no backend linked in.
    if (path := os.environ.get("GGML_BACKEND_PATH")) and not _load_backend(os.fsencode(path)):
        raise LoadError(f"GGML_BACKEND_PATH: {path} is not a ggml backend that this build can load.")


def _add_rpc_server(endpoint: str) -> None:
    if not _backend(b"RPC"):
        raise LoadError('--rpc needs a build with the RPC backend: make install CMAKE_ARGS="-DGGML_RPC=ON".')
    host, _, port = endpoint.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise LoadError(f"--rpc: cannot reach {endpoint}, which should be HOST:PORT ({error}).") from None
    _register_rpc_server(endpoint)


@functools.cache
def _register_rpc_server(endpoint: str) -> None:
    add = CFUNCTYPE(Pointer, c_char_p)(_backend_function(_backend(b"RPC"), b"ggml_backend_rpc_add_server"))
    if not (server := add(endpoint.encode())):
        raise LoadError(f"--rpc: {endpoint} offers no device, or speaks another version of the protocol.")
    _register(server)
