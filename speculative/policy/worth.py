"""What it is worth to send the first n tokens of a proposal.

However a proposal is cut up, the reply comes to the same place: just past the proposal's first wrong token. So the
best length is the first step of the cheapest way there, which is a shortest path. Unlike the best tokens per second
of one pass, this sees that a doubtful token before a safe run is better tested alone.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, chain, repeat

import numpy as np

from speculative.policy.prices import Seconds

# A replay also yields a token, but has no draft. At most this much of a plain pass is credited for it.
_REPLAY_CREDIT = 0.7
_MOST_PASSES_AHEAD = 12


@dataclass(frozen=True)
class PassCosts:
    """What one sequence pays. Each array is indexed by the draft's length."""

    # Its share of a pass. Item 0 is a plain pass.
    passes: Seconds
    # The longest draft that is undone with no replay.
    free_undo: int
    # Seconds to save the checkpoint that a longer one needs, and what a rejection costs beside its replay.
    save: float = 0.0
    load: float = 0.0
    # Seconds for a token with the help of a drafter that always has a draft, if there is one.
    drafted_token: float = math.inf
    # Its share of a pass in which no other sequence has as many rows, as in a replay. None: the same as `passes`.
    alone: Seconds | None = None

    @property
    def token(self) -> float:
        """What a token costs when this proposal does not bring it."""
        return min(float(self.passes[0]), self.drafted_token)

    @property
    def least_extra(self) -> float:
        """What the cheapest draft adds to a pass."""
        return float(self.passes[1:].min() - self.passes[0])


@dataclass(frozen=True)
class ExpectedGain:
    """By the draft's length, from 0."""

    # Seconds of later passes that are spared, less the expected replay. Only differences mean anything.
    worth: Seconds
    # Tokens expected of this pass.
    tokens: Seconds
    # The expected replay alone.
    replay: Seconds

    def saving(self, costs: PassCosts) -> float:
        """The seconds that this pass saves, at the length that is best for the sequence alone."""
        length = int((self.worth - costs.passes).argmax())
        return float(self.tokens[length] * costs.token - costs.passes[length] - self.replay[length])

    def token_cost(self, costs: PassCosts) -> Seconds:
        """Seconds for each token of this pass."""
        cost: Seconds = (costs.passes + self.replay) / self.tokens
        return cost


def expected_gain(chances: list[float], costs: PassCosts) -> ExpectedGain:
    """Lengths beyond the chances are padding."""
    places, lengths = len(chances) + 1, len(costs.passes)
    # reach[i]: the chance that the first i tokens are right.
    reach = np.zeros(places + lengths)
    reach[:places] = np.cumprod([1.0, *chances])
    tokens = reach[:lengths].cumsum()
    if (tokens[-1] - 1) * costs.token < costs.least_extra and costs.free_undo >= lengths - 1:
        # No draft pays alone, as in most prose, so the rest of the way does without it.
        return ExpectedGain(tokens * costs.token, tokens, np.zeros(lengths))
    replay = _replays(_windows(reach, places, lengths), costs)
    spent = reach[:places, None] * costs.passes + replay

    # rest[i]: the expected cost of going on from i right tokens. Each round lets the way take one draft more.
    rest = np.cumsum(reach[::-1] * costs.token)[::-1].copy()
    after = _windows(rest[1:], places, lengths)
    for _ in range(_MOST_PASSES_AHEAD):
        better = np.minimum((spent + after).min(axis=1), reach[:places] * costs.token + after[:, 0])
        settled = (rest[:places] - better).max() < 0.01 * costs.passes[0]
        rest[:places] = better
        if settled:
            break
    return ExpectedGain(-after[0] - replay[0], tokens, replay[0])


def renewed_gain(chances: list[float], costs: PassCosts) -> ExpectedGain:
    """For a drafter that drafts anew at every step: what is not sent now is worth nothing later."""
    lengths = len(costs.passes)
    reach = np.zeros((1, lengths))
    reach[0, : len(chances) + 1] = np.cumprod([1.0, *chances])[:lengths]
    tokens, replay = reach[0].cumsum(), _replays(reach, costs)[0]
    return ExpectedGain(tokens * costs.token - replay, tokens, replay)


def further_gains(chances: list[float], rate: float, token: float, passes: list[float]) -> list[float]:
    """The seconds that a draft with these chances gains by one further guess, two and so on, each right at this rate.

    `token` is what a token is worth, and `passes` has the price of each length that the draft may have.
    """
    # Padding reaches a longer pass too, which may be the cheaper one.
    cheapest = list(accumulate(reversed(passes), min))[::-1]
    reach, worth, best = 1.0, 0.0, [-cheapest[0]]
    for chance, price in zip(chain(chances, repeat(rate)), cheapest[1:], strict=False):
        reach *= chance
        worth += reach * token
        best.append(max(best[-1], worth - price))
    return [longer - best[len(chances)] for longer in best[len(chances) + 1 :]]


def _replays(reach: Seconds, costs: PassCosts) -> Seconds:
    """The expected cost of a rejection, for a draft of each length (columns) from each place (rows)."""
    if costs.free_undo >= len(costs.passes) - 1:
        return np.zeros((1, len(costs.passes)))
    # If draft token n is the first wrong one, the next pass has the n kept rows and the newest token.
    alone = costs.passes if costs.alone is None else costs.alone
    replays = (
        np.maximum(alone[1 : len(costs.passes)] - min(_REPLAY_CREDIT * costs.passes[0], costs.token), 0) + costs.load
    )
    lost = np.zeros(reach.shape)
    lost[:, 1:] = np.cumsum((reach[:, :-1] - reach[:, 1:]) * replays, axis=1)
    lost += reach[:, :1] * costs.save
    lost[:, : costs.free_undo + 1] = 0
    return lost


def _windows(values: Seconds, count: int, width: int) -> Seconds:
    """A view whose row i is `values[i : i + width]`."""
    return np.ndarray((count, width), values.dtype, values.data, strides=values.strides * 2)
