"""llama.cpp's `mtmd`: how an image is cut into tiles, and the rows that each tile becomes."""

import ctypes
import functools
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from speculative.errors import EvaluationError, InputError, LoadError
from speculative.fit.plan import Plan
from speculative.llama.assertions import surviving
from speculative.llama.devices import device_handle
from speculative.llama.model import Model
from speculative.llama.params import context_params
from speculative.llama.runtime import collected_errors, first_cause, installed_kernels, log_callback
from speculative.llama.threads import dismiss_team
from speculative.tiles import Embeddings, Layout

# Height, width, and red, green and blue.
Pixels = NDArray[np.uint8]


@functools.cache
def _mtmd() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        raise LoadError("This build of llama.cpp cannot read images. Build it again with `make install`.") from None
    mtmd_cpp.mtmd_helper_log_set(log_callback, ctypes.c_void_p())
    return mtmd_cpp


@dataclass(frozen=True, eq=False)
class Chunks:
    """An image as mtmd has resized and cut it: tiles, and the text around them."""

    handles: list[Any]


class Projector:
    """Thread-safe, but for `encode`. Freed with its last reference."""

    def __init__(self, path: Path, model: Model, plan: Plan, most_cells: int) -> None:
        """`most_cells` stands for --image-max-tokens."""
        assert plan.projector is not None
        mtmd, least, device = _mtmd(), plan.settings.image_min_tokens, plan.projector.device
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device = device is not None, device and device_handle(device)
        params.n_threads, params.print_timings = plan.threads[1], False
        # The plan turns flash attention off for reasons that hold only for a KV cache.
        if plan.settings.flash_attn != "auto":
            params.flash_attn_type = context_params(plan).flash_attn_type
        params.image_min_tokens = min(least, most_cells) if most_cells > 0 else least
        params.image_max_tokens = most_cells
        failure = f"Cannot load the projector {path} for {model.path.name}"
        with collected_errors() as errors:
            handle = surviving(lambda: mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params), failure)
        if not handle:
            raise LoadError(f"{failure}: {first_cause(errors)}")
        # mtmd reads the model's vocabulary, so the finaliser holds the model.
        weakref.finalize(self, lambda _: mtmd.mtmd_free(handle), model)
        if not mtmd.mtmd_support_vision(handle):
            raise LoadError(f"{failure}: it reads only sound, and Forerun reads only images.")
        self.causal = not mtmd.mtmd_decode_use_non_causal(handle, None)
        self._handle = handle
        self._width = int(llama_cpp.llama_model_n_embd_inp(model.handle))
        self._kernels = model.kernels

    def measure(self, width: int, height: int) -> list[tuple[int, ...] | Layout]:
        """What any image of this size becomes: runs of tokens, and tiles. It needs no pixels, and so is quick."""
        chunks = self._cut(width, height, None)
        return [self._describe(chunk) for chunk in chunks.handles]

    def cut(self, pixels: Pixels) -> Chunks:
        height, width, _ = pixels.shape
        data = np.ascontiguousarray(pixels, np.uint8).reshape(3 * width * height)
        return self._cut(width, height, data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))

    def encode(self, chunks: Chunks, index: int) -> Embeddings:
        """`index` is a tile's, in what `measure` gives."""
        mtmd, chunk = _mtmd(), chunks.handles[index]
        with installed_kernels().computing(self._kernels):
            failed = mtmd.mtmd_encode_chunk(self._handle, chunk)
        dismiss_team()
        if failed:
            raise EvaluationError("llama.cpp failed to encode an image.")
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._handle), shape).copy()

    def _cut(self, width: int, height: int, data: Any) -> Chunks:
        mtmd = _mtmd()
        output, bitmap = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_bitmap_init(width, height, data)
        chunks = Chunks([])
        weakref.finalize(chunks, mtmd.mtmd_input_chunks_free, output)
        part = mtmd.mtmd_input_part(None, bitmap)
        failed = mtmd.mtmd_tokenize_from_parts(self._handle, output, ctypes.pointer(ctypes.pointer(part)), 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise InputError(f"This model cannot read an image of {width} x {height} pixels.")
        chunks.handles.extend(mtmd.mtmd_input_chunks_get(output, i) for i in range(mtmd.mtmd_input_chunks_size(output)))
        return chunks

    def _describe(self, chunk: Any) -> tuple[int, ...] | Layout:
        mtmd = _mtmd()
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            count = ctypes.c_size_t()
            return tuple(mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))[: count.value])

        def coordinates(start: int) -> NDArray[np.int32]:
            found = np.empty((mtmd.mtmd_input_chunk_get_n_tokens(chunk), 4), np.int32)
            out = found.ctypes.data_as(ctypes.POINTER(mtmd.mtmd_decoder_pos))
            mtmd.mtmd_helper_image_get_decoder_pos(mtmd.mtmd_input_chunk_get_tokens_image(chunk), start, out)
            # mtmd gives t, x, y, z, and a batch wants t, y, x, z.
            return np.ascontiguousarray(found[:, [0, 2, 1, 3]])

        origin = coordinates(0)
        return Layout(mtmd.mtmd_input_chunk_get_n_pos(chunk), origin, coordinates(1) - origin, self.causal)
