"""The `forerun` command, short of serving."""

import os
import subprocess
import sys
from unittest import mock

import llama_cpp
import pytest

from server.args.reference import settings_page
from server.cli.main import COMMANDS, main
from tests.support.moe import write_tiny
from tests.support.servers import ROOT

HEAVY = ("llama_cpp", "numpy", "fastapi", "huggingface_hub", "jinja2", "llguidance")


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    ("arguments", "expected", "unwanted"),
    [
        (["--version"], "llama-cpp-python 0.3", (*HEAVY, "pydantic")),
        (["--help"], "Run the server", (*HEAVY, "pydantic")),
        (["serve", "--help"], "--ctx-size", HEAVY),
        (["serve", "--help-all"], "env: LLAMA_N_RS_SEQ", HEAVY),
    ],
)
def test_help_and_version_import_nothing_heavy(arguments, expected, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "server.cli.main", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert expected in " ".join(result.stdout.split("\n        "))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "server.errors" in imported
    assert not imported & set(unwanted)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    try:
        status = main([command, "--help"])
    except SystemExit as stop:
        status = stop.code
    assert status == 0
    assert f"forerun {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("sevre", 2, "unknown command sevre; did you mean serve?"),
        ("-m a.gguf", 2, "try `forerun serve -m ...`"),
        ("serve -c many", 2, "-c: bad value 'many'"),
        ("serve --dry-run -m /no/such.gguf", 1, "/no/such.gguf does not exist"),
    ],
)
def test_an_error_is_one_line_and_a_status(line, status, message, capsys):
    assert main(line.split()) == status
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed


def test_a_dry_run_prints_the_plan_and_each_settings_source_and_loads_nothing(models, tmp_path, capsys, monkeypatch):
    model = write_tiny(tmp_path / "moe.gguf", models / "qwen35.gguf", recommended={"temp": 0.6})
    load = llama_cpp.llama_model_load_from_file
    monkeypatch.setattr(
        "llama_cpp.llama_model_load_from_file",
        lambda path, params: load(path, params) if params.vocab_only else pytest.fail("The weights were loaded."),
    )
    os.environ["LLAMA_ARG_TOP_K"] = "7"
    argv = ["serve", "--dry-run", "--config", "hybrid-moe-8gb", "-m", str(model), "-c", "512", "--api-key", "hunter2"]
    assert main(argv) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "--ctx-size 512 -c",
        "--top-k 7 LLAMA_ARG_TOP_K",
        "--n-rs-seq 7 LLAMA_N_RS_SEQ in hybrid-moe-8gb, line 23",
        "--temperature 0.6 the model's file",
        "--top-p 0.95 default",
        "--api-key (hidden) --api-key",
        "GGML_OP_OFFLOAD_MIN_BATCH 8",
        "Context: 512 tokens for one slot",
    } <= set(lines)
    assert lines[0] == f"Plan for {model}"
    assert any(line.startswith("Memory on CPU:") for line in lines[: lines.index("")])


@pytest.mark.parametrize("template", ["{% for message in messages %}", "{{ messages.no.such.field }}"])
def test_a_dry_run_fails_on_a_broken_chat_template(template, models, tmp_path, capsys):
    (file := tmp_path / "broken.jinja").write_text(template)
    assert main(["serve", "--dry-run", "-m", str(models / "llama.gguf"), "--chat-template-file", str(file)]) != 0
    (printed,) = capsys.readouterr().err.splitlines()
    assert "template" in printed


@pytest.mark.parametrize(("command", "most_lines"), [("serve", 40), ("cluster", 50), ("generate", 50), ("sweep", 50)])
def test_help_fits_a_screen_and_help_all_has_the_rest(command, most_lines, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def printed(flag):
        with pytest.raises(SystemExit, match="0"):
            main([command, flag])
        return capsys.readouterr().out

    short, whole = printed("--help"), printed("--help-all")
    assert len(short.splitlines()) <= most_lines
    assert max(map(len, short.splitlines())) <= 80
    assert all(flags in short for flags in ("-hf, --hf-repo", "-c, --ctx-size", "-ngl, --", "--help-all"))
    assert "--yarn-beta-fast" in whole
    assert "--yarn-beta-fast" not in short


def test_a_dry_run_downloads_nothing(tmp_path, capsys):
    assert main(["serve", "--dry-run", "-hf", "nobody/nothing", "--model-store", str(tmp_path)]) == 0
    assert "No plan yet" in capsys.readouterr().out


def test_the_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == settings_page(), "Run `make docs`."


def test_a_reader_that_has_left_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "server.cli.main", "--version"]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with os.fdopen(writing, "w") as pipe:
        done = subprocess.run(command, cwd=ROOT, env=buffered, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_any_character_is_printed_in_an_ascii_locale(models, tmp_path):
    (tmp_path / "zoë.gguf").symlink_to(models / "llama.gguf")
    command = [sys.executable, "-m", "server.cli.main", "serve", "--models-dir", tmp_path, "--dry-run"]
    assert "zoë".encode() in subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"})
