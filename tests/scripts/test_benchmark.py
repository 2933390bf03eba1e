import runpy

import pytest

from server.bench.sides import IK_SERVER, parse_sides
from server.bench.workloads import load_cases
from tests.support.servers import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/benchmark.py"))


@pytest.mark.parametrize("with_ik", [False, True])
def test_each_part_has_forerun_first_and_ik_only_if_it_is_given(with_ik):
    for flags in SCRIPT["parts"](with_ik=with_ik).values():
        sides = [side for at, flag in enumerate(flags) if flag == "--side" for side in parse_sides(flags[at + 1])]
        assert [side.name for side in sides[:2]] == ["forerun", "llama-server"]
        assert [side.program for side in sides].count(IK_SERVER) == with_ik


def test_the_deep_prompt_is_sampled_and_has_its_whole_length(tmp_path):
    SCRIPT["write_deep_workload"](tmp_path)
    [[turn]] = [case.turns for case in load_cases("sampled", tmp_path)]
    assert turn.temperature == 0.7
    assert len(turn.prompt) > SCRIPT["DEEP_CHARACTERS"]


def test_a_part_that_fails_is_named_and_leaves_the_chart_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(SCRIPT["main"].__globals__, "RESULTS", tmp_path)
    monkeypatch.setattr("sys.argv", ["benchmark.py", "--llama-server", "absent"])
    monkeypatch.setattr("subprocess.call", lambda command: command[-1].name == "deep.json")

    with pytest.raises(SystemExit, match=r"These parts failed: deep$"):
        SCRIPT["main"]()
