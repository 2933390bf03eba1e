import random

import pytest

from server.bench.replay_model import cpu_curve, flat_curve
from speculative.policy.base import PassShape
from speculative.policy.calibration import budget_for, time_passes
from speculative.policy.prices import PriceCurve
from tests.speculative.policy.simulation import CURVES


def calibrated(curve, unit=0.05):
    prices = PriceCurve(256)
    prices.calibrate(time_passes(lambda rows: unit * curve(rows), 64))
    return prices


def observe(prices, rows, seconds, depth=0, sequences=1):
    prices.observe(PassShape(rows, rows, sequences, depth), seconds)


def relative(prices, rows, depth=0):
    seconds = prices.expected(depth=depth)
    return seconds[rows] / seconds[1]


@pytest.mark.parametrize("unit", [0.001, 0.05, 0.1, 0.5])
@pytest.mark.parametrize("curve", [*CURVES.values(), lambda rows: rows])
def test_calibration_takes_at_most_two_seconds(curve, unit):
    spent = []
    time_passes(lambda rows: spent.append(unit * curve(rows)) or spent[-1], 256)
    assert 0 < sum(spent) <= 2


def test_a_small_model_is_calibrated_in_less_time_and_on_several_sizes():
    spent = []
    sizes = time_passes(lambda rows: spent.append(0.04 + 0.005 * rows) or spent[-1], 256, budget_for(10**9))
    assert sum(spent) <= 0.4
    assert {1, 2, 4, 8} <= set(sizes)
    assert budget_for(16 * 10**9) == 1.6


def test_calibration_asks_for_no_more_rows_than_a_pass_can_have():
    assert set(time_passes(lambda rows: 0.001, 4)) == {1, 2, 3, 4}


def test_a_cold_first_pass_is_not_believed():
    delays = [0.4]
    assert time_passes(lambda rows: 0.02 * flat_curve(rows) + (delays.pop() if delays else 0), 64)[1] == 0.02


def test_calibration_finds_the_cheap_sizes_and_guesses_those_that_it_skips():
    prices = calibrated(cpu_curve)
    seconds = prices.expected()
    assert seconds[4] < seconds[3] and seconds[8] < seconds[7] and seconds[12] < seconds[11]
    for rows in (4, 5, 7, 8, 12, 16, 24):
        assert relative(prices, rows) == pytest.approx(cpu_curve(rows), rel=0.15)


def test_a_flat_curve_is_found_at_ten_passes_a_second():
    assert relative(calibrated(flat_curve, 0.1), 64) == pytest.approx(flat_curve(64), rel=0.15)


def test_rare_slow_passes_move_no_price():
    prices, chance = calibrated(cpu_curve), random.Random(0)
    for count in range(400):
        rows = chance.choice([1, 4, 8])
        observe(prices, rows, 0.05 * cpu_curve(rows) * (10 if count % 37 == 36 else chance.uniform(0.95, 1.05)))
        assert prices.expected()[8] == pytest.approx(0.05 * cpu_curve(8), rel=0.15)


def test_a_change_of_load_moves_every_price_within_a_few_passes():
    prices = calibrated(cpu_curve)
    for load in (1, 4):
        for _ in range(5):
            observe(prices, 1, 0.05 * load)
    assert prices.expected()[[1, 16]] == pytest.approx([0.2, 0.2 * cpu_curve(16)], rel=0.15)


def test_prices_follow_depth_and_the_number_of_sequences():
    def price(rows, depth, sequences):
        return 0.01 * (flat_curve(rows) + depth / 4096 * 0.05 * rows) * (1 + 0.1 * (sequences - 1))

    prices, chance = calibrated(flat_curve, 0.01), random.Random(0)
    for _ in range(500):
        sequences, depth = chance.choice([1, 4]), chance.choice([100, 4096])
        rows = chance.choice([sequences, 8, 32])
        observe(prices, rows, price(rows, depth, sequences), depth, sequences)
    for depth, sequences in [(100, 1), (4096, 1), (100, 4)]:
        assert prices.expected(sequences, depth)[32] == pytest.approx(price(32, depth, sequences), rel=0.15)


def test_a_fall_at_the_offload_size_is_learnt_as_a_step(monkeypatch):
    monkeypatch.setenv("GGML_OP_OFFLOAD_MIN_BATCH", "20")
    prices = calibrated(CURVES["steep"])
    for _ in range(20):
        for rows, price in [(1, 1), (16, 10), (19, 11.8), (24, 5), (32, 5.3)]:
            observe(prices, rows, 0.05 * price)
    assert relative(prices, 20) < 0.6 * relative(prices, 19)


def test_a_clock_that_stands_still_teaches_nothing():
    prices = calibrated(lambda rows: 0.0)
    observe(prices, 1, 0.0)
    assert not prices.known and relative(prices, 5) == 2
