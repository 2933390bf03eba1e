from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from server.cache.checkpoints import BOUNDARY, LIKELY, affordable, likely_places, plan_marks, thin


def marks(length, boundaries, start=0, limit=32, **options):
    return plan_marks(likely_places(length, boundaries), start, length, limit=limit, n_ubatch=512, **options)


def test_marks_stand_after_the_system_text_at_the_last_message_and_before_the_reply():
    assert {1501, 2003, 2497} <= set(marks(2500, [3, 1501, 1800, 2003, 2497]))


def test_a_mark_that_would_save_almost_nothing_is_left_out():
    assert marks(1010, [3, 1000, 1004, 1007], start=998) == []


def test_a_long_message_gets_marks_that_cost_no_extra_pass():
    assert marks(9000, [3, 8997])[:3] == [2048, 4096, 6144]


def test_min_step_spaces_all_but_the_likeliest_marks():
    assert marks(5003, range(1000, 5001, 100), min_step=8192) == [1000, 1100, 4900, 5000]


@given(st.lists(st.integers(1, 20_000), max_size=200), st.integers(0, 10_000), st.integers(0, 32))
def test_marks_ascend_within_the_unread_part_and_are_few(boundaries, start, limit):
    length = max([start, *boundaries]) + 3
    planned = marks(length, sorted(set(boundaries)), start, limit)
    assert all(before < after for before, after in pairwise([start, *planned, length]))
    assert len(planned) <= min(limit, max(2, (length - start) // 128))


def test_thinning_keeps_old_checkpoints_that_save_much_and_drops_bunched_new_ones():
    lengths = [4000, 8000, 8020, 8040, 8060, 12_000]
    kept = thin(lengths, dict.fromkeys(lengths, BOUNDARY), 3)
    assert kept == [4000, 8000, 12_000]


def test_thinning_spares_a_likely_place():
    assert thin([100, 4000, 8000], {100: LIKELY, 4000: BOUNDARY, 8000: BOUNDARY}, 2) == [100, 8000]


def test_a_long_conversation_stays_evenly_covered():
    kept, boundaries = [], []
    for length in range(2000, 100_000, 400):
        boundaries.append(length)
        kept = thin([*kept, length], likely_places(length + 3, boundaries), 32)
    assert (kept[0], kept[-1]) == (2000, boundaries[-1])
    assert max(after - before for before, after in pairwise(kept)) < 3 * 100_000 / 32


def test_slow_copies_are_rationed_and_quick_ones_are_not():
    assert (affordable(0.25, 1.1, 30), affordable(0.25, 0.2, 1), affordable(0.0, 0.0, 30)) == (4, 0, 30)
