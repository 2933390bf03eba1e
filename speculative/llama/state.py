"""Rewrites llama.cpp's state of a sequence for a context whose KV cache has another layout.

A state is a magic and a sequence id, a section for each KV cache, and then any recurrent state. Integers have four
bytes unless it says otherwise:

    section  the number of streams; for each, its number of cells and, unless that is 0, all of the following
    cells    for each: its position, 1, in some models 12 bytes more, its sequence id
    head     whether V is transposed, the number of layers, the rotations of K and of V
    K        for each layer: the type, the bytes in a row (8 bytes), a row for each cell
    V        as K; or, transposed: the type, the bytes in a value, the values in a row, a run of cells for each value
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from speculative.sequence import Blob

# By ggml's id. A quantised cache is rotated too, and is never converted.
_FLOATS = {0: "float32", 1: "float16", 30: "bfloat16"}
_START_BYTES = 8
_MOST_STREAMS = 256
_CELL_WORDS = (3, 6)
_COUNT = struct.Struct("=I")
_HEAD = struct.Struct("=4I")
_ROWS = struct.Struct("=iQ")
_COLUMNS = struct.Struct("=iII")


@dataclass(frozen=True)
class CacheLayout:
    # ggml's ids.
    type_k: int
    type_v: int
    # It is, without flash attention.
    v_transposed: bool
    # A cache of latent attention has only keys.
    has_v: bool


def convert_state(state: Blob, layout: CacheLayout) -> Blob | None:
    """None if there is nothing to convert. What is not understood is left as it is, for llama.cpp to judge."""
    data = memoryview(state)
    streams = list(_streams(data, layout.has_v))
    if all(stream.fits(layout) for stream in streams):
        return None
    converted, copied = bytearray(), 0
    for stream in streams:
        converted += data[copied : stream.start]
        converted += _HEAD.pack(layout.v_transposed, *stream.head[1:])
        for layer in stream.keys:
            converted += layer.rewritten(layout.type_k, transposed=False)
        for layer in stream.values:
            converted += layer.rewritten(layout.type_v, transposed=layout.v_transposed)
        copied = stream.end
    converted += data[copied:]
    return converted


@dataclass(frozen=True)
class _Layer:
    kind: int
    transposed: bool
    cells: int
    prefix: memoryview
    data: memoryview

    def converts_to(self, kind: int) -> bool:
        return self.kind in _FLOATS and kind in _FLOATS

    def rewritten(self, kind: int, *, transposed: bool) -> bytes:
        if not self.converts_to(kind) or (kind, transposed) == (self.kind, self.transposed):
            return b"".join((self.prefix, self.data))
        values = np.frombuffer(self.data, _dtype(self.kind))
        rows = values.reshape(-1, self.cells).T if self.transposed else values.reshape(self.cells, -1)
        if kind != self.kind:
            rows = rows.astype(np.float32)
            if _FLOATS[kind] == "float16":
                # The others reach further, and one infinity would turn every later row into NaN.
                np.clip(rows, np.finfo(np.float16).min, np.finfo(np.float16).max, out=rows)
            rows = rows.astype(_dtype(kind))
        width, size = rows.shape[1], rows.itemsize
        prefix = _COLUMNS.pack(kind, size, width) if transposed else _ROWS.pack(kind, size * width)
        return prefix + np.ascontiguousarray(rows.T if transposed else rows).tobytes()


@dataclass(frozen=True)
class _Stream:
    """A stream's bytes from its head on."""

    start: int
    end: int
    head: tuple[int, ...]
    keys: list[_Layer]
    values: list[_Layer]

    def fits(self, layout: CacheLayout) -> bool:
        kinds = {(layer.kind, layout.type_k) for layer in self.keys}
        kinds |= {(layer.kind, layout.type_v) for layer in self.values}
        return self.head[0] == layout.v_transposed and all(found == wanted for found, wanted in kinds)


class _NoSectionError(Exception):
    pass


@dataclass
class _Reader:
    data: memoryview
    at: int

    def take(self, size: int) -> memoryview:
        if self.at + size > len(self.data):
            raise _NoSectionError
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, form: struct.Struct) -> tuple[int, ...]:
        return form.unpack(self.take(form.size))


def _streams(data: memoryview, has_v: bool) -> Iterator[_Stream]:
    """Those that hold cells, up to the first bytes that are no section. A recurrent cell lists no sequence."""
    reader = _Reader(data, _START_BYTES)
    with suppress(_NoSectionError):
        while 0 < (count := reader.numbers(_COUNT)[0]) <= _MOST_STREAMS:
            for _ in range(count):
                if cells := reader.numbers(_COUNT)[0]:
                    stream = _stream_of_any_cells(reader, cells, has_v)
                    reader.at = stream.end
                    yield stream


def _stream_of_any_cells(reader: _Reader, cells: int, has_v: bool) -> _Stream:
    # The state does not say how large a cell is.
    for words in _CELL_WORDS:
        with suppress(_NoSectionError):
            return _stream(_Reader(reader.data, reader.at), cells, words, has_v)
    raise _NoSectionError


def _stream(reader: _Reader, cells: int, words: int, has_v: bool) -> _Stream:
    table = np.frombuffer(reader.take(4 * words * cells), np.int32).reshape(cells, words)
    start, head = reader.at, reader.numbers(_HEAD)
    transposed, layers = head[:2]
    if (table[:, 1] != 1).any() or (table[:, -1] != table[0, -1]).any() or transposed > 1:
        raise _NoSectionError
    keys = [_layer(reader, cells, transposed=False) for _ in range(layers)]
    values = [_layer(reader, cells, transposed=bool(transposed)) for _ in range(layers if has_v else 0)]
    return _Stream(start, reader.at, head, keys, values)


def _layer(reader: _Reader, cells: int, *, transposed: bool) -> _Layer:
    prefix = reader.take(_ROWS.size)
    if transposed:
        kind, size, width = _COLUMNS.unpack(prefix)
        row = size * width
    else:
        kind, row = _ROWS.unpack(prefix)
    if not row or (kind in _FLOATS and row % _dtype(kind).itemsize):
        raise _NoSectionError
    return _Layer(kind, transposed, cells, prefix, reader.take(row * cells))


def _dtype(kind: int) -> np.dtype[Any]:
    # This teaches NumPy bfloat16. Most processes never convert a state, and need not import it.
    import ml_dtypes  # noqa: F401

    return np.dtype(_FLOATS[kind])
