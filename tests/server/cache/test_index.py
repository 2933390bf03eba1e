import math
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from server.cache.budget import MIB, choose_budget
from server.cache.index import Entry, StateIndex
from server.cache.keys import Key
from server.request import Scope
from server.settings.cache import CacheSettings

SCOPE = Scope()


def entry(tokens, nbytes=None, stops=None, scope=SCOPE):
    return Entry(Key.of(scope, tokens), stops, len(tokens) if nbytes is None else nbytes, None)


def shelf_of(*entries, limit=math.inf):
    states = StateIndex(limit)
    for each in entries:
        states.add(each)
    return states


tokens = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8)


@given(st.lists(st.tuples(tokens, st.none() | st.sets(st.integers(1, 8))), max_size=12), tokens)
def test_a_lookup_finds_what_trying_every_entry_would(stored, prompt):
    states = shelf_of(*(entry(each, stops=None if stops is None else tuple(sorted(stops))) for each, stops in stored))
    key, limit = Key.of(SCOPE, prompt), len(prompt) - 1
    match = states.find(key, limit)
    assert match.reach == max((each.reach(min(limit, key.common(each.key))) for each in states), default=0)
    assert match.common == max((key.common(each.key) for each in states), default=0)


def test_a_shorter_prefix_with_a_checkpoint_beats_a_longer_one_without():
    near, usable = entry([1] * 90 + [2], stops=(10,)), entry([1] * 60 + [3], stops=(50,))
    match = shelf_of(near, usable).find(Key.of(SCOPE, [1] * 100), 99)
    assert (match.entry, match.reach, match.common) == (usable, 50, 90)


def test_another_scope_finds_nothing():
    states = shelf_of(entry([1] * 50, scope=Scope("a")))
    assert states.find(Key.of(Scope("", "a"), [1] * 60), 59).common == 0


def test_a_prefix_gives_way_only_to_an_entry_that_can_resume_there():
    assert len(shelf_of(entry([1] * 100, stops=()), entry([1] * 200, stops=(100,)))) == 1
    assert len(shelf_of(entry([1] * 100, stops=()), entry([1] * 200, stops=(20,)))) == 2


def test_of_equal_entries_the_least_recently_used_goes():
    first, second, third = (entry([n] * 100) for n in range(3))
    states = shelf_of(first, second, limit=200)
    states.touch(first)
    assert states.add(third) == [second]


def test_an_entry_that_saves_little_for_its_bytes_goes_before_an_older_one():
    main, title = entry([1] * 8000, nbytes=100), entry([2] * 50, nbytes=60)
    assert shelf_of(main, title, limit=200).add(entry([3] * 2000, nbytes=70)) == [title]


def test_a_long_conversation_that_nearly_fills_the_budget_outlasts_a_run_of_titles():
    main = entry([1] * 8000)
    assert main in shelf_of(main, *(entry([2 + n] * 300) for n in range(10)), limit=8400)


def test_a_branch_that_a_newer_entry_mostly_covers_goes_first():
    other, branch = entry([2] * 1000), entry([1] * 950 + [5] * 50)
    assert shelf_of(other, branch, limit=2500).add(entry([1] * 1000)) == [branch]


def test_an_entry_larger_than_the_budget_evicts_nothing():
    small, large = entry([1] * 10), entry([2] * 500)
    states = shelf_of(small, limit=100)
    assert (states.add(large), list(states), states.nbytes) == ([large], [small], 10)


def test_default_budgets_leave_half_of_a_small_machine_free():
    small, large = (choose_budget(CacheSettings(), gib * 1024 * MIB) for gib in (3, 256))
    assert small.ram + small.checkpoints <= 1536 * MIB
    assert large.ram == 8192 * MIB
    assert choose_budget(CacheSettings(cache_ram=-1), MIB).ram == math.inf


def test_the_work_of_a_request_does_not_grow_with_the_entries(monkeypatch):
    def comparisons(count):
        states = shelf_of(*(entry([7] * 30 + [number] * 30, stops=(20, 60)) for number in range(100, 100 + count)))
        new, counted = entry([7] * 30 + [150, 0] * 15, stops=(20, 60)), Mock(wraps=Key.common)
        with monkeypatch.context() as patch:
            patch.setattr(Key, "common", lambda *keys: counted(*keys))
            assert states.find(new.key, 59).reach == 20
            states.add(new)
        return counted.call_count

    assert comparisons(1000) == comparisons(100)


def test_making_room_among_many_entries_weighs_few_and_spares_a_long_old_one(monkeypatch):
    long = entry(list(range(5000)))
    states = shelf_of(long, *(entry([number, 7] * 10) for number in range(1, 3001)), limit=65_000)
    monkeypatch.setattr(states, "_worth", weighed := Mock(wraps=states._worth))
    states.add(entry([9999] * 20))

    assert (len(states), long in states) == (3001, True)
    assert 0 < weighed.call_count <= 100
