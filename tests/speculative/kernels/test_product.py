"""Matrix products, against NumPy on the weights as the gguf package decodes them."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize, quantize
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.operations import WEIGHT_TYPES, Operations, random_weights, same_bits

every_format = pytest.mark.parametrize(
    "kind", [Type[name.upper()] for name in sorted(WEIGHT_TYPES)], ids=lambda t: t.name
)
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
BUFFERS = ("CPU", "CPU_PANELS")


def block_of(kind):
    return max(8, GGML_QUANT_SIZES[kind][0])


def activations(rng, shape):
    """Whole numbers with a 127 in every 32, times a power of two for each token: rounding to bytes loses nothing."""
    x = rng.integers(-127, 128, shape).astype(np.float32)
    x[..., ::32] = 127 * rng.choice([-1, 1], x[..., ::32].shape)
    return x * np.exp2(rng.integers(-40, 40, (*shape[:-1], 1))).astype(np.float32)


def multiply(kernels, kind, weights, x, ids=None, *, buffer="CPU_PANELS", threads=1):
    with Operations(kernels, threads) as ops:
        tensors = ops.tensor(weights, kind, buffer=buffer), ops.tensor(x)
        return ops.values(
            ops.op("mul_mat", *tensors) if ids is None else ops.op("mul_mat_id", *tensors, ops.tensor(ids))
        )


def assert_product(found, weights, x, rounding=0.0):
    """To float32's precision, and `rounding` for each activation."""
    weights = weights.astype(np.float64).swapaxes(-1, -2)
    bound = (2e-6 * np.abs(x) + rounding) @ (np.abs(weights) + np.abs(weights).mean(-2, keepdims=True))
    assert (np.abs(found - x @ weights) <= bound).all()


@every_format
@settings(max_examples=20)
@given(seeds, st.integers(1, 5), st.integers(1, 50) | st.just(48), st.integers(1, 70), st.sampled_from(BUFFERS))
def test_a_product_of_any_shape_is_right(kernels, kind, rng, blocks, rows, tokens, buffer):
    width = blocks * block_of(kind)
    weights, x = random_weights(rng, kind, (rows, width)), activations(rng, (tokens, width))

    assert_product(multiply(kernels, kind, weights, x, buffer=buffer), dequantize(weights, kind), x)


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16], ids=lambda t: t.name)
@pytest.mark.parametrize("buffer", BUFFERS)
@pytest.mark.parametrize("rank", [1, 4, 12, 100])
def test_rows_as_short_as_an_adapters_are_right_and_do_not_depend_on_their_company(kernels, kind, buffer, rank):
    rng = np.random.default_rng(rank)
    weights, x = quantize(rng.normal(size=(48, rank)).astype(np.float32), kind), rng.normal(size=(40, rank))

    together = multiply(kernels, kind, weights, x.astype(np.float32), buffer=buffer, threads=2)
    alone = multiply(kernels, kind, weights, x[7:8].astype(np.float32), buffer=buffer)

    assert_product(together, dequantize(weights, kind), x)
    assert same_bits(alone, together[..., 7:8, :])


@every_format
@pytest.mark.parametrize("tokens", [2, 6])
def test_the_largest_codes_and_activations_overflow_nothing(kernels, kind, tokens):
    x = np.full((tokens, 512), 127, np.float32)
    x[::2] *= -1
    fills = (0x00, 0x7F, 0x80, 0x88, 0xFF)
    weights = np.concatenate([random_weights(np.random.default_rng(fill), kind, (16, 512), fill) for fill in fills])

    assert_product(multiply(kernels, kind, weights, x), dequantize(weights, kind), x)


@every_format
def test_an_activation_is_off_by_half_a_unit_at_most(kernels, kind):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 256), np.float32)
    x[1], x[2, 7] = 0, 1000
    weights = random_weights(rng, kind, (32, 256))
    half_unit = np.abs(x).max(-1, keepdims=True) / 254

    assert_product(multiply(kernels, kind, weights, x), dequantize(weights, kind), x, half_unit)


