"""Figures, tables, the chart and saved files, from measurements whose answers are known."""

import json
from xml.etree import ElementTree

import pytest

from server.bench.chart import draw_chart
from server.bench.results import Measurement, Reply, Results, TrialResult
from server.bench.summary import cautions, document, headlines, rows
from server.cli.main import main


def measured(speed, *, clients=1, wait=1.0, idle_cores=0.0, **fields):
    times = {"first_token_seconds": wait, "generation_seconds": 100 / speed}
    reply = Reply(
        **{"text": "same", "prompt_tokens": 50, "completion_tokens": 101, "timed_tokens": 100} | times | fields
    )
    return Measurement(replies=[reply] * clients, seconds=wait + 100 / speed, idle_cores=idle_cores)


def trial(category, *, depth="shallow", name="one", **sides):
    sides = {side: given if isinstance(given, Measurement) else measured(given) for side, given in sides.items()}
    clients = len(next(iter(sides.values())).replies)
    return TrialResult(category=category, depth=depth, clients=clients, inputs=[name], sides=sides)


def results(*trials, **fields):
    return Results(sides={side: side for each in trials for side in each.sides}, trials=list(trials), **fields)


def save(path, saved, encoding="utf-8"):
    path.write_text(json.dumps(document(saved)), encoding=encoding)
    return str(path)


def speedups(saved):
    return {(line.work, line.depth): line.speedups for line in headlines(saved)}


def test_a_row_has_its_spread_and_the_speed_ups_within_trials():
    drafting = measured(80, drafted=10, accepted=9, prompt_seconds=0.5, cached_tokens=10)
    ours, peer = rows(results(trial("edit", ours=drafting, peer=20), trial("edit", ours=20, peer=20)))
    assert (ours.generation.mean, ours.generation.low, ours.generation.high) == pytest.approx((40, 20, 80))
    assert (ours.accept_rate, ours.prompt.mean, ours.generation_speedup) == (0.9, pytest.approx(80), None)
    gain = peer.generation_speedup
    assert (gain.mean, gain.low, gain.high) == pytest.approx((2, 1, 4))
    assert (peer.accept_rate, peer.prompt, peer.latency_seconds) == (None, None, 6)
    assert peer.latency_speedup.high == pytest.approx(6 / 2.25)


def test_the_agent_figure_weighs_its_categories_alike_and_leaves_out_the_story():
    saved = results(
        *[trial("rewrite", ours=80, peer=10)] * 3,
        trial("edit", ours=10, peer=10),
        trial("extract", ours=10, peer=10),
        trial("story", ours=5, peer=10),
    )
    assert speedups(saved)["rewrite + edit + extract", "shallow"] == {"peer": pytest.approx(2)}
    assert speedups(saved)["story", "shallow"] == {"peer": pytest.approx(0.5)}


def test_a_side_that_missed_a_category_gets_no_agent_figure():
    saved = results(trial("rewrite", ours=20, peer=10, other=10), trial("edit", ours=20, peer=10))
    assert speedups(saved)["rewrite + edit", "shallow"].keys() == {"peer"}


def test_runs_and_several_clients_are_judged_with_their_prompts():
    saved = results(
        trial("run", ours=measured(100, wait=9), peer=measured(25, wait=1)),
        trial("mixed", ours=measured(100, wait=19, clients=4), peer=measured(25, wait=1, clients=4)),
    )
    assert speedups(saved)["run", "shallow"] == {"peer": pytest.approx(0.5)}
    assert speedups(saved)["mixed, 4 clients", "shallow"] == {"peer": pytest.approx(0.25)}


@pytest.mark.parametrize(
    ("peer", "caution"),
    [
        (measured(10, text="safe", completion_tokens=7), "on peer (from character 3; 7 tokens against 101)"),
        (measured(10, cached_tokens=49), "peer had seen this input"),
        (measured(10, idle_cores=0.5), "idle servers used 0.50 cores while peer ran"),
    ],
)
def test_what_spoils_a_figure_is_reported(peer, caution):
    assert cautions(results(trial("edit", ours=10, peer=10))) == []
    (note,) = cautions(results(trial("edit", ours=10, peer=peer)))
    assert caution in note


def test_the_chart_sets_each_row_against_its_fastest_rival_and_keeps_names_as_text():
    sides = {"ours": 60, "<b>&": 20, "slow": 10, "quick": 30}
    chart = ElementTree.fromstring(draw_chart(results(trial("edit", **sides), trial("edit", depth="deep", **sides))))
    texts = [" ".join(element.itertext()).strip() for element in chart.findall("{*}text")]
    assert {"<b>&", "60.0 3.00×", "20.0", "30.0 quick"} <= set(texts)
    widths = [float(bar.get("width")) for bar in chart.findall("{*}rect") if bar.get("height") == "13"]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 1 / 3, 1 / 2] * 2, abs=0.001)


def test_the_chart_leaves_out_a_side_that_missed_a_trial():
    chart = draw_chart(results(trial("edit", ours=10, peer=10, lucky=77), trial("edit", ours=10, peer=10)))
    assert "10.0" in chart
    assert "77.0" not in chart


def test_saved_results_are_joined_into_one_report(tmp_path, capsys):
    first = save(tmp_path / "a.json", results(trial("rewrite", ours=80, **{"[bold]": 10})), "utf-8-sig")
    second = save(tmp_path / "b.json", results(trial("edit", ours=20, **{"[bold]": 10})), "utf-16")
    assert main(["bench", "report", first, second, "--chart", str(tmp_path / "new" / "chart.svg")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "rewrite + edit shallow generation 4.00 4.00" in lines
    assert "work depth by [bold] the best of them" in lines
    assert "Edit call" in (tmp_path / "new" / "chart.svg").read_text(encoding="utf-8")


def test_results_of_different_models_are_not_joined(tmp_path, capsys):
    files = [save(tmp_path / model, results(trial("edit", ours=10), model=model)) for model in "ab"]
    assert main(["bench", "report", *files]) == 1
    assert "cannot be joined" in capsys.readouterr().err


def test_two_results_are_compared_on_the_inputs_that_both_hold(tmp_path, capsys):
    before = results(trial("edit", old=10, peer=10), trial("edit", name="only before", old=1, peer=1))
    after = results(trial("edit", new=15, peer=measured(10, text="other")), trial("story", new=1, peer=1))
    files = save(tmp_path / "a", before), save(tmp_path / "b", after)
    assert main(["bench", "compare", *files, "--json"]) == 0
    changes = [(c["side"], c["speedup"]["mean"], c["same_text"]) for c in json.loads(capsys.readouterr().out)]
    assert changes == [("new", pytest.approx(1.5), True), ("peer", pytest.approx(1), False)]
    assert main(["bench", "compare", *files]) == 0
    assert "edit shallow 1 new generation 1.50 same" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), ("{", "not JSON"), ("[]", "not a result"), ('{"format": "forerun-bench-1"}', "sides")],
)
def test_a_bad_saved_result_gets_one_clear_line(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "saved").write_text(content)
    assert main(["bench", "report", str(tmp_path / "saved")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
