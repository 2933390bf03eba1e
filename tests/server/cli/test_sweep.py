import json

import pytest

from server.bench.sweep import Task, sweep
from server.cli.main import main
from speculative import Engine
from tests.support.engines import GREEDY, load, random_prompt
from tests.support.scripted import scripted_engine


def run(capsys, model, *arguments):
    status = main(["sweep", "-m", str(model), "-t", "1", "--spec-policy", "fixed", *map(str, arguments)])
    return status, *capsys.readouterr()


@pytest.mark.parametrize("model", ["llama", "qwen35", "gemma3"])
def test_each_depth_is_measured_with_and_without_drafts(models, capsys, model):
    status, out, _ = run(capsys, models / f"{model}.gguf", "--raw", "--depths", "200,0", "-n", 48, "--json")
    points = json.loads(out)["points"]
    assert status == 0
    assert [(point["depth"], point["reply_tokens"], point["same_text"]) for point in points] == [
        (0, 48, True),
        (200, 48, True),
    ]
    assert [point["plain"]["drafted"] for point in points] == [0, 0]
    assert sum(point["drafts"]["drafted"] for point in points) > 0


@pytest.mark.parametrize("model", ["llama", "qwen35"])
def test_filler_is_read_once_and_the_prompt_whole_in_every_run(models, monkeypatch, model):
    task = Task(random_prompt(5), random_prompt(70, seed=1), random_prompt(30, seed=2), 4)
    with load(models / f"{model}.gguf") as engine:
        outcomes, step = [], engine.step
        monkeypatch.setattr(engine, "step", lambda work: outcomes.extend(done := step(work)) or done)
        assert len(list(sweep(engine, task, [100, 300], 2, GREEDY))) == 2
    warm_up, *read = [outcome.prompt_rows for outcome in outcomes if outcome.prompt_rows]
    assert (warm_up, read) == (16, [100, 30, 30, 30, 30, 200, 30, 30, 30, 30])


def test_no_run_drafts_from_an_earlier_runs_reply(smollm, capsys, monkeypatch):
    engine = scripted_engine(smollm, lambda _: "Quokkas juggle marmalade beneath violet zeppelins", spec_policy="fixed")
    monkeypatch.setattr(Engine, "load", lambda _: engine)
    status, out, _ = run(capsys, smollm, "--depths", "0,64", "-n", 10, "--repeats", 2, "--json")
    assert status == 0
    assert [point["drafts"]["accepted"] for point in json.loads(out)["points"]] == [0, 0]
    assert "<|im_start|>system\n# Notes on the workspace" in engine.prompts[-1]


def test_it_is_greedy_unless_a_temperature_is_given(models, capsys, monkeypatch):
    temperatures = []
    monkeypatch.setattr("server.cli.sweep.sweep", lambda *given: temperatures.append(given[-1].temperature) or [])
    for flags in [], ["--temp", 0.5]:
        run(capsys, models / "llama.gguf", "--json", *flags)
    assert temperatures == [0, 0.5]


def test_the_default_depths_are_those_that_fit(models, capsys):
    status, out, _ = run(capsys, models / "llama.gguf", "--raw", "-c", 1280, "-n", 8)
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if line.rstrip().endswith("same")] == ["0", "512"]


def test_a_depth_that_cannot_fit_is_refused_before_any_work(models, capsys):
    status, out, err = run(capsys, models / "llama.gguf", "--raw", "-c", 1024, "--depths", "0,99999999999")
    assert (status, out) == (1, "")
    assert "depth 99999999999 needs a context of" in err