@every_format
def test_a_token_has_the_same_bits_in_any_company_layout_and_number_of_threads(kernels, kind):
    rng = np.random.default_rng(1)
    weights, x = random_weights(rng, kind, (48, 512)), rng.standard_normal((71, 512), np.float32)
    x[3, 5], x[4, 300] = np.nan, np.inf
    together = multiply(kernels, kind, weights, x, threads=2)[0, 0]

    assert not np.isfinite(together[3:5]).any()
    assert np.isfinite(np.delete(together, [3, 4], 0)).all()
    for count, buffer in zip(range(1, 11), BUFFERS * 5, strict=True):
        part = multiply(kernels, kind, weights, x[5 * count :][:count], buffer=buffer)[0, 0]
        assert same_bits(part, together[5 * count :][:count])


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_K], ids=lambda t: t.name)
@pytest.mark.parametrize(("tokens", "threads"), [(1, 3), (3, 2), (7, 5), (70, 3)])
def test_a_matrix_that_is_large_enough_to_be_packed_and_dealt_in_parts_is_right(kernels, kind, tokens, threads):
    rng = np.random.default_rng(tokens)
    weights, x = random_weights(rng, kind, (16 * 243, 2048)), activations(rng, (tokens, 2048))

    assert_product(multiply(kernels, kind, weights, x, threads=threads), dequantize(weights, kind), x)


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.MXFP4, Type.BF16], ids=lambda t: t.name)
@settings(max_examples=15)
@given(seeds, st.integers(1, 60), st.integers(1, 3), st.sampled_from([16, 21]), st.booleans(), st.sampled_from(BUFFERS))
def test_each_token_gets_the_experts_that_it_names(kernels, kind, rng, tokens, used, rows, shared, buffer):
    weights = random_weights(rng, kind, (4, rows, 256))
    x = activations(rng, (tokens, 1 if shared else used, 256))
    ids = rng.random((tokens, 5)).argsort()[:, :used].astype(np.int32) - 1
    # The id -1 skips an expert.
    matrices = np.concatenate([dequantize(weights, kind), np.zeros((1, rows, 256))])[ids]

    found = multiply(kernels, kind, weights, x, ids, buffer=buffer, threads=2)
    assert_product(found[0, :, :, None], matrices, x[:, :, None])


def test_a_stack_of_matrices_is_shared_among_heads(kernels):
    rng = np.random.default_rng(2)
    weights, x = random_weights(rng, Type.F16, (2, 3, 19, 24)), activations(rng, (4, 6, 5, 24))
    repeated = dequantize(weights, Type.F16).repeat(2, 0).repeat(2, 1)

    assert_product(multiply(kernels, Type.F16, weights, x, buffer="CPU"), repeated, x)


@every_format
def test_rows_can_be_looked_up_in_a_packed_matrix(kernels, kind):
    rng = np.random.default_rng(3)
    weights, x = random_weights(rng, kind, (32, 512)), activations(rng, (2, 512))
    with Operations(kernels) as ops:
        matrix = ops.tensor(weights, kind, buffer="CPU_PANELS")
        before = ops.values(product := ops.op("mul_mat", matrix, ops.tensor(x)))
        rows = ops.values(ops.op("get_rows", matrix, ops.tensor(np.arange(32, dtype=np.int32))), ours=False)

        np.testing.assert_allclose(rows[0, 0], dequantize(weights, kind), rtol=1e-5, atol=1e-6)
        assert same_bits(ops.values(product), before)


@pytest.mark.parametrize(("buffer", "tokens", "ours"), [("CPU", 1, False), ("CPU", 2, True), ("CPU_PANELS", 1, True)])
def test_beside_a_device_ggml_takes_a_single_token_on_unpacked_weights(kernels, buffer, tokens, ours):
    rng = np.random.default_rng(4)
    weights, x = random_weights(rng, Type.F32, (16, 64)), activations(rng, (tokens, 64))
    with Operations(kernels, beside_device=True) as ops:
        product = ops.op("mul_mat", ops.tensor(weights, Type.F32, buffer=buffer), ops.tensor(x))
        assert_product(ops.values(product, ours=ours), weights.view(np.float32), x)
