"""llama-server's ngram-mod, rule for rule: a hash table from n tokens to the token that last followed them."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from speculative.drafters.base import Drafter, Guess
from speculative.drafters.materials import Materials
from speculative.sequence import Sequence

TABLE_SLOTS = 1 << 22
_MULTIPLIER = 6364136223846793005
# New n-grams wait until the cursor is this far behind.
_INSERT_LAG = 32
_FULLEST = 0.25
# The table is cleared after this many rounds in a row that kept less than this share of their drafts.
_POOR_ROUNDS = 5
_POOR_SHARE = 0.25
# A table takes 16 MiB. llama-server has one, but text must not cross cache scopes.
_MOST_TABLES = 4


class _Table:
    """Keys are not stored, so a collision goes unnoticed. The last write wins."""

    def __init__(self, n: int) -> None:
        self._n = n
        # The size is a power of two, so a hash needs only its low bits, and those can roll.
        self._oldest_weight = pow(_MULTIPLIER, n - 1, TABLE_SLOTS)
        self.clear()

    def clear(self) -> None:
        # A slot holds its token plus one, so that untouched pages take no memory.
        self._slots = np.zeros(TABLE_SLOTS, np.int32)
        self.used = 0

    def insert(self, tokens: list[int]) -> None:
        """Add every n-gram that has a successor."""
        count = len(tokens) - self._n
        if count <= 0:
            return
        ids = np.array(tokens, np.uint64)
        hashes = np.zeros(count, np.uint64)
        for offset in range(self._n):
            hashes = hashes * np.uint64(_MULTIPLIER) + ids[offset : offset + count]
        slots = (hashes % np.uint64(TABLE_SLOTS)).astype(np.intp)
        self.used += len(set(slots[self._slots[slots] == 0].tolist()))
        self._slots[slots] = ids[self._n :] + np.uint64(1)

    def follow(self, key: list[int], most: int) -> list[int]:
        """What follows the n tokens of `key`, up to the first empty slot."""
        window = list(key)
        slot = 0
        for token in key:
            slot = (slot * _MULTIPLIER + token) % TABLE_SLOTS
        for oldest in range(most):
            token = self._slots.item(slot) - 1
            if token < 0:
                break
            window.append(token)
            slot = ((slot - window[oldest] * self._oldest_weight) * _MULTIPLIER + token) % TABLE_SLOTS
        return window[self._n :]


@dataclass
class _Reader:
    table: _Table
    # The start of the first n-gram that is not yet in the table.
    cursor: int = 0
    poor_rounds: int = 0
    # The last draft's length before and after the caller's limit.
    found: int = 0
    offered: int = 0


class NgramMod(Drafter):
    name = "ngram-mod"

    def __init__(self, n_match: int = 24, n_min: int = 48, n_max: int = 64) -> None:
        self._n_match = n_match
        self._n_min = n_min
        self._n_max = n_max
        self._prior = min(0.95, n_match / (n_match + 1.5))
        self._tables: OrderedDict[str, _Table] = OrderedDict()
        self._readers: dict[int, _Reader] = {}

    def begin(self, sequence: Sequence) -> None:
        table = self._table(sequence.hints.scope)
        reader = _Reader(table, cursor=max(0, len(sequence.tokens) - self._n_match))
        last = self._readers.get(sequence.id)
        if last is not None and last.table is table:
            reader.poor_rounds = last.poor_rounds
        self._readers[sequence.id] = reader
        table.insert(sequence.tokens)
        if len(sequence.tokens) >= self._n_match and table.used > _FULLEST * TABLE_SLOTS:
            table.clear()

    def propose(self, sequence: Sequence, limit: int) -> list[Guess]:
        reader = self._readers[sequence.id]
        reader.found = reader.offered = 0
        # The rules count the history without its newest token.
        settled = len(sequence.tokens) - 1
        if settled < self._n_match:
            return []
        if reader.cursor + _INSERT_LAG < settled:
            reader.table.insert(sequence.tokens[reader.cursor : settled])
            reader.cursor = settled - self._n_match
        draft = reader.table.follow(sequence.tokens[-self._n_match :], self._n_max)
        if len(draft) < min(self._n_min, self._n_max):
            return []
        reader.found, reader.offered = len(draft), min(len(draft), limit)
        return [Guess(token, place.bit_length(), self._prior) for place, token in enumerate(draft[:limit])]

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        reader = self._readers[sequence.id]
        # A draft that the policy shortened is judged by what was sent, or a cheap length would count as a failure.
        length = reader.found if drafted == reader.offered else drafted
        if not length:
            return
        reader.poor_rounds = reader.poor_rounds + 1 if accepted / length < _POOR_SHARE else 0
        if reader.poor_rounds >= _POOR_ROUNDS:
            reader.table.clear()
            reader.cursor = reader.poor_rounds = 0

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        for scope in list(filter(unwanted, self._tables)):
            self._tables.pop(scope).clear()

    def _table(self, scope: str) -> _Table:
        table = self._tables.pop(scope, None) or _Table(self._n_match)
        self._tables[scope] = table
        if len(self._tables) > _MOST_TABLES:
            self._tables.popitem(last=False)
        return table


def make(materials: Materials) -> Drafter:
    settings = materials.settings
    return NgramMod(settings.spec_ngram_mod_n_match, settings.spec_ngram_mod_n_min, settings.spec_ngram_mod_n_max)
