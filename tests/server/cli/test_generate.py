import io
import re
import subprocess
import sys

import pytest

from server.cli.main import main
from speculative import Engine
from tests.support.agents import TEMPLATE, thought
from tests.support.scripted import scripted_engine
from tests.support.servers import ROOT

PROMPT = "Repeat this:\nthe quick brown fox jumps over the lazy dog, café"


@pytest.fixture
def run(smollm, monkeypatch, capsys):
    """Runs the command on a model that gives `reply`. Returns its status, stdout, stderr and the model's prompts."""

    def run(*arguments, reply="Yes.", stdin=b""):
        engine = scripted_engine(smollm, lambda _: reply, spec_policy="fixed")
        monkeypatch.setattr(Engine, "load", lambda _: engine)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main(["generate", "-m", str(smollm), *map(str, arguments)])
        return status, *capsys.readouterr(), engine.prompts

    return run


def test_a_real_model_answers_with_none_of_the_servers_code(smollm):
    script = "import sys; from server.cli.main import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    arguments = ["generate", "-m", smollm, "-t", "1", "-c", "256", "--temp", "0", "-n", "12"]
    command = [sys.executable, "-c", script, *arguments, "What is the capital of France?"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    *_, closing, modules = done.stderr.splitlines()
    assert "Paris" in done.stdout
    assert re.match(r"prompt: \d+ tokens at [\d.]+ tokens/s; reply: \d+ tokens at [\d.]+ tokens/s; ", closing)
    # One config file serves every command, so each package's settings are read.
    serving = re.findall(r"\b(?:fastapi|server\.(?:api|slots|cache)\.(?!settings)\w+|server\.service)\b", modules)
    assert serving == []


def test_a_reader_that_leaves_ends_it_quietly(models):
    arguments = ["generate", "-m", models / "llama.gguf", "-t", "1", "-c", "512", "--raw", "Hi"]
    command = [sys.executable, "-m", "server.cli.main", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        run.stdout.close()
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == 141


def test_the_prompt_goes_through_the_chat_template_unless_raw(run):
    assert run("Hi", "-sys", "Be brief.")[3] == [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    ]
    assert run("--raw", "-p", "Hi")[3] == ["Hi"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_saved_or_piped_prompt_is_the_typed_one(run, tmp_path, encoding):
    data = f"{PROMPT}\n".replace("\n", "\r\n").encode(encoding)
    (tmp_path / "my prompt").write_bytes(data)
    assert run("--raw", "-f", tmp_path / "my prompt")[3] == run("--raw", stdin=data)[3] == [PROMPT]


def test_stdout_is_the_reply_alone_and_stderr_counts_the_drafts(run):
    status, out, err, _ = run(PROMPT, reply=f"{PROMPT} 🦊")
    assert (status, out) == (0, f"{PROMPT} 🦊\n")
    kept, sent = map(int, re.search(r"draft tokens kept: lookup (\d+)/(\d+)$", err).groups())
    assert 5 < kept <= sent
    assert "\x1b[32m lazy\x1b[0m" in run(PROMPT, "--show-drafts", reply=PROMPT)[1]


def test_the_token_limit_holds(run):
    assert run("Hi", "-n", 2, reply="one two three")[1] == "one two\n"


def test_a_terminal_gets_no_control_characters_from_the_model(run, monkeypatch):
    assert run("Hi", reply="a\x1b[2Jb")[1] == "a\x1b[2Jb\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("Hi", reply="a\x1b[2Jb")[1] == "a[2Jb\n"


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ([], b" \n", "the prompt is empty"),
        ([], b"caf\xe9", "stdin, line 1: this is not UTF-8"),
        ([], b"one\n" + "two".encode("utf-16-le"), "stdin, line 2: expected a text file"),
        (["caf\udce9"], b"", "not UTF-8"),
        (["-f", "no/such/file"], b"", "no/such/file cannot be read"),
        (["Hi", "-f", "file"], b"", "not allowed with"),
        (["Hi", "-n", "0"], b"", "-n must be"),
        (["word " * 9000], b"", "the context holds 8192"),
    ],
)
def test_bad_input_gets_one_clear_line(run, arguments, stdin, cause):
    status, out, err, _ = run(*arguments, stdin=stdin)
    (line,) = err.splitlines()
    assert (status != 0, out) == (True, "")
    assert cause in line


@pytest.mark.parametrize(("name", "flag"), [("owner/repo:Q8_0", "-hf"), ("models/a.gguf", "-m")])
def test_a_models_name_is_not_taken_for_the_prompt(capsys, name, flag):
    assert main(["generate", name]) == 2
    assert f"put {flag} before it" in capsys.readouterr().err


def test_piped_text_comes_before_the_question(smollm, monkeypatch, tmp_path):
    engine = scripted_engine(smollm, lambda _: "Yes.", spec_policy="fixed")
    monkeypatch.setattr(Engine, "load", lambda _: engine)
    (tmp_path / "log").write_text("It failed.\n")
    with (tmp_path / "log").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert main(["generate", "-m", str(smollm), "Why?"]) == 0
    assert "It failed.\n\nWhy?" in engine.prompts[0]


def test_a_thought_keeps_to_its_budget_and_goes_where_the_format_says(run):
    flags = ("--chat-template", TEMPLATE, "--reasoning", "on", "Why?")
    reply = thought("one two three four five six") + "So."

    assert "five" in run(*flags, "-n", 12, reply=reply)[1]
    assert "five" not in run(*flags, "--reasoning-budget", 2, "-n", 12, reply=reply)[1]
    _, answer, rest, _ = run(*flags, "--reasoning-format", "deepseek", reply=reply)
    assert (answer, "three" in rest) == ("So.\n", True)


def test_windows_itself_is_told_to_use_wsl(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")

    assert main(["generate", "Why?"]) == 2
    assert "Use WSL2" in capsys.readouterr().err
