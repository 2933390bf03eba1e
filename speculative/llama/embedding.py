"""A llama.cpp context that turns whole texts into vectors or scores."""

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from speculative.adapters import AdapterSet
from speculative.errors import EvaluationError, InputError, LoadError
from speculative.llama.adapters import apply_adapters
from speculative.llama.assertions import surviving
from speculative.llama.model import Model
from speculative.llama.runtime import collected_errors, first_cause, installed_kernels
from speculative.llama.segments import SegmentRows
from speculative.llama.threads import dismiss_team
from speculative.settings.embedding import Pooling

Vector = NDArray[np.float32]

# In the order of llama.cpp's enum.
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
_FLOATS = ctypes.POINTER(ctypes.c_float)
_WHOLE = slice(None)


@dataclass(frozen=True)
class Passage:
    """What gets one vector or one score: a text, or a query and a document."""

    tokens: Sequence[int]
    # Where the document begins, if it is the second text of a pair.
    second: int | None = None

    def __len__(self) -> int:
        return len(self.tokens)


class EmbeddingContext:
    def __init__(
        self,
        model: Model,
        params: llama_cpp.llama_context_params,
        pooling: Pooling,
        segments: SegmentRows | None,
        adapters: AdapterSet,
    ) -> None:
        params.embeddings, params.pooling_type = True, POOLINGS.index(pooling)
        # Every row is an output, and a lower limit aborts.
        params.n_outputs_max = 0

        def make() -> Any:
            with installed_kernels().computing(model.kernels):
                return llama_cpp.llama_init_from_model(model.handle, params)

        failure = f"Cannot make a context to embed with {model.path.name}"
        with collected_errors() as errors:
            handle = surviving(make, failure)
        if not handle:
            raise LoadError(f"{failure}: {first_cause(errors)}")
        self._handle: Any = handle
        self._batch: Any = llama_cpp.llama_batch_ext_init(handle)
        self._free = weakref.finalize(self, _free, handle, self._batch, model)
        apply_adapters(model, handle, adapters)
        self._kernels, self._pooling, self._segments = model.kernels, pooling, segments
        self.width = 1 if pooling == "rank" else model.hidden_width

    def evaluate(self, passages: Sequence[Passage], rows: slice = _WHOLE) -> list[Vector]:
        """One pass, whose sizes the caller has checked. With no pooling, a result has a row for each token.

        With `rows`, it reads that piece of a single text, after the pieces before it.
        """
        if not self._free.alive:
            raise InputError("The embedder is closed.")
        self._fill(passages, rows)
        if not rows.start and (memory := llama_cpp.llama_get_memory(self._handle)):
            llama_cpp.llama_memory_clear(memory, False)
        try:
            with installed_kernels().computing(self._kernels):
                code = llama_cpp.llama_process(self._handle, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch)
            if code:
                raise EvaluationError(f"llama.cpp failed to evaluate a pass (code {code}).")
            return self._results(passages)
        finally:
            dismiss_team()

    def close(self) -> None:
        self._free()

    def _fill(self, passages: Sequence[Passage], piece: slice) -> None:
        batch, position = self._batch, llama_cpp.llama_pos()
        pointer: Any = ctypes.pointer(position)
        llama_cpp.llama_batch_ext_clear(batch)
        for seq, passage in enumerate(passages):
            rows = self._segments.of(passage.tokens, passage.second) if self._segments else None
            for position.value, token in enumerate(passage.tokens[piece], piece.start or 0):
                if rows is None:
                    row = llama_cpp.llama_batch_ext_add_token(batch, seq, token)
                else:
                    values = llama_cpp.llama_embd(rows[position.value].ctypes.data_as(_FLOATS), 1, rows.shape[1])
                    row = llama_cpp.llama_batch_ext_add_embd(batch, seq, values)
                if row < 0:
                    raise InputError(f"llama.cpp refused the token id {token}.")
                llama_cpp.llama_batch_ext_set_pos(batch, row, pointer)
                llama_cpp.llama_batch_ext_set_output_embd(batch, row, True)

    def _results(self, passages: Sequence[Passage]) -> list[Vector]:
        if self._pooling != "none":
            pointers = (llama_cpp.llama_get_embeddings_seq(self._handle, seq) for seq in range(len(passages)))
            return [_copy(pointer, self.width) for pointer in pointers]
        ends = np.cumsum([len(passage) for passage in passages])
        return np.split(_copy(llama_cpp.llama_get_embeddings(self._handle), int(ends[-1]), self.width), ends[:-1])


def _copy(pointer: Any, *shape: int) -> Vector:
    if not pointer:
        raise EvaluationError("llama.cpp gave no output for a pass.")
    values: Vector = np.ctypeslib.as_array(pointer, shape).copy()
    if not np.isfinite(values).all():
        raise EvaluationError("The model's output is not numbers: its file may be at fault.")
    return values


def _free(handle: Any, batch: Any, _model: Model) -> None:
    llama_cpp.llama_batch_ext_free(batch)
    llama_cpp.llama_free(handle)
