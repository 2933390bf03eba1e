"""`python -m tests.slow.timing.cache_lookup`: the time to find a prompt among many cached conversations.

They share a long system text and differ just after it, which is the index's worst case. No model is needed.
"""

import math
import statistics
import time

import numpy as np

from server.cache.index import Entry, StateIndex
from server.cache.keys import Key
from server.request import Scope

CONVERSATIONS = 500
SYSTEM_TOKENS = 8000
OWN_TOKENS = 8000


def main() -> None:
    random = np.random.default_rng(0)
    system = random.integers(0, 50_000, SYSTEM_TOKENS).tolist()
    tails = random.integers(0, 50_000, (CONVERSATIONS, OWN_TOKENS))
    checkpoints = tuple(range(500, SYSTEM_TOKENS + OWN_TOKENS, 500))
    for name, stops in (("attention only", None), ("with checkpoints", checkpoints)):
        states: StateIndex[None] = StateIndex(math.inf)
        for tail in tails:
            states.add(Entry(Key.of(Scope(), system + tail.tolist()), stops, 1, None))
        times = []
        for index, tail in enumerate(tails):
            prompt = system + tail[: index * OWN_TOKENS // CONVERSATIONS].tolist() + [0] * 100
            started = time.perf_counter()
            states.find(Key.of(Scope(), prompt), len(prompt) - 1)
            times.append(1000 * (time.perf_counter() - started))
        print(f"{name}, {len(states)} entries: median {statistics.median(times):.2f} ms, most {max(times):.2f} ms")


if __name__ == "__main__":
    main()
