"""A llama.cpp context: the `Target` of a real model, and the memory of a model drafter."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import llama_cpp
import numpy as np

from speculative.errors import EvaluationError, InputError, LoadError, MemoryFullError, OutOfStepError
from speculative.kernels.positions import show_positions
from speculative.llama.adapters import apply_adapters
from speculative.llama.assertions import surviving
from speculative.llama.model import Model
from speculative.llama.positions import Positions, split_state
from speculative.llama.runtime import collected_errors, first_cause, installed_kernels
from speculative.llama.samplers import leading_tokens
from speculative.llama.state import CacheLayout, convert_state
from speculative.llama.threads import ThreadPools
from speculative.sequence import Blob
from speculative.target import Hidden, Rows, Span, Traits
from speculative.tiles import TileRows, is_stand_in

_FLOATS = ctypes.POINTER(ctypes.c_float)
_BYTES = ctypes.POINTER(ctypes.c_uint8)
DECODE, ENCODE = llama_cpp.LLAMA_PROCESS_TYPE_DECODE, llama_cpp.LLAMA_PROCESS_TYPE_ENCODE
_NO_ROOM = 1  # from llama_process


class _OnDevice(bytes):
    """A state without its tensors, which llama.cpp keeps in a buffer of the sequence's own."""


class Context:
    """Checks every argument that would make llama.cpp abort, and that it would take without a word."""

    def __init__(
        self,
        model: Model,
        params: llama_cpp.llama_context_params,
        *,
        head_of: "Context | None" = None,
        threads: ThreadPools | None = None,
        pipelined: bool = False,
    ) -> None:
        """With `head_of`, this is that target's MTP head. Make it first: a head can empty the target's cache."""
        _check_params(params)
        if head_of:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
            params.ctx_other = head_of._handle

        def make() -> Any:
            with installed_kernels().computing(model.kernels):
                return llama_cpp.llama_init_from_model(model.handle, params)

        with collected_errors() as errors:
            handle = surviving(make, f"Cannot make a context for {model.path.name}")
        if not handle:
            raise LoadError(f"Cannot make a context for {model.path.name}: {first_cause(errors)}")
        self.model = model
        self._handle: Any = handle
        self._memory: Any = llama_cpp.llama_get_memory(handle)
        self._batch: Any = llama_cpp.llama_batch_ext_init(handle)
        # The finaliser holds what must outlive this context.
        self._owners: list[object] = [model, head_of, threads]
        if model.kernels.ours:
            self._owners += show_positions(llama_cpp.llama_cpp._lib, self._memory)
        self._free = weakref.finalize(self, _free, handle, self._batch, self._owners)
        self.traits = replace(_read_traits(model, handle, params), pipelined=pipelined)
        if threads:
            threads.attach(handle)
        self._layout = _cache_layout(model, params)
        self._positions = [Positions() for _ in range(self.traits.n_seq)]
        self._is_head = head_of is not None
        self._hidden_rows: Literal["none", "outputs", "tokens"] = "outputs" if head_of else "none"
        self._picks = self._keeps_on_device = False
        self.shares_cache = False
        # Adds to a pass's results what a trained drafter reads of it.
        self.tap: Callable[[list[Span], list[Rows]], list[Rows]] = lambda _, results: results
        if head_of:
            self.shares_cache = llama_cpp.llama_get_ctx_other(handle) == head_of._handle
            # An assistant needs only the last row. To give all, the target would run its last layers for all.
            llama_cpp.llama_set_embeddings_nextn(head_of._handle, True, self.shares_cache)
            llama_cpp.llama_set_embeddings_nextn(handle, True, True)
            head_of._hidden_rows = "outputs" if self.shares_cache else "tokens"

    def pick_on_device(self, count: int) -> None:
        """From now on only each row's `count` leading logits come to the host, if the device can pick them."""
        samplers = [leading_tokens(count) for _ in range(self.traits.n_seq)]
        self._owners += samplers
        # Every sequence gets the same answer.
        for seq, sampler in enumerate(samplers):
            self._picks = llama_cpp.llama_set_sampler(self._handle, seq, sampler.handle)

    def keep_brief_states_on_device(self) -> None:
        """Takes their memory now, while a lack of it can still be survived. Every sequence must be empty."""
        self._keeps_on_device = True
        for seq in range(self.traits.n_seq):
            self.evaluate([Span(seq, 0, [0], 0)])
            surviving(functools.partial(self.save, seq, partial=True, brief=True), "Cannot keep a rollback's state")
            self.trim(seq, 0)

    def use_head(self, index: int) -> None:
        """Of a chain of MTP heads, run this one from now on."""
        if not 0 <= index < self.model.n_heads_chained:
            raise InputError(f"The model has no MTP head {index}.")
        llama_cpp.llama_set_nextn_layer_offset(self._handle, index)

    def evaluate(self, spans: list[Span], hidden: Hidden | None = None, unwanted: range = range(0)) -> list[Rows]:
        """An MTP head takes a `hidden` row for each token, and gives one for each output.

        Our kernels spare themselves the logits of `unwanted` tokens, and give minus infinity.
        """
        self._check_pass(spans, hidden)
        self._fill(spans, hidden)
        if self.model.adapters:
            apply_adapters(self.model, self._handle, spans[0].adapters)
        if any(span.rows for span in spans):
            tile = spans[0].tile
            self._process(unwanted, both_ways=bool(tile and not tile.layout.causal) and not self._is_head)
        for span in spans:
            self._positions[span.seq].add(span)
        return self.tap(spans, self._results(spans))

    def length(self, seq: int) -> int:
        last = int(llama_cpp.llama_memory_seq_pos_max(self._memory, self._checked(seq)))
        return self._positions[seq].cell(last + 1)

    def oldest(self, seq: int) -> int:
        first = max(0, int(llama_cpp.llama_memory_seq_pos_min(self._memory, self._checked(seq))))
        # A window is counted in positions. Callers add its size in cells, and must arrive where it really ends.
        reach = max(0, self.traits.n_swa - 1)
        return first and self._positions[seq].cell(first + reach) - reach

    def trim(self, seq: int, length: int) -> bool:
        positions = self._positions[self._checked(seq)]
        trimmed = positions.can_trim(length) and bool(
            llama_cpp.llama_memory_seq_rm(self._memory, seq, positions.position(length), -1)
        )
        if trimmed:
            positions.trim(length)
        return trimmed

    def save(self, seq: int, *, partial: bool, brief: bool = False) -> Blob:
        on_device = brief and partial and self._keeps_on_device and self.length(seq) > 0
        flags = _flags(partial, on_device)
        size = llama_cpp.llama_state_seq_get_size_ext(self._handle, self._checked(seq), flags)
        # A partial state goes back only into a sequence that still has these folds.
        trailer = b"" if partial else self._positions[seq].trailer()
        state = np.empty(size + len(trailer), np.uint8)
        state.data[size:] = trailer
        out: Any = state.ctypes.data_as(_BYTES)
        if llama_cpp.llama_state_seq_get_data_ext(self._handle, out, size, seq, flags) != size:
            raise EvaluationError("llama.cpp failed to save a sequence.")
        return _OnDevice(state.data) if on_device else state.data.toreadonly()

    def load(self, seq: int, state: Blob, *, partial: bool) -> bool:
        """It also takes the state of a context with another flash attention setting or another float type."""
        if not partial:
            state, self._positions[self._checked(seq)] = split_state(state)
        if self._set_state(self._checked(seq), state, partial):
            return True
        converted = None if isinstance(state, _OnDevice) else convert_state(state, self._layout)
        return converted is not None and self._set_state(seq, converted, partial)

    def share(self, source: int, destination: int) -> bool:
        if not self.traits.shares_cells:
            return False
        recurrent_state = self.save(source, partial=True) if self.traits.recurrent else None
        llama_cpp.llama_memory_seq_cp(self._memory, self._checked(source), self._checked(destination), -1, -1)
        self._positions[destination] = Positions(list(self._positions[source].folds))
        # A shared recurrent cell would miss the source's pending rollback.
        return recurrent_state is None or self.load(destination, recurrent_state, partial=True)

    def close(self) -> None:
        if self._free.alive:
            self._free()
            # The weights go with the last context that uses them.
            del self.model

    def _process(self, unwanted: range, *, kind: int = DECODE, both_ways: bool = False) -> None:
        """With `both_ways`, each row also sees those after it."""
        if both_ways:
            llama_cpp.llama_set_causal_attn(self._handle, False)
        with installed_kernels().computing(self.model.kernels, self.traits.n_vocab, unwanted):
            code = llama_cpp.llama_process(self._handle, kind, self._batch)
        llama_cpp.llama_synchronize(self._handle)
        if both_ways:
            llama_cpp.llama_set_causal_attn(self._handle, True)
        if code == _NO_ROOM:
            raise MemoryFullError("The context has no room for this pass.")
        if code:
            raise EvaluationError(f"llama.cpp failed to evaluate a pass (code {code}).")

    def _set_state(self, seq: int, state: Blob, partial: bool) -> bool:
        if not len(state):
            return False
        source: Any = np.frombuffer(state, np.uint8).ctypes.data_as(_BYTES)
        flags = _flags(partial, isinstance(state, _OnDevice))
        with collected_errors():
            read = llama_cpp.llama_state_seq_set_data_ext(self._handle, source, len(state), seq, flags)
        return int(read) == len(state)

    def _checked(self, seq: int) -> int:
        if not self._free.alive:
            raise InputError("The context is closed.")
        if not 0 <= seq < self.traits.n_seq:
            raise InputError(f"The sequence id {seq} is out of range: there are {self.traits.n_seq}.")
        return seq

    def _check_pass(self, spans: list[Span], hidden: Hidden | None) -> None:
        traits, rows = self.traits, sum(len(span.tokens) for span in spans)
        if not 0 < rows <= traits.n_batch or sum(span.outputs for span in spans) > traits.n_outputs:
            raise InputError(f"A pass takes 1 to {traits.n_batch} rows, at most {traits.n_outputs} with logits.")
        if len({span.seq for span in spans}) < len(spans):
            raise InputError("A pass takes one span of a sequence.")
        if self._is_head and (hidden is None or hidden.shape != (rows, self.model.hidden_width)):
            raise InputError("An MTP head needs a hidden row for each token.")
        for span in spans:
            if not span.tokens or not 0 <= span.outputs <= len(span.tokens):
                raise InputError("A span needs a token, and one for each output.")
            if span.tile and (len(spans) > 1 or (rows > traits.n_ubatch and not span.tile.layout.causal)):
                raise InputError("A tile takes a pass of its own, and one micro-batch if its cells see each other.")
            # Models with M-RoPE would accept a gap, and answer wrongly.
            if span.start != self.length(span.seq):
                raise OutOfStepError(f"Sequence {span.seq} stands at {self.length(span.seq)}, not {span.start}.")

    def _fill(self, spans: list[Span], hidden: Hidden | None) -> None:
        batch, position, before = self._batch, llama_cpp.llama_pos(), 0
        pointer: Any = ctypes.pointer(position)
        llama_cpp.llama_batch_ext_clear(batch)
        for span in spans:
            position.value = self._positions[span.seq].start_of(span)
            for index, token in enumerate(span.tokens):
                if span.tile:
                    row = self._add_tile_row(span.seq, span.tile, index, position.value)
                elif is_stand_in(token):
                    continue
                elif (row := llama_cpp.llama_batch_ext_add_token(batch, span.seq, token)) < 0:
                    raise InputError(f"llama.cpp refused the token id {token}.")
                else:
                    llama_cpp.llama_batch_ext_set_pos(batch, row, pointer)
                    position.value += 1
                if index >= len(span.tokens) - span.outputs:
                    llama_cpp.llama_batch_ext_set_output_logits(batch, row, True)
                if hidden is not None:
                    values = np.ascontiguousarray(hidden[before + index], np.float32)
                    llama_cpp.llama_batch_ext_set_embd_state(batch, row, as_input(values))
            before += len(span.tokens)

    def _add_tile_row(self, seq: int, tile: TileRows, index: int, start: int) -> int:
        layout, cell = tile.layout, tile.first + index
        if (row := int(llama_cpp.llama_batch_ext_add_embd(self._batch, seq, as_input(tile.rows[index])))) < 0:
            raise InputError("llama.cpp refused an image's row.")
        coordinates: Any = (llama_cpp.llama_pos * 4)(*(layout.origin[cell] + start * layout.slope[cell]).tolist())
        llama_cpp.llama_batch_ext_set_pos(self._batch, row, coordinates)
        return row

    def _results(self, spans: list[Span]) -> list[Rows]:
        outputs = [span.outputs for span in spans]
        if self._picks:
            results = self._picked(spans)
        else:
            results = [Rows(own) for own in self._rows(llama_cpp.llama_get_logits, outputs, self.traits.n_vocab)]
        if self._hidden_rows == "none":
            return results
        counts = outputs if self._hidden_rows == "outputs" else [span.rows for span in spans]
        hidden = self._rows(llama_cpp.llama_get_embeddings_nextn, counts, self.model.hidden_width)
        return [Rows(rows.logits, own, rows.tokens) for rows, own in zip(results, hidden, strict=True)]

    def _picked(self, spans: list[Span]) -> list[Rows]:
        def read(values: Any, rows: range) -> Any:
            count = llama_cpp.llama_get_sampled_logits_count_ith
            return np.array([np.ctypeslib.as_array(values(self._handle, r), (count(self._handle, r),)) for r in rows])

        results, end = [], 0
        for span in spans:
            end += span.rows
            rows = range(end - span.outputs, end)
            logits = read(llama_cpp.llama_get_sampled_logits_ith, rows)
            results.append(Rows(logits, None, read(llama_cpp.llama_get_sampled_candidates_ith, rows)))
        return results

    def _rows(self, read: Any, counts: list[int], width: int) -> list[Hidden]:
        """Views into one of llama.cpp's output buffers, `counts[i]` rows for span i."""
        total = sum(counts)
        if not total:
            return [np.empty((0, width), np.float32)] * len(counts)
        pointer = read(self._handle)
        if not pointer:
            raise EvaluationError("llama.cpp gave no output for a pass.")
        rows = np.ctypeslib.as_array(pointer, (total, width))
        rows.flags.writeable = False
        views, start = [], 0
        for count in counts:
            views.append(rows[start : start + count])
            start += count
        return views


