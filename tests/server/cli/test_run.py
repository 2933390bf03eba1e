"""`forerun run`, `ps` and `stop`. The chat is tested in a real terminal."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial
from unittest import mock

import pexpect
import pytest

from server.cli.main import main
from tests.support.agents import TEMPLATE, thought
from tests.support.exchanges import scripted_server, wait_for_load
from tests.support.routers import folder_of, router
from tests.support.servers import PATIENCE, ROOT

UP, BACKSPACE = "\x1b[A", "\x7f"


@pytest.fixture(scope="module")
def server(models):
    engine = {"ctx_size": 4096, "seconds_per_pass": 0.002, "spec_type": "none"}
    with scripted_server(models, engine=engine, chat_template=TEMPLATE, alias="served") as server:
        yield server


def run(*arguments, stdin=""):
    command = [sys.executable, "-m", "server.cli.main", "run", *map(str, arguments)]
    environment = os.environ | {"LLAMA_ARG_THREADS": "1", "LLAMA_ARG_N_PREDICT": "5", "LLAMA_ARG_CTX_SIZE": "512"}
    return subprocess.run(
        command, cwd=ROOT, env=environment, input=stdin, capture_output=True, text=True, timeout=PATIENCE
    )


def test_a_chat_in_a_terminal_has_editing_and_history_and_outlasts_ctrl_c(server, tmp_path):
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-m", "server.cli.main", "run", "served", "--url", server.url, "--verbose"]
    # A shell's background job ignores SIGINT, and would pass that on.
    in_the_foreground = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with pexpect.spawn(
        sys.executable,
        arguments,
        cwd=ROOT,
        env=environment,
        timeout=PATIENCE,
        encoding="utf-8",
        preexec_fn=in_the_foreground,
    ) as terminal:

        def say(keys, reply):
            server.script.reply = reply
            terminal.expect_exact(">>>")
            terminal.send(keys + "\r")

        say(f"Firsx{BACKSPACE}t", thought("Hm.") + "One\x1b[2J.")
        terminal.expect("tokens/s")
        assert "\x1b[2mThinking: H" in terminal.before and "\x1b[2J" not in terminal.before
        # At its own pace the script could end before Ctrl-C arrives.
        with mock.patch.object(server.target, "seconds_per_row", 0.005):
            say("Second", "Endless " * 400)
            terminal.expect_exact("Endless Endless")
            terminal.sendintr()
            wait_for_load(server, 0)
        say(UP + UP, "Three.")
        terminal.expect("tokens/s")
        assert server.prompts[-1].count("First") == 2 and 1 < server.prompts[-1].count("Endless") < 400
        say("/clear\rAnew", "Four.")
        terminal.expect("tokens/s")
        assert "First" not in server.prompts[-1]
        terminal.expect_exact(">>>")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
    history = tmp_path / "forerun/history"
    assert ("Second" in history.read_text(), history.stat().st_mode & 0o777) == (True, 0o600)


def test_piped_text_joins_the_prompt_and_only_the_answer_goes_to_stdout(server):
    server.script.reply = thought("Hm.") + "Yes."
    done = run("served", "Is", "it?", "--url", server.url, "--system", "Be brief.", stdin="A log.\n")

    assert (done.returncode, done.stdout, done.stderr) == (0, "Yes.\n", "Thinking: Hm.\n\n")
    assert "Be brief." in server.prompts[-1] and "A log.\n\nIs it?" in server.prompts[-1]


def test_another_model_than_the_servers_own_is_never_answered_by_it(server):
    done = run("other", "Hi", "--url", server.url)

    assert (done.returncode, "has no model other" in done.stderr) == (1, True)


def test_with_no_server_one_is_started_for_the_time_being(models):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = run(models / "llama.gguf", "Hi", "--port", unused.getsockname()[1], "--verbose")

    assert (done.returncode, "reply: 5 tokens" in done.stderr) == (0, True)


def test_ps_shows_what_run_has_loaded_and_stop_unloads_it(models, tmp_path, capsys):
    with router(tmp_path, "--models-dir", folder_of(models, tmp_path / "models", "llama"), "-n", 2) as server:
        address = ("--port", server.url.rpartition(":")[2])
        assert run("llama", "Hi", *address).returncode == main(["ps", *address]) == 0
        name, *_, share, _, leaves = capsys.readouterr().out.splitlines()[1].split()
        assert (name, share, leaves) == ("llama", "0%", "never")
        assert (main(["stop", "nope", *address]), main(["stop", "llama", *address]), main(["ps", *address])) == (
            1,
            0,
            0,
        )
        assert "llama" not in capsys.readouterr().out
