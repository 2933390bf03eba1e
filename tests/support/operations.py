"""Runs single ggml operations on the CPU backend, with our kernels or with ggml's, as llama.cpp would."""

import ctypes
from contextlib import ExitStack
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t
from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from speculative.fit.kernels import Kernels
from speculative.kernels.positions import CellPositions
from speculative.llama.ggml import Pointer, bind
from speculative.llama.runtime import installed_kernels

_OWN_TYPES = {np.dtype(np.float32): Type.F32, np.dtype(np.float16): Type.F16, np.dtype(np.int32): Type.I32}


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", Pointer), ("no_alloc", c_bool))


@cache
def _function(name, result, *kinds):
    return bind(f"ggml_{name}", result, *kinds)


def ggml(name, *arguments, result=Pointer):
    """Calls ggml_NAME. Integers and None are passed as 64 bits, floats as 32."""
    kinds = [
        c_float if isinstance(each, float) else c_int64 if isinstance(each, int) else type(each or Pointer())
        for each in arguments
    ]
    return _function(name, result, *kinds)(*arguments)


def same_bits(one, other):
    return np.array_equal(np.asarray(one).view(np.uint32), np.asarray(other).view(np.uint32))


class Operations:
    """Shapes are NumPy's, so ggml's reversed. A quantised array is its bytes."""

    def __init__(self, kernels, threads=1, *, beside_device=False):
        self._kernels = Kernels(kernels, "as set", beside_device)
        self._held = ExitStack()
        self._backend = ggml("backend_cpu_init")
        self._held.callback(ggml, "backend_free", self._backend)
        ggml("backend_cpu_set_n_threads", self._backend, threads)
        self._context = self._new_context()
        self._graphs, self._shown = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._held.close()

    def tensor(self, array, kind=None, *, buffer="CPU"):
        """`buffer` names a buffer type: ours is CPU_PANELS, and ggml packs into CPU_REPACK."""
        array = np.ascontiguousarray(array)
        kind = _OWN_TYPES[array.dtype] if kind is None else kind
        values, size = GGML_QUANT_SIZES[kind]
        shape = [array.shape[-1] * array.itemsize // size * values, *array.shape[-2::-1], 1, 1, 1][:4]
        context = self._new_context()
        tensor = ggml("new_tensor_4d", context, int(kind), *shape)
        with installed_kernels().loading(self._kernels, mapped=False):
            self._allocate(context, buffer)
            ggml("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
        return tensor

    def show_positions(self, keys, positions):
        """`positions` are [stream, cell]."""
        positions = np.ascontiguousarray(positions, np.int32)
        arrays, stream_bytes = [row.ctypes.data for row in positions], ggml("nbytes", keys) // len(positions)
        self._shown += [positions, CellPositions.attached(keys, stream_bytes, positions.shape[1], arrays)]

    def op(self, name, *arguments):
        return ggml(name, self._context, *arguments)

    def compute(self, result):
        if result not in self._graphs:
            self._graphs[result] = ggml("new_graph_custom", self._context, 32, 0)
            ggml("build_forward_expand", self._graphs[result], result)
            self._allocate(self._context, "CPU")
            # Whatever is left unwritten shows as NaN.
            ggml("backend_tensor_memset", result, 0xFF, 0, ggml("nbytes", result))
        with installed_kernels().computing(self._kernels):
            assert ggml("backend_graph_compute", self._backend, self._graphs[result], result=c_int) == 0

    def values(self, result, *, ours=True):
        self.compute(result)
        # The hook leaves the kernel that it chose in `extra`, the last field but for padding.
        assert bool(Pointer.from_address(result + 320).value) == ours
        # `ne` follows the type and the buffer.
        array = np.empty(list((c_int64 * 4).from_address(result + 16))[::-1], np.float32)
        ggml("backend_tensor_get", result, array.ctypes.data, 0, array.nbytes)
        return array

    def _new_context(self):
        context = bind("ggml_init", Pointer, _InitParams)(_InitParams(1 << 21, None, True))
        self._held.callback(ggml, "free", context)
        return context

    def _allocate(self, context, name):
        buffer = ggml("backend_alloc_ctx_tensors_from_buft", context, _buffer_types()[name])
        self._held.callback(ggml, "backend_buffer_free", buffer)


def _buffer_types():
    registry = ggml("backend_cpu_reg")
    address = ggml("backend_reg_get_proc_address", registry, c_char_p(b"ggml_backend_dev_get_extra_bufts"))
    extra = ctypes.CFUNCTYPE(POINTER(Pointer), Pointer)(address)(ggml("backend_reg_dev_get", registry, 0))
    types = [ggml("backend_cpu_buffer_type"), *iter(iter(extra).__next__, None)]
    return {ggml("backend_buft_name", each, result=c_char_p).decode(): each for each in types}


# Where each format keeps its f16 scales in a block.
_SCALES = {
    **dict.fromkeys((Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS), (0,)),
    **dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), (0, 2)),
    **dict.fromkeys((Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S), (0,)),
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q6_K: (208,),
    Type.MXFP4: (),
}


def random_weights(rng, kind, shape, fill=None):
    """The bytes of a tensor. Quantised blocks hold any codes, or the byte `fill`, under finite scales."""
    values, size = GGML_QUANT_SIZES[kind]
    if kind not in _SCALES:
        floats = rng.standard_normal(shape, np.float32)
        halves = floats.astype(np.float16) if kind == Type.F16 else (floats.view(np.uint32) >> 16).astype(np.uint16)
        return (floats if kind == Type.F32 else halves).view(np.uint8)
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in _SCALES[kind]:
        scales = 0.01 * rng.standard_normal((*blocks.shape[:-1], 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == Type.MXFP4:
        blocks[..., 0] = rng.integers(118, 130, blocks.shape[:-1])
    return blocks.reshape(*shape[:-1], -1)


# What our kernels multiply, as ggml names it.
WEIGHT_TYPES = (
    *("f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"),
    *("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs", "mxfp4"),
)