def as_input(row: Hidden) -> Any:
    """One contiguous row, for a batch to copy."""
    return llama_cpp.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))


def _check_params(params: llama_cpp.llama_context_params) -> None:
    n_ubatch = min(params.n_ubatch, params.n_batch, params.n_ctx or params.n_batch)
    if params.n_rs_seq and n_ubatch <= params.n_rs_seq + 1:
        raise LoadError(
            f"LLAMA_N_RS_SEQ={params.n_rs_seq} needs a micro-batch of at least {params.n_rs_seq + 2}, not {n_ubatch}."
        )
    if min(params.n_outputs_max or params.n_batch, params.n_batch, params.n_ctx or params.n_batch) < params.n_seq_max:
        raise LoadError(f"{params.n_seq_max} slots need a batch and a context of at least as many tokens.")


def _read_traits(model: Model, handle: Any, params: llama_cpp.llama_context_params) -> Traits:
    # To plan a pass of several micro-batches, llama.cpp tries them out in the window's cells. Where one takes a cell
    # from an earlier one, it drops all older positions for good, and the earlier one then runs without them.
    n_batch = (llama_cpp.llama_n_ubatch if _has_window(model) else llama_cpp.llama_n_batch)(handle)
    n_seq = llama_cpp.llama_n_seq_max(handle)
    unified = bool(params.kv_unified) or n_seq == 1
    return Traits(
        n_vocab=model.n_vocab,
        n_ctx=llama_cpp.llama_n_ctx(handle),
        n_ctx_seq=llama_cpp.llama_n_ctx_seq(handle),
        n_seq=n_seq,
        unified=unified,
        n_batch=n_batch,
        n_ubatch=llama_cpp.llama_n_ubatch(handle),
        n_outputs=min(params.n_outputs_max or n_batch, n_batch),
        recurrent=model.recurrent,
        n_rs_seq=llama_cpp.llama_n_rs_seq(handle),
        n_swa=model.n_swa,
        attends=not llama_cpp.llama_model_is_recurrent(model.handle),
        # Separate caches put the copy off until the next pass, and DeepSeek 4's are always separate.
        # A window never reuses a shared cell.
        shares_cells=unified and not _has_window(model),
        # With several in a pass, its graph writes one sequence's recurrent state over another's.
        shares_passes=model.architecture != "plamo2",
    )


def _cache_layout(model: Model, params: llama_cpp.llama_context_params) -> CacheLayout:
    # The cache is laid out before `auto` is resolved, as for flash attention. Grok never has that.
    flash = params.flash_attn_type != llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED and model.architecture != "grok"
    latent = model.metadata.get(f"{model.architecture}.attention.key_length_mla", "0") != "0"
    return CacheLayout(params.type_k, params.type_v, v_transposed=not flash, has_v=not latent)


def _has_window(model: Model) -> bool:
    # DeepSeek 4 counts as recurrent, and reports no window although it has one.
    return model.n_swa > 0 or (model.recurrent and f"{model.architecture}.attention.sliding_window" in model.metadata)


def _flags(partial: bool, on_device: bool) -> int:
    return (
        partial * llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY | on_device * llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
    )


def _free(handle: Any, batch: Any, owners: list[object]) -> None:
    llama_cpp.llama_batch_ext_free(batch)
    llama_cpp.llama_free(handle)
    owners.clear()
