"""Drafters and decoders that let a test see and steer what happens inside a step."""

import numpy as np

from speculative import Engine, SamplingDecoder
from speculative.drafters.base import Drafter, Guess
from speculative.engine.parts import Parts
from speculative.policy.fixed import FixedPolicy
from tests.support.engines import GREEDY, load


class Oracle(Drafter):
    """Knows the plain runs, and drafts `length(...)` tokens of one, of which the first `right(...)` are true."""

    name = "oracle"

    def __init__(self, texts, length, right):
        self.texts, self.length, self.right = texts, length, right

    def propose(self, sequence, limit):
        known = len(sequence.tokens)
        text = next((text for text in self.texts if text[:known] == sequence.tokens), [])
        length = self.length(sequence)
        future, right = (text[known:] + [97] * length)[:length], self.right(sequence)
        return [Guess(token if at < right else token ^ 1, "any", 0.5) for at, token in enumerate(future)]


def erratic_oracle(texts, longest, seed=0):
    rng = np.random.default_rng(seed)
    return Oracle(texts, lambda _: int(rng.integers(longest + 1)), lambda _: int(rng.integers(longest + 1)))


def with_drafters(path, *drafters, wrap_target=lambda target: target, **settings):
    """A real target that drafts with these, in full and in this order."""
    plain = load(path, spec_type="none", **settings)
    return Engine(Parts(wrap_target(plain._target), plain.vocabulary, FixedPolicy(), drafters))


def model_drafter(engine):
    (drafter,) = engine._model_drafters
    return drafter


def record_drafts(drafter):
    """A list that gains (history, draft) whenever the drafter is asked."""
    rounds, propose = [], drafter.propose_all

    def recorded(limits, *goes_on):
        drafts = propose(limits, *goes_on)
        rounds.extend((list(each.tokens), [guess.token for guess in guesses]) for each, guesses in drafts.items())
        return drafts

    drafter.propose_all = recorded
    return rounds


class Recorder(SamplingDecoder):
    """Keeps each logits row. With `tokens`, it emits those whatever the logits say."""

    def __init__(self, engine, max_tokens, tokens=None, params=GREEDY):
        super().__init__(engine.vocabulary, params, (), max_tokens)
        self.rows, self.tokens = [], tokens

    def pick(self, logits):
        self.rows.append(logits.copy())
        return self.tokens[len(self.rows) - 1] if self.tokens else super().pick(logits)
