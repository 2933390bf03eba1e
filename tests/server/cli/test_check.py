"""`forerun check` passes where all is well, and fails on each fault that is put in."""

import json
import logging
from unittest.mock import patch

import pytest

from server.cli.main import main
from speculative.engine.memory import Memory
from speculative.fit import usage
from speculative.llama.context import Context
from tests.support.models.trained import KINDS, write_drafter


@pytest.fixture
def check(models, capsys):
    def run(name, *flags, output="--json"):
        model = models / f"{name}.gguf" if isinstance(name, str) else name
        with patch.object(logging.root, "handlers", []), patch("server.cli.check._REPLY_TOKENS", 8):
            status = main(["check", "-m", str(model), "-t", "1", "-c", "1024", *map(str, flags), *output.split()])
        printed = capsys.readouterr().out
        if not output:
            return status, printed
        report = json.loads(printed)
        assert status == (not report["passed"])
        return {each["name"]: each["passed"] for each in report["checks"]}

    return run


def failed(checks):
    return [name for name, passed in checks.items() if not passed]


@pytest.mark.parametrize("kernels", ["auto", "ggml"])
@pytest.mark.parametrize(
    ("name", "flags", "ways"),
    [
        ("qwen35", ["--n-rs-seq", 3], ["rollback by snapshot", "rollback by checkpoint", "with draft-mtp", "a fork"]),
        ("gemma3", ["-ub", 32], ["rollback by trim", "to a checkpoint", "a restore"]),
        ("llama", ["-np", 1], ["rollback by trim", "in a prompt", "a restore"]),
        ("mamba2", [], ["rollback by checkpoint"]),
    ],
)
def test_each_way_back_that_a_model_has_is_checked_and_passes(check, name, flags, ways, kernels):
    checks = check(name, *flags, "--cpu-kernels", kernels)
    assert failed(checks) == []
    assert all(any(name.endswith(way) for name in checks) for way in ways)


def test_an_assistant_passes(check, models):
    checks = check("gemma4", "-md", models / "gemma4-assistant.gguf")
    assert checks["logits with draft-mtp"] and not failed(checks)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_drafter_passes(check, tmp_path, kind):
    file = write_drafter(tmp_path / "drafter.gguf", kind)
    checks = check("qwen35", "-md", file, "--spec-type", f"draft-{kind}", "--n-rs-seq", 3)
    assert checks[f"logits with draft-{kind}"] and not failed(checks)


def test_the_report_is_short_and_names_no_folder_or_key(check, models):
    status, report = check("qwen35", "--api-key", "hunter2", "-c", 4096, output="")
    assert (status, report.splitlines()[-1]) == (0, "All checks passed.")
    assert len(report.splitlines()) < 40
    assert str(models) not in report and "hunter2" not in report
    assert all(words in report for words in ("qwen35.gguf", "by rows: 1: ", "rewrite: ", "story: ", "memory on CPU"))
    assert "A tool call, thinking off: not clean: " in report


@pytest.mark.parametrize("kernels", ["auto", "ggml"])
def test_a_checkpoint_that_is_saved_after_the_pass_fails_the_check(check, kernels):
    def undo_pass(memory, sequence, before):
        """The attention cache is trimmed, and the recurrent state keeps the rejected tokens."""
        late = bytearray(memory._target.save(sequence.id, partial=True))
        late[:HEADER] = before[:HEADER]
        assert memory._load_partial(sequence, sequence.evaluated, late)

    with patch.object(Memory, "undo_pass", undo_pass):
        checks = check("qwen35", "--n-rs-seq", 3, "--cpu-kernels", kernels)
    assert failed(checks) == ["logits after a rollback by checkpoint"]


# A recurrent state's magic, sequence, number of cells and position.
HEADER = 16


def test_a_restore_that_damages_the_state_fails_the_check(check):
    load = Context.load

    def damaging(context, seq, state, *, partial):
        return load(context, seq, state if partial else bytes(state[:-2000]) + bytes(2000), partial=partial)

    with patch.object(Context, "load", damaging):
        assert failed(check("llama", "--cpu-kernels", "ggml", "-fa", "on")) == ["logits after a restore"]


def test_a_plan_that_forgets_memory_fails_the_check(check):
    with patch.object(usage, "_cells", lambda *_: 0):
        assert failed(check("llama", "-c", 262144, "--spec-type", "none")) == ["memory on CPU"]
