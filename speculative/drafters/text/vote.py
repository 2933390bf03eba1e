"""From the places that match to one draft: they vote on each token, and those that lose drop out."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat

from speculative.drafters.base import Guess
from speculative.drafters.text.index import Origin
from speculative.drafters.text.spelling import Role, Spelling

# A match twice as long has 2 ** LENGTH_POWER times the vote.
LENGTH_POWER = 4.0
# No price makes a token worth sending if the draft is this unlikely to get so far.
_HOPELESS = 0.012
_LENGTH_GRADES = [round(2 * math.log2(1 + length)) for length in range(128)]
_SHARES = (0.35, 0.5, 0.7, 0.85, 0.95, 0.9999)

# What a token's role, and its source's origin, add to the log-odds that it is kept.
_BY_ROLE = (1.0, -0.2, 0.3, 0.2, 0.3, -0.3)
_BY_ORIGIN = (0.4, 0.0, 0.0, 0.2, 0.0, -0.2, 1.5)

Kind = tuple[int, int, int, int, int, int]


@dataclass(slots=True)
class Candidate:
    tokens: list[int]
    origin: int
    # Tokens before it that match exactly; and that were copied on the way there, edits aside.
    length: int
    run: int
    # The logarithm of its vote, apart from what its length gives.
    merit: float


def vote(
    candidates: list[Candidate], previous: int, limit: int, least_chance: float, spelling: Spelling
) -> list[Guess]:
    guesses: list[Guess] = []
    chance, floor = 1.0, max(least_chance, _HOPELESS)
    while len(guesses) < limit:
        place = len(guesses)
        candidates = [each for each in candidates if len(each.tokens) > place]
        if not candidates:
            break
        candidates, share = _winners(candidates, place)
        leader = candidates[0]
        length, run = max([each.length for each in candidates]), max([each.run for each in candidates])
        support = min(3, len(candidates).bit_length() - 1)
        tokens = leader.tokens[place : _agree_until(candidates, place + 1, limit)]
        roles = spelling.roles(guesses[-1].token if guesses else previous, tokens)
        grades = _grades_from(length + place), _grades_from(run + place)
        for token, role, by_length, by_run in zip(tokens, roles, *grades, strict=False):
            kind = (by_length, by_run, share, support, role, leader.origin)
            guess = Guess(token, kind, prior(kind))
            chance *= guess.prior
            # An end token needs no row: it is sampled from the one before.
            if token in spelling.end_tokens or (chance < floor and (guesses or least_chance)):
                return guesses
            guesses.append(guess)
            share = len(_SHARES)
    return guesses


@lru_cache(maxsize=4096)
def prior(kind: Kind) -> float:
    """The chance to assume until the policy has evidence of its own: a logistic fit, rounded, to a small sample."""
    length, run, share, support, role, origin = kind
    # Measured from a match of seven tokens that has no rival.
    length, run, share = length - 6, run - 6, share - len(_SHARES)
    per_length = 0.38 + 0.07 * share + 0.14 * (role <= Role.DIGIT) - 0.15 * (origin == Origin.REPLY)
    odds = 1.3 + per_length * length + 0.13 * run + 0.6 * share + 0.55 * support
    return 1 / (1 + math.exp(-odds - _BY_ROLE[role] - _BY_ORIGIN[origin]))


def _grades_from(length: int) -> Iterator[int]:
    return chain(_LENGTH_GRADES[length:], repeat(_LENGTH_GRADES[-1]))


def _winners(candidates: list[Candidate], place: int) -> tuple[list[Candidate], int]:
    """Those that have the token with the most votes, strongest first, and the grade of their share."""
    if len(candidates) == 1:
        return candidates, len(_SHARES)
    weights = [math.exp(each.merit) * (1 + each.length + place) ** LENGTH_POWER for each in candidates]
    totals: dict[int, float] = {}
    for each, weight in zip(candidates, weights, strict=True):
        totals[each.tokens[place]] = totals.get(each.tokens[place], 0.0) + weight
    token = max(totals, key=totals.__getitem__)
    share = totals[token] / sum(weights)
    ranked = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)
    return [candidates[at] for at in ranked if candidates[at].tokens[place] == token], bisect_left(_SHARES, share)


def _agree_until(candidates: list[Candidate], start: int, limit: int) -> int:
    tokens = candidates[0].tokens
    end = min(limit, len(tokens))
    for other in candidates[1:]:
        if other.tokens[start:end] != tokens[start:end]:
            end = min(end, len(other.tokens))
            end = next((at for at in range(start, end) if other.tokens[at] != tokens[at]), end)
    return end
