"""Speeds here are modelled, so they are the same on every run."""

import sys
from itertools import product

import pytest

from speculative import Work
from speculative.drafters.base import Guess
from speculative.policy.acceptance import Acceptance
from tests.speculative.policy.simulation import (
    CURVES,
    PASS,
    DoubtingGuesser,
    Guesser,
    ModelGuesser,
    Simulation,
    best_fixed,
)

FIXED = {"spec_policy": "fixed"}


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("skill", [0.6, 0.85])
def test_the_first_request_is_about_as_fast_as_the_best_fixed_length(curve, skill):
    best = best_fixed(curve, lambda: Guesser(skill), tokens=400)
    assert Simulation(curve, Guesser(skill, prior=0.75)).run(400) > 0.92 * best


@pytest.mark.parametrize("curve", ["cpu", "flat"])
@pytest.mark.parametrize(
    "useless",
    [lambda: Guesser(0, prior=0.95), lambda: Guesser(0, prior=0.95, cost=0.3), lambda: ModelGuesser(0, cost=0.2)],
    ids=["text", "slow text", "model"],
)
def test_a_useless_drafter_costs_under_five_percent(curve, useless):
    assert Simulation(curve, useless()).run(1000) > 0.95


@pytest.mark.parametrize("curve", ["cpu", "flat"])
@pytest.mark.parametrize(("text_skill", "model_skill"), [(0.1, 0.8), (0.95, 0.6)])
def test_a_further_drafter_does_not_lose_to_the_best_one_alone(curve, text_skill, model_skill):
    def drafters():
        return Guesser(text_skill, prior=0.9), ModelGuesser(model_skill, cost=0.08)

    best_alone = max(Simulation(curve, drafter).run(1500) for drafter in drafters())
    assert Simulation(curve, *drafters()).run(1500) > 0.95 * best_alone


@pytest.mark.parametrize(("skill", "cost"), [(0.8, 0.05), (0.8, 0.3), (0.95, 1.2)])
def test_a_model_drafters_own_time_decides_its_length(skill, cost):
    best = best_fixed("jagged", lambda: ModelGuesser(skill, cost), lengths=(0, 1, 3, 7))
    assert Simulation("jagged", ModelGuesser(skill, cost)).run() > 0.96 * best


def test_a_model_drafter_is_seldom_run_while_text_is_better():
    text, model = Guesser(0.99), ModelGuesser(0.7, cost=0.2)
    Simulation("flat", text, model).run(3000)
    assert model.asked < text.asked / 5


def test_a_model_drafter_that_was_dropped_is_taken_up_when_it_pays_again():
    model = ModelGuesser(0, cost=0.1)
    simulation = Simulation("flat", model)
    simulation.run(500)
    assert 5 < model.asked < 80
    model.skill = 0.9
    assert simulation.run(1000) > 2


def test_a_model_drafter_is_never_asked_for_less_than_it_would_drop():
    limits = []

    class Noting(ModelGuesser):
        def propose(self, sequence, limit):
            limits.append(limit)
            return super().propose(sequence, limit)

    Simulation("cpu", Noting(0.5, cost=0.1), settings={"spec_draft_n_min": 5}).run(200)
    assert min(limits) == 5


def test_drafts_that_were_not_sent_are_learnt_from():
    # At this prior, on this curve, no draft is worth sending.
    assert Simulation("steep", Guesser(0.99, prior=0.2)).run() > 1.3


@pytest.mark.parametrize("n_rs_seq", [0, 3, 7, 15])
@pytest.mark.parametrize(("skill", "n_seq"), [(0.5, 1), (0.85, 1), (0.7, 4)])
def test_no_depth_of_snapshots_makes_speculation_a_loss(n_rs_seq, skill, n_seq):
    traits = {"recurrent": True, "n_rs_seq": n_rs_seq, "n_seq": n_seq}
    plain = Simulation("jagged", settings=FIXED, **traits).run(100)
    assert Simulation("jagged", Guesser(skill, prior=0.8), **traits).run(300) > 0.96 * plain


def test_sequences_with_snapshots_share_one_length():
    traits = {"recurrent": True, "n_rs_seq": 7, "n_seq": 4}
    simulation = Simulation("flat", Guesser(lambda sequence: 0.3 if sequence.id else 0.9), **traits)
    simulation.run(200)
    drafted = [lengths for lengths in simulation.machine.passes[-100:] if len(lengths) == 4 and min(lengths) > 2]
    assert len(drafted) > 90
    assert all(len(set(lengths)) == 1 for lengths in drafted)


def test_rows_go_to_the_sequence_that_is_copying():
    simulation = Simulation("cpu", Guesser(lambda sequence: 0.99 if sequence.id == 2 else 0.05, prior=0.5), n_seq=3)
    simulation.run(100)
    drafted = [sequence.counts.drafted.total() for sequence in simulation.sequences]
    assert drafted[2] > 10 * (drafted[0] + drafted[1])
    assert sum(sum(lengths) % 4 == 0 for lengths in simulation.machine.passes) > 0.85 * len(simulation.machine.passes)


def test_noise_and_changes_of_load_cost_little():
    best = best_fixed("jagged", lambda: Guesser(0.8), tokens=300)
    simulation = Simulation("jagged", Guesser(0.8), noise=0.15)
    for slowdown in (1, 4, 1, 2):
        simulation.machine.slowdown = slowdown
        simulation.run(300)
        prices = [CURVES["jagged"](rows) for (rows,) in simulation.machine.passes]
        assert 300 / sum(prices) > 0.9 * best
        assert simulation.engine.prices()[4] == pytest.approx(slowdown * PASS * 1.75, rel=0.3)


