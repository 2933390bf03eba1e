import random

import pytest

from speculative import DraftHints
from speculative.drafters import ngram_mod
from speculative.drafters.ngram_mod import NgramMod
from speculative.sequence import Sequence


def begun(drafter, tokens, scope="", seq=0):
    sequence = Sequence(seq, list(tokens), hints=DraftHints(scope))
    drafter.begin(sequence)
    return sequence


def draft(drafter, sequence, limit=100):
    return [guess.token for guess in drafter.propose(sequence, limit)]


def test_collisions_fall_where_the_64_bit_hash_puts_them(monkeypatch):
    monkeypatch.setattr(ngram_mod, "TABLE_SLOTS", 2048)
    chance = random.Random(0)
    prompt = chance.choices(range(150_000), k=500)

    def slot(key):
        value = 0
        for token in key:
            value = (value * 6364136223846793005 + token) % 2**64
        return value % 2048

    table = {slot(prompt[at : at + 5]): prompt[at + 5] for at in range(len(prompt) - 5)}
    drafter, strays = NgramMod(5, 0, 8), 0
    sequence = begun(drafter, prompt)
    for start in range(0, 400, 10):
        expected = prompt[start : start + 5]
        sequence.tokens[-5:] = expected
        while len(expected) < 13 and slot(expected[-5:]) in table:
            expected.append(table[slot(expected[-5:])])
        assert draft(drafter, sequence) == expected[5:]
        strays += expected != prompt[start : start + 13]
    assert strays > 5


@pytest.mark.parametrize(
    ("n_min", "n_max", "limit", "length"), [(0, 4, 9, 4), (9, 20, 30, 9), (10, 20, 30, 0), (9, 20, 2, 2)]
)
def test_a_draft_under_n_min_is_dropped_before_it_is_cut_to_the_limit(n_min, n_max, limit, length):
    drafter = NgramMod(3, n_min, n_max)
    begun(drafter, range(100, 112))
    assert draft(drafter, begun(drafter, [7, 100, 101, 102], seq=1), limit) == list(range(103, 103 + length))


def test_generated_tokens_enter_the_table_only_in_batches():
    drafter = NgramMod(3, 0, 4)
    sequence = begun(drafter, range(10))
    sequence.tokens += [*range(100, 127), 100, 101, 102]
    assert draft(drafter, sequence) == []
    sequence.tokens.append(103)
    assert draft(drafter, sequence) == [104, 105, 106, 107]


def test_five_poor_rounds_in_a_row_clear_the_table_for_every_sequence():
    drafter = NgramMod(3, 0, 8)
    begun(drafter, range(100, 150))
    sequence, other = (begun(drafter, [7, 100, 101, 102], seq=seq) for seq in (1, 2))
    for accepted in [1, 1, 1, 1, 2, 1, 1, 1, 1, 1]:
        assert len(draft(drafter, sequence)) == 8
        drafter.verified(sequence, 8, accepted)
    assert draft(drafter, other) == []


def test_a_draft_that_the_policy_shortened_is_judged_by_what_was_sent():
    drafter = NgramMod(3, 0, 40)
    sequence = begun(drafter, range(100, 150))
    sequence.tokens[-3:] = [100, 101, 102]
    for _ in range(6):
        assert len(draft(drafter, sequence)) == 40
        drafter.verified(sequence, 3, 3)
    assert draft(drafter, begun(drafter, [7, 100, 101, 102], seq=1), 1) == [103]


@pytest.mark.parametrize(("length", "kept"), [(200, True), (400, False)])
def test_a_table_over_a_quarter_full_is_cleared_after_the_prompt_goes_in(monkeypatch, length, kept):
    monkeypatch.setattr(ngram_mod, "TABLE_SLOTS", 1024)
    drafter, prompt = NgramMod(3, 0, 1), random.Random(0).choices(range(9999), k=length)
    assert bool(draft(drafter, begun(drafter, prompt + prompt[:3]))) is kept


def test_scopes_share_no_table_and_only_the_latest_keep_theirs():
    drafter = NgramMod(3, 0, 2)
    begun(drafter, range(100, 150), "alice")
    assert draft(drafter, begun(drafter, [7, 100, 101, 102], "bob")) == []
    assert draft(drafter, begun(drafter, [7, 100, 101, 102], "alice")) == [103, 104]
    for scope in "abcd":
        begun(drafter, [1], scope)
    assert draft(drafter, begun(drafter, [7, 100, 101, 102], "alice")) == []
