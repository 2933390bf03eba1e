"""Holds a translation between two vocabularies against texts that are cut at every token of the target."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from speculative.drafters.model_guess import DraftLimits, Leaders
from speculative.drafters.translation import ThroughText

_PARTS = [
    *("The", " interstellar", " ships", "n't", " 1234567", ".", ",", ")", ":", " ", "\t", "_value", " naïve"),
    *("\n", "\n\n", "\n    ", "\r\n", "        ", "漢字", "鑫", " 🦙", "𝔘", "é"),
]
_TEXTS = st.lists(st.sampled_from(_PARTS), min_size=2, max_size=14).map(lambda parts: "".join(["Once", *parts]))


def through_text(target, draft):
    return ThroughText(target, draft, DraftLimits(8))


def leaders(*tokens):
    return Leaders(np.array(tokens), -np.arange(len(tokens), dtype=np.float32))


def drafted(translation, own, tokens, pieces):
    """The guesses of a draft model that is sure of each of these tokens of its own."""
    continuation = translation.continuation(own, tokens)
    for token in pieces:
        if continuation.take(leaders(token)) is None:
            break
    return [guess.token for guess in continuation.guesses]


def hold_the_seams(translation):
    answered = []
    given(_TEXTS)(lambda text: answered.extend(_cuts(translation, text)))()
    assert sum(answered) > 0.9 * len(answered) > 100


def _cuts(translation, text):
    """Whether there were guesses, for each cut between characters."""
    target, own, whole = translation.target, translation.own, text.encode()
    tokens = target.tokens_after(b"\n", whole)
    assert target.text(tokens) == whole
    window, seen = translation.opening(tokens[:1], 256), 1
    start = own.text(window).removesuffix(target.text(tokens[:1]))
    for cut in range(2, len(tokens) + 1):
        written = target.text(tokens[:cut])
        extended = translation.extended(window, tokens[seen:cut])
        # It waits inside a character, and else has read every byte once.
        assert (extended is None) == (written.decode(errors="ignore").encode() != written)
        if extended is None:
            continue
        window, seen = extended, cut
        assert own.text(window) == start + written
        # A draft model that knows the rest of the text gives guesses that spell it.
        context = own.text(translation.continuation(window, tokens[:cut]).context)
        knowing = own.tokens_after(context, (start + whole)[len(context) :])
        guesses = drafted(translation, window, tokens[:cut], knowing)
        assert written + target.text(guesses) in (written, whole)
        if written != whole:
            yield bool(guesses)
    assert seen == len(tokens)
