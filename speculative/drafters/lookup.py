"""The longest-match drafter."""

from speculative.drafters.base import Drafter, Guess
from speculative.drafters.settings import LookupLimits
from speculative.sequence import Sequence

_LENGTHS = (16, 8, 4, 2, 1)


class Lookup(Drafter):
    name = "lookup"

    def __init__(self, limits: LookupLimits) -> None:
        self._limits = limits
        self._indexes: dict[int, dict[tuple[int, ...], int]] = {}
        self._indexed: dict[int, int] = {}

    def begin(self, sequence: Sequence) -> None:
        self._indexes[sequence.id] = {}
        self._indexed[sequence.id] = 0

    def propose(self, sequence: Sequence, limit: int) -> list[Guess]:
        tokens, index = sequence.tokens, self._indexes[sequence.id]
        for position in range(self._indexed[sequence.id], len(tokens)):
            for length in _LENGTHS:
                if length <= position:
                    index[tuple(tokens[position - length : position])] = tokens[position]
        self._indexed[sequence.id] = len(tokens)
        tail = tuple(tokens[-_LENGTHS[0] :])
        guesses: list[Guess] = []
        chance = 1.0
        while len(guesses) < min(limit, self._limits.longest_draft):
            length = next((n for n in _LENGTHS if n <= len(tail) and tail[-n:] in index), 0)
            prior = length / (length + 1.5)
            chance *= prior
            if length < min(self._limits.shortest_match, _LENGTHS[0]) or chance < self._limits.least_chance:
                break
            guesses.append(Guess(index[tail[-length:]], length, prior))
            tail = (*tail, guesses[-1].token)[-_LENGTHS[0] :]
        return guesses
