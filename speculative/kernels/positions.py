"""Shows our attention where llama.cpp keeps the position of each cell, which its C interface does not tell.

It calls exported C++ methods, so it holds only for the version that the loader accepts. In a kind of memory that is not
listed here, attention puts the cells in order by their content, which is slower.
"""

import ctypes
from collections.abc import Iterator
from ctypes import CDLL, CFUNCTYPE, POINTER, Structure, c_int, c_int64, c_uint32, c_void_p
from typing import Any

_CACHE = "llama_kv_cache"
_HYBRID = ("llama_memory_hybrid", "get_mem_attn")
# For each class of memory, the methods that give the parts which attention reads.
_PARTS = {
    "llama_kv_cache_iswa": [("llama_kv_cache_iswa", "get_base"), ("llama_kv_cache_iswa", "get_swa")],
    "llama_kv_cache_dsa": [("llama_kv_cache_dsa", "get_mla")],
    "llama_kv_cache_dsa_iswa": [("llama_kv_cache_dsa_iswa", "get_dsa"), ("llama_kv_cache_dsa_iswa", "get_swa")],
    "llama_kv_cache_msa": [("llama_kv_cache_msa", "get_base")],
    "llama_memory_hybrid": [_HYBRID],
    "llama_memory_hybrid_idx": [_HYBRID],
    "llama_memory_hybrid_iswa": [("llama_memory_hybrid_iswa", "get_mem_attn")],
}
# Offsets: of the vector `pos` in llama_kv_cells, and of `nb[2]` and `extra` in ggml_tensor.
_POSITIONS, _STREAM_BYTES, _EXTRA = 56, 64, 320


class _Vector(Structure):
    _fields_ = (("begin", c_void_p), ("end", c_void_p), ("capacity", c_void_p))


class CellPositions(Structure):
    """As in src/order.h. It must outlive the passes that read its tensor."""

    _fields_ = (("stream_bytes", c_int64), ("cells", c_int64), ("of_stream", POINTER(c_void_p)))

    @classmethod
    def attached(cls, tensor: int, stream_bytes: int, cells: int, arrays: list[int]) -> "CellPositions":
        own = cls(stream_bytes, cells, (c_void_p * len(arrays))(*arrays))
        c_void_p.from_address(tensor + _EXTRA).value = ctypes.addressof(own)
        return own


def show_positions(llama: CDLL, memory: int | None) -> list[CellPositions]:
    """For each layer of a context's memory whose keys are in RAM."""
    in_ram = CFUNCTYPE(ctypes.c_bool, c_void_p)(("ggml_backend_buffer_is_host", llama))
    shown = []
    for cache in _caches(llama, memory):
        cells, streams = (_method(llama, _CACHE, name, c_uint32, cache) for name in ("get_size", "get_n_stream"))
        own = (_method(llama, _CACHE, "get_cells", c_void_p, cache, stream) for stream in range(streams))
        vectors = [_Vector.from_address(each + _POSITIONS) for each in own]
        # Another C++ library lays its classes out differently.
        if any((vector.end or 0) - (vector.begin or 0) != 4 * cells for vector in vectors):
            continue
        for layer in _layers(llama, cache):
            keys = _method(llama, _CACHE, "get_k_storage", c_void_p, cache, layer)
            # An assistant reads the target's tensors, which have theirs already.
            if keys and in_ram(_pointer_at(keys + 8)) and not _pointer_at(keys + _EXTRA):
                stream_bytes = c_int64.from_address(keys + _STREAM_BYTES).value
                shown.append(CellPositions.attached(keys, stream_bytes, cells, [each.begin for each in vectors]))
    return shown


def _caches(llama: CDLL, memory: int | None) -> Iterator[int]:
    if not memory:
        return
    # The word before an object's virtual table leads to its class's name.
    kind = ctypes.string_at(_pointer_at(_pointer_at(_pointer_at(memory) - 8) + 8)).decode().lstrip("0123456789")
    if kind == _CACHE:
        yield memory
    for owner, name in _PARTS.get(kind, ()):
        yield from _caches(llama, _method(llama, owner, name, c_void_p, memory))


def _layers(llama: CDLL, cache: int) -> list[int]:
    vector = _method(llama, _CACHE, "get_layer_ids", _Vector, cache)
    layers = [c_uint32.from_address(at).value for at in range(vector.begin or 0, vector.end or 0, 4)]
    # C++'s `operator delete`.
    CFUNCTYPE(None, c_void_p)(("_ZdlPv", llama))(vector.begin)
    return layers


def _method(llama: CDLL, owner: str, name: str, result: Any, instance: int, *numbers: int) -> Any:
    symbol = f"_ZNK{len(owner)}{owner}{len(name)}{name}E{'i' * len(numbers) or 'v'}"
    return CFUNCTYPE(result, c_void_p, *[c_int] * len(numbers))((symbol, llama))(instance, *numbers)


def _pointer_at(address: int) -> int:
    return c_void_p.from_address(address).value or 0
