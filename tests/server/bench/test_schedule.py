from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.bench.errors import BenchError
from server.bench.schedule import make_schedule
from server.bench.workloads import CATEGORIES, DEPTHS, load_cases

DECKS = {category: load_cases(category) for category in CATEGORIES}


def cases_of(*stages):
    return [case for stage in stages for trial in stage.trials for case in trial.cases]


def test_the_default_schedule_sends_a_running_server_no_input_twice():
    schedule = make_schedule(DECKS, DEPTHS, [1, 4], 2, can_restart=False)
    assert [(stage.clients, stage.depth) for stage in schedule] == [(c, depth) for c in (1, 4) for depth in DEPTHS]
    assert len(cases_of(*schedule)) == len(set(cases_of(*schedule))) == 2 * 2 * (7 + 4)


@given(st.lists(st.sampled_from(CATEGORIES), min_size=1, unique=True), st.integers(1, 4), st.integers(1, 20))
def test_servers_restart_before_an_input_comes_again(categories, clients, repeats):
    schedule = make_schedule(
        {name: DECKS[name] for name in categories}, ["shallow"], [clients], repeats, can_restart=True
    )
    for stage in schedule:
        assert max(Counter(cases_of(stage)).values()) == 1
        assert {len(trial.cases) for trial in stage.trials} == {clients}
    assert sum(len(stage.trials) for stage in schedule) == repeats * (len(categories) if clients == 1 else 1)


def test_one_input_is_repeated_on_fresh_servers():
    schedule = make_schedule({"rewrite": DECKS["rewrite"][:1]}, ["shallow"], [1], 3, can_restart=True)
    assert [cases_of(stage) for stage in schedule] == [[DECKS["rewrite"][0]]] * 3


def test_a_schedule_that_would_measure_a_running_servers_memory_is_refused():
    with pytest.raises(BenchError, match=r"too few inputs \(run\).*--repeats"):
        make_schedule(DECKS, DEPTHS, [1], 3, can_restart=False)


def test_more_clients_than_inputs_are_refused():
    with pytest.raises(BenchError, match="for 9 clients"):
        make_schedule({"story": DECKS["story"]}, DEPTHS, [9], 1, can_restart=True)


def test_several_clients_take_the_single_turn_categories_in_rotation():
    (stage,) = make_schedule(DECKS, ["shallow"], [4], 2, can_restart=True)
    assert [trial.category for trial in stage.trials] == ["mixed", "mixed"]
    assert " ".join(case.category for case in cases_of(stage)) == "rewrite edit extract code story sampled rewrite edit"
