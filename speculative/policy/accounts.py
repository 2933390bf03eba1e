"""Whether a drafter is worth its own time, and for one with a model, how far to let it go."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace

import numpy as np

from speculative.policy.worth import PassCosts, renewed_gain

# A drafter that does not pay may still take this share of the passes' time, so that it is noticed when it does.
_ALLOWANCE = 0.01
_TRIAL_ROUNDS = 32
# The weight of the newest round in a running mean.
_RECENT = 0.03
# Of a model drafter's record, in tokens: the share that is forgotten in a step, and what is never forgotten.
_FADE, _LEAST_EVIDENCE = 0.005, 4.0
# A request's own record fades faster. So many standard deviations of it are taken for luck.
_OWN_FADE, _LUCK = 0.02, 1.5
# Fewer rows than this ride along in a drafter's first pass.
_BACKLOG = 12
# Until a backlog has been timed, so many of its rows are taken to cost as much as a pass of one.
_ROWS_FOR_A_PASS = 8


class Account:
    def __init__(self) -> None:
        self._timings: deque[float] = deque(maxlen=7)
        self._allowance = 0.0

    @property
    def seconds(self) -> float:
        """The usual cost of a unit of its work. A lower median, because first calls are slow.

        One timing alone may be a stall, and were it believed, the drafter would not be asked for a second.
        """
        return sorted(self._timings)[(len(self._timings) - 1) // 2] if len(self._timings) > 1 else 0.0

    def timed(self, seconds: float) -> None:
        self._timings.append(seconds)

    def _retry(self, cost: float, pass_seconds: float) -> bool:
        self._allowance += _ALLOWANCE * pass_seconds
        if self._allowance < cost:
            return False
        self._allowance = min(self._allowance - cost, cost)
        return True


class TextAccount(Account):
    """A proposal costs about the same at any length."""

    def __init__(self) -> None:
        super().__init__()
        self._rounds = 0
        self._saving = 0.0

    def should_run(self, costs: PassCosts) -> bool:
        pays = self._rounds < _TRIAL_ROUNDS or self._saving >= self.seconds
        return pays or self._retry(self.seconds, costs.passes[0])

    def offered(self, saving: float) -> None:
        self._rounds += 1
        self._saving += _RECENT * (saving - self._saving)


@dataclass
class _Record:
    """How a drafter has done in one request."""

    right: float = 0.0
    tried: float = 0.0
    # Seconds that it has saved, or would have had it been asked, less those that its backlogs took.
    credit: float = 0.0


class ModelAccount(Account):
    """Each position costs a pass of the drafter's model. Its timings are one sequence's share of such passes.

    Its own `seconds` are for a draft's first guess, before which the drafter also reads the newest tokens.
    """

    def __init__(self, n_min: int, drafts_blocks: bool) -> None:
        super().__init__()
        # It drops shorter drafts.
        self.shortest = max(1, n_min)
        self._drafts_blocks = drafts_blocks
        self._further_guess, self._backlog_row = Account(), Account()
        self._right, self._tried = 3.2, 4.0
        self._records: defaultdict[int, _Record] = defaultdict(_Record)

    @property
    def further(self) -> float:
        """Seconds for each guess after the first."""
        return 0.0 if self._drafts_blocks else min(self._further_guess.seconds, self.seconds)

    def rate(self, request: int) -> float:
        """The chance of a guess that has not been made yet."""
        own, common = self._records[request], self._right / self._tried
        # A request's own record counts only as far as luck cannot explain it.
        luck = _LUCK * math.sqrt(common * (1 - common) * own.tried)
        surplus = own.right - common * own.tried
        return common + math.copysign(max(0.0, abs(surplus) - luck), surplus) / (own.tried + 1)

    def offer(self, request: int, most: int, costs: PassCosts) -> tuple[int, float]:
        """The best length if it could not stop early, and the seconds that a token then costs, its own included."""
        # Evidence fades with every step, so for a drafter that is seldom asked, a few retries say all.
        if self._tried > _LEAST_EVIDENCE:
            self._right, self._tried = (1 - _FADE) * self._right, (1 - _FADE) * self._tried
        own = self._records[request]
        own.right, own.tried = (1 - _OWN_FADE) * own.right, (1 - _OWN_FADE) * own.tried
        if most < self.shortest:
            return 0, math.inf
        costs = replace(costs, passes=costs.passes[: most + 1])
        typical = renewed_gain([self.rate(request)] * most, costs)
        per_token = typical.token_cost(costs) + (self.seconds + self.further * np.arange(-1, most)) / typical.tokens
        best = self.shortest + int(per_token[self.shortest :].argmin())
        return most if self._drafts_blocks else best, float(per_token[best])

    def affords(self, request: int, saving: float, unread: int) -> bool:
        """A backlog is read once the drafts that were missed would have paid for it. A short reply never pays."""
        own, price = self._records[request], self._backlog_seconds(unread)
        own.credit += saving
        if own.credit < price:
            return False
        own.credit -= price
        return True

    def retry_length(self, request: int, costs: PassCosts, unread: int) -> int:
        """For when it does not pay. A retry is scored without being sent, so it costs only the drafter's time."""
        if unread >= _BACKLOG:
            # Gaps in a copy are too short to add up to a reason for reading it.
            self._records[request].credit /= 2
        seconds = self.seconds + self.further * (self.shortest - 1) + self._backlog_seconds(unread)
        return self.shortest if self._retry(seconds, costs.passes[0]) else 0

    def drafted(self, first: float, unread: float, rest: float, further: int) -> None:
        """The seconds until a draft's first guess, for which it read so many rows, and those for further guesses."""
        if unread < _BACKLOG:
            self.timed(first)
        else:
            self._backlog_row.timed(max(0.0, first - self.seconds) / unread)
        if further > 0:
            self._further_guess.timed(rest / further)

    def scored(self, request: int, right: int, fell_short: bool) -> None:
        own = self._records[request]
        self._right, self._tried = self._right + right, self._tried + right + fell_short
        own.right, own.tried = own.right + right, own.tried + right + fell_short

    def forget(self, request: int) -> None:
        self._records.pop(request, None)

    def _backlog_seconds(self, unread: int) -> float:
        row = self._backlog_row.seconds or self.seconds / _ROWS_FOR_A_PASS
        return unread * row if unread >= _BACKLOG else 0.0
