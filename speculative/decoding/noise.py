"""The random numbers of a request, as a function that a drafter can ask ahead of time.

Adding Gumbel noise to log probabilities and taking the greatest draws a token by those probabilities. A drafter that
adds the same noise to its own scores tends to pick the same token.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

_ODD = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))


def gumbel(seed: int, place: int, attempt: int, tokens: NDArray[np.integer]) -> NDArray[np.float64]:
    """Independent for each seed, place in the reply, attempt at that place, and token."""
    key = hashlib.blake2b(b"%d %d %d" % (seed, place, attempt), digest_size=8).digest()
    # SplitMix64, at each token's step from that key.
    bits = tokens.astype(np.uint64) * _ODD + np.uint64(int.from_bytes(key))
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise
