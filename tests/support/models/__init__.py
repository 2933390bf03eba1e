"""Small GGUF models that llama.cpp really runs, for testing speculative decoding.

Random weights give near-tied logits, so these are wired by hand as a discrete automaton:

    next symbol = TABLE[current symbol, a near bit, a far bit, the hidden bit]

Each token carries six random signs. A near or far bit is a sign of the token a fixed
distance back, fetched by an attention head. The hidden bit is the parity of six reads from
the delta-net state and three from the attention cache. Drafters cannot see it, so they are
right about three times in four. A small analog term makes the logits, but not their argmax,
depend on the whole history.
"""

from tests.support.models.architectures import write_all

__all__ = ["write_all"]
