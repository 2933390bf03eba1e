"""Attention, against NumPy in float64."""

import os
from ctypes import CDLL
from dataclasses import dataclass, replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize
from hypothesis import given, settings
from hypothesis import strategies as st

from speculative.kernel_builds import library_name
from speculative.kernels.loader import FOLDER
from tests.support.operations import Operations, ggml, same_bits

KINDS = (Type.F16, Type.BF16, Type.Q8_0)
# Of keys and of values. The last is DeepSeek's.
WIDTHS = [(32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)]

_SPREADS = [(500, 1), (40, 50), (300, 512)]


@dataclass(frozen=True)
class Case:
    """Queries, keys and values are [stream, token or cell, head, width]. The mask is [stream, token, cell]."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    mask: np.ndarray
    kinds: tuple = (Type.F16, Type.F16)
    cap: float = 0.0
    sinks: np.ndarray | None = None
    # Each stream's list of cells, where all streams share one cache.
    cells: np.ndarray | None = None
    # [stream, cell]
    positions: np.ndarray | None = None

    def stored(self):
        return [
            (quantize(each, kind).view(np.uint8), kind)
            for each, kind in zip((self.keys, self.values), self.kinds, strict=True)
        ]

    def run(self, kernels, threads=1):
        with Operations(kernels, threads) as ops:
            tensors = [ops.tensor(self.queries), *(ops.tensor(*each) for each in self.stored())]
            if self.positions is not None:
                ops.show_positions(tensors[1], self.positions)
            inputs = [ops.op("permute", tensor, 0, 2, 1, 3) for tensor in tensors]
            inputs += [ops.tensor(self.mask[:, None].astype(np.float16))]
            inputs += [] if self.cells is None else [ops.tensor(self.cells.astype(np.int32))]
            name = "flash_attn_ext" if self.cells is None else "flash_attn_ext_rows"
            result = ops.op(name, *inputs, self.queries.shape[-1] ** -0.5, 0.0, self.cap)
            if self.sinks is not None:
                ggml("flash_attn_ext_add_sinks", result, ops.tensor(self.sinks))
            return ops.values(result)

    def expected(self):
        share = self.queries.shape[2] // self.keys.shape[2]
        keys, values = (dequantize(*each).astype(np.float64).repeat(share, 2) for each in self.stored())
        scores = np.einsum("sthw,schw->sthc", self.queries, keys) * self.queries.shape[-1] ** -0.5
        scores = (self.cap * np.tanh(scores / self.cap) if self.cap else scores) + self.mask[:, :, None]
        sinks = -np.inf if self.sinks is None else self.sinks[:, None]
        top = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - top)
        return np.einsum("sthc,schw->sthw", weights / (weights.sum(-1, keepdims=True) + np.exp(sinks - top)), values)


def random_mask(rng, tokens, cells, window):
    """Sequences of unequal length, whose cells are scattered among holes, or lie in a ring."""
    owners = rng.integers(-1, 3, cells)
    owners[:3] = range(3)
    positions = rng.permutation(cells) if rng.random() < 0.5 else np.roll(np.arange(cells), rng.integers(cells))
    chosen = rng.choice(np.flatnonzero(owners >= 0), tokens)
    chosen = chosen[np.lexsort((positions[chosen], owners[chosen]))]
    ages = positions[chosen, None] - positions
    return np.where((owners == owners[chosen, None]) & (ages >= 0) & (ages < window), 0.0, -np.inf)


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    key_width, value_width = draw(st.sampled_from(WIDTHS))
    streams, tokens, cells = draw(st.integers(1, 2)), draw(st.integers(1, 40)), draw(st.integers(3, 150))
    kv_heads, share = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 8]))
    window = draw(st.sampled_from([1, 20, 1000]))
    return Case(
        # Sharp queries put scores hundreds apart.
        rng.standard_normal((streams, tokens, kv_heads * share, key_width), np.float32)
        * draw(st.sampled_from([0, 1, 40])),
        rng.standard_normal((streams, cells, kv_heads, key_width), np.float32),
        rng.standard_normal((streams, cells, kv_heads, value_width), np.float32),
        np.stack([random_mask(rng, tokens, cells, window) for _ in range(streams)]),
        (draw(st.sampled_from(KINDS)), draw(st.sampled_from(KINDS))),
        draw(st.sampled_from([0.0, 0.0, 30.0])),
        rng.standard_normal(kv_heads * share, np.float32) if draw(st.booleans()) else None,
        # Unknown, in one block, in a few with many ties, or in a block each.
        positions=draw(
            st.sampled_from([None, *(rng.integers(-1, n, (streams, cells)) * step for n, step in _SPREADS)])
        ),
    )


def plain_case(tokens, cells, width=64, heads=4, kv_heads=2):
    rng = np.random.default_rng(0)
    shapes = (1, tokens, heads, width), *[(1, cells, kv_heads, width)] * 2
    causal = np.triu(np.full((1, tokens, cells), -np.inf), cells - tokens + 1)
    return Case(*(rng.standard_normal(shape, np.float32) for shape in shapes), causal, positions=np.arange(cells)[None])


def assert_right(case, kernels):
    # A score's own rounding grows with it.
    bound = 4e-6 * (1 + np.abs(case.queries).max())
    np.testing.assert_allclose(case.run(kernels), case.expected(), rtol=0, atol=bound)


@settings(max_examples=50)
@given(cases())
def test_attention_is_right(kernels, case):
    assert_right(case, kernels)


@pytest.mark.parametrize(("tokens", "cells", "width"), [(1, 9000, 64), (200, 260, 80), (5, 40, 16)])
def test_long_prompts_deep_contexts_and_odd_widths_are_right(kernels, tokens, cells, width):
    assert_right(plain_case(tokens, cells, width), kernels)


def test_more_cells_at_one_position_than_scores_are_kept_for_give_the_same_bits(kernels):
    case = replace(plain_case(24, 2300, 32), positions=None)
    assert_right(case, kernels)
    alone = replace(case, queries=case.queries[:, -1:], mask=case.mask[:, -1:])
    assert same_bits(alone.run(kernels)[:, 0], case.run(kernels)[:, -1])


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(16, 4, 128), (24, 4, 256), (16, 2, 256)])
def test_sixteen_threads_read_each_cell_once_and_give_the_bits_of_one(kernels, heads, kv_heads, width):
    case, cells = plain_case(1, 5000, width, heads, kv_heads), 5000
    count = CDLL(os.environ.get("KERNELS_UNDER_TEST") or FOLDER / f"{library_name(kernels)}.abi3.so").forerun_cells_read
    before = count()
    shared = case.run(kernels, threads=16)
    assert count() - before == cells * kv_heads
    assert same_bits(shared, case.run(kernels))


def test_a_finite_mask_is_a_bias(kernels):
    case = plain_case(6, 50)
    assert_right(replace(case, mask=case.mask + np.random.default_rng(1).integers(-3, 1, case.mask.shape)), kernels)


@settings(max_examples=30)
@given(cases(), st.integers(0, 2**32 - 1).map(np.random.default_rng))
def test_a_token_has_the_same_bits_alone_wherever_its_cells_lie_and_whatever_the_others_hold(kernels, case, rng):
    token, order = rng.integers(case.mask.shape[1]), rng.permutation(case.mask.shape[2])
    together = case.run(kernels, threads=2)[:, token]
    alone = replace(case, queries=case.queries[:, [token]], mask=case.mask[:, [token]][..., order])
    positions = None if case.positions is None else case.positions[:, order]
    moved = replace(alone, keys=case.keys[:, order], values=case.values[:, order], positions=positions)
    assert same_bits(moved.run(kernels)[:, 0], together)

    unseen = np.isinf(case.mask[:, token, :, None, None])
    spoilt = replace(case, keys=np.where(unseen, np.nan, case.keys), values=np.where(unseen, np.nan, case.values))
    with np.errstate(invalid="ignore"):
        assert same_bits(spoilt.run(kernels)[:, token], together)


def test_cells_with_equal_keys_are_added_in_one_order_too(kernels):
    case = replace(plain_case(1, 300), positions=None)
    case.keys[:, 100:], case.keys[..., :32] = case.keys[:, :1], 1
    assert same_bits(
        replace(case, keys=case.keys[:, ::-1], values=case.values[:, ::-1]).run(kernels), case.run(kernels)
    )


def test_streams_can_list_their_cells_in_a_shared_cache(kernels):
    case = replace(plain_case(3, 60), positions=40 * np.arange(60)[None])
    cells = np.array([np.arange(40) + 20, np.arange(40)[::-1] - 8]).clip(-1)
    mask = np.where(cells[:, None] < 0, -np.inf, case.mask[..., 20:][..., ::-1])
    listed = replace(case, queries=np.concatenate([case.queries, -case.queries]), mask=mask, cells=cells)
    apart = replace(listed, keys=case.keys[0, cells], values=case.values[0, cells], cells=None)
    apart = replace(apart, positions=case.positions[0, cells])

    assert_right(apart, kernels)
    assert same_bits(listed.run(kernels), apart.run(kernels))


def test_a_token_that_sees_nothing_gets_zeros(kernels):
    case = plain_case(2, 10)
    case.mask[:, 1] = -np.inf
    assert not case.run(kernels)[:, 1].any()