@pytest.mark.parametrize(("at_start", "later"), [(lambda rows: rows, "cpu"), (CURVES["flat"], "steep")])
def test_a_wrong_calibration_does_not_stick(at_start, later):
    simulation = Simulation(at_start, Guesser(0.8))
    simulation.machine.curve = CURVES[later]
    simulation.run(800)
    assert simulation.run() > 0.93 * best_fixed(later, lambda: Guesser(0.8))


def test_a_fall_in_price_beyond_what_calibration_reached_is_found():
    simulation = Simulation(lambda rows: CURVES["steep"](rows) if rows < 32 else 5 + rows / 50, Guesser(0.97))
    assert max(max(simulation.machine.passes)) < 32
    simulation.run(1500)
    assert simulation.run() > 3


def test_each_kind_of_guess_learns_its_own_rate():
    acceptance = Acceptance()
    good, bad = Guess(1, "good", 0.5), Guess(1, "bad", 0.5)
    for request in range(300):
        acceptance.score(request, "lookup", [good], [1 if request % 10 else 0])
        acceptance.score(request, "lookup", [bad], [0 if request % 5 else 1])
        acceptance.forget(request)
    assert acceptance.chances(0, "lookup", [good, bad]) == pytest.approx([0.9, 0.2], abs=0.08)
    assert acceptance.chances(0, "grammar", [good]) == [0.5]


def test_new_combinations_of_known_parts_take_no_more_memory_and_erase_nothing():
    acceptance, bad = Acceptance(), Guess(1, (0, 0, 0), 0.5)
    for _ in range(20):
        acceptance.score(0, "lookup", [bad], [0])
    learnt = acceptance.chances(1, "lookup", [bad])
    blocks = sys.getallocatedblocks()
    for kind in product(range(40), repeat=3):
        acceptance.chances(1, "lookup", [Guess(1, kind, 0.5)])
    assert sys.getallocatedblocks() - blocks < 40**3 / 2
    assert acceptance.chances(1, "lookup", [bad]) == learnt < [0.3]


def test_the_fixed_policy_sends_all_of_the_first_draft_and_takes_no_timings():
    silent, first, second = Guesser(1, n_max=0), Guesser(0.1, name="a", n_max=5), Guesser(1, name="b")
    simulation = Simulation("steep", silent, first, second, settings=FIXED)
    assert (simulation.machine.passes, simulation.engine.prices()) == ([], {})
    simulation.run(50)
    assert {rows for (rows,) in simulation.machine.passes} == {6}
    assert (list(simulation.sequences[0].counts.drafted), second.asked) == (["a"], 0)


@pytest.mark.parametrize("policy", ["fixed", "priced"])
def test_a_step_keeps_to_its_rows(policy):
    simulation = Simulation("flat", Guesser(0.99), settings={"spec_policy": policy}, n_seq=4, n_outputs=20)
    simulation.run(30)
    simulation.engine.step([Work(sequence, 3) for sequence in simulation.sequences])
    assert max(map(sum, simulation.machine.passes)) == 20
    assert simulation.machine.passes[-1] == [3, 3, 3, 3]


@pytest.mark.parametrize("call", [1, 2, 20])
@pytest.mark.parametrize("make", [lambda: Guesser(0.85), lambda: ModelGuesser(0.85, cost=0.1)], ids=["text", "model"])
def test_one_stalled_draft_does_not_price_its_drafter_out(make, call):
    drafter, stall = make(), 1000 * PASS
    propose = drafter.propose

    def stalling(sequence, limit):
        drafter.machine.seconds += stall * (drafter.asked + 1 == call)
        return propose(sequence, limit)

    drafter.propose = stalling
    stalled, steady = Simulation("flat", drafter), Simulation("flat", make())
    stalled.run(300)
    steady.run(300)
    assert stalled.machine.seconds - stall < 1.05 * steady.machine.seconds


def test_stopping_at_the_first_doubt_beats_every_fixed_length():
    fixed = best_fixed("flat", lambda: DoubtingGuesser(0.15), (0, 1, 2, 3, 5), tokens=1500)
    assert Simulation("flat", DoubtingGuesser(0.15)).run(1500) > 1.03 * fixed


def test_what_a_drafter_pays_before_its_first_guess_does_not_shorten_its_drafts():
    class Fed(ModelGuesser):
        def propose_all(self, limits, goes_on):
            self.machine.seconds += 0.3 * PASS
            return super().propose_all(limits, goes_on)

    fixed = best_fixed("cpu", lambda: Fed(0.85, cost=0.03, n_max=3), (1, 2, 3))
    assert Simulation("cpu", Fed(0.85, cost=0.03, n_max=3)).run() > 0.97 * fixed


def test_a_backlog_is_read_for_a_long_reply_and_not_for_a_short_one():
    simulation = Simulation("flat", DoubtingGuesser(0.05, backlog_row=0.03))
    # The first requests teach it the price.
    simulation.run(200), simulation.run(200)
    assert simulation.run(6) > 0.97
    # The backlog costs six passes, and waiting for it as many again, of about 200.
    assert simulation.run(300) > 0.92 * Simulation("flat", DoubtingGuesser(0.05)).run(300)
