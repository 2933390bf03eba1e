"""The gated delta net and its convolution, against NumPy in float64."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.operations import Operations, same_bits

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def delta_net(kernels, inputs, state, snapshots, threads=1):
    """The outputs, and the states that were kept, the newest first."""
    sequences, tokens, heads, width = inputs[2].shape
    with Operations(kernels, threads) as ops:
        rows = ops.values(ops.op("gated_delta_net", *map(ops.tensor, (*inputs, state)), snapshots))[0, 0]
    outputs, states = np.split(rows, [sequences * tokens])
    return outputs.reshape(sequences, tokens, heads, width), states.reshape(snapshots, *state.shape)[:tokens]


def expected_delta_net(inputs, state):
    outputs, states = [], []
    for query, key, value, gate, beta in zip(*(each.astype(np.float64).swapaxes(0, 1) for each in inputs), strict=True):
        query, key = (np.tile(each, (1, value.shape[1] // key.shape[1], 1)) for each in (query, key))
        state = state * np.exp(gate)[:, :, None]
        state = state + (beta * (value - np.einsum("shrw,shw->shr", state, key)))[..., None] * key[:, :, None]
        outputs.append(np.einsum("shrw,shw->shr", state, query) / np.sqrt(key.shape[-1]))
        states.insert(0, state)
    return np.stack(outputs, 1), np.stack(states)


@settings(max_examples=25)
@given(seeds, st.sampled_from([16, 48, 128]), st.integers(2, 9), st.integers(1, 6), st.integers(1, 3), st.booleans())
def test_the_delta_net_is_right_and_the_same_however_it_is_cut(kernels, rng, width, tokens, snapshots, share, scalar):
    sequences, heads = int(rng.integers(1, 3)), 2 * share
    query, key, value = (rng.standard_normal((sequences, tokens, n, width), np.float32) for n in (2, 2, heads))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    gate = rng.choice(np.float32([0, -0.01, -1, -200]), (sequences, tokens, heads, 1 if scalar else width))
    inputs = query, key, value, gate, rng.random((sequences, tokens, heads, 1), np.float32)
    state = rng.standard_normal((sequences, heads, width, width), np.float32)

    outputs, states = delta_net(kernels, inputs, state, snapshots, threads=2)
    right_outputs, right_states = expected_delta_net(inputs, state)
    np.testing.assert_allclose(outputs, right_outputs, atol=1e-5)
    np.testing.assert_allclose(states, right_states[:snapshots], atol=1e-5)

    first, (middle,) = delta_net(kernels, [each[:1, :1] for each in inputs], state[:1], 1)
    rest, (last,) = delta_net(kernels, [each[:1, 1:] for each in inputs], middle, 1)
    assert same_bits(np.concatenate([first, rest], 1), outputs[:1])
    assert same_bits(last, states[0, :1])


@settings(max_examples=25)
@given(seeds, st.sampled_from([16, 48, 112]), st.integers(1, 20), st.integers(1, 3))
def test_the_convolution_is_right_and_the_same_however_it_is_cut(kernels, rng, channels, tokens, sequences):
    inputs = rng.standard_normal((sequences, channels, tokens + 3), np.float32) * 1e4
    taps = rng.standard_normal((channels, 4), np.float32)
    with Operations(kernels, threads=2) as ops:
        whole, last = (
            ops.values(ops.op("ssm_conv", ops.tensor(x), ops.tensor(taps)))[0] for x in (inputs, inputs[..., -4:])
        )

    windows = np.lib.stride_tricks.sliding_window_view(inputs.astype(np.float64), 4, -1)
    np.testing.assert_allclose(whole, np.einsum("sctl,cl->stc", windows, taps), atol=0.03)
    assert same_bits(last, whole[:, -1:])
