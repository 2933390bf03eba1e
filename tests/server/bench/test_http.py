"""`forerun bench http` against real servers."""

import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from server.bench.launch import Launcher
from server.bench.runner import context_for, has_room_for_another
from server.bench.schedule import Stage
from server.bench.sides import parse_sides, parse_url
from server.cli.main import main
from tests.support.agents import TEMPLATE, call
from tests.support.scripted import scripted_engine
from tests.support.servers import ROOT, running, wait_until

EDIT = '{"path": "a", "old_string": "one two three", "new_string": "one two three four"}'
SMALL = ["--categories", "story", "--depths", "shallow", "--clients", "1"]


def bench(capsys, *arguments):
    status = main(["bench", "http", *map(str, arguments)])
    return status, *capsys.readouterr()


def scripted(smollm, order=None, name="", reply=EDIT, **settings):
    def script(prompt):
        if order is not None:
            order.append((name, prompt))
        return reply

    return scripted_engine(smollm, script, **{"ctx_size": 16384, "spec_policy": "fixed", **settings})


def test_sides_take_turns_on_identical_inputs_that_never_repeat(smollm, capsys, tmp_path):
    order = []
    with running(scripted(smollm, order, "a")) as a, running(scripted(smollm, order, "b", spec_type="none")) as b:
        output = tmp_path / "results.json"
        status, out, err = bench(capsys, f"a={a.url}", "--repeats", 1, f"b={b.url}/v1/", "--json", "-o", output)
    results = json.loads(out)
    assert status == 0
    assert results == json.loads(output.read_text())
    assert results["summary"]["cautions"] == []
    assert "deep rewrite (debounce), generation: a " in err

    sent = {side: sorted(prompt for name, prompt in order if name == side) for side in "ab"}
    assert sent["a"] == sent["b"]
    repeated = {prompt for prompt in sent["a"] if sent["a"].count(prompt) > 1}
    assert all("Count from one" in prompt or "Say the number" in prompt for prompt in repeated)
    first_to_go = [next(name for name, prompt in order if word in prompt) for word in ("settle_orders", "retry.py")]
    assert first_to_go == ["a", "b"]

    trials = {(trial["depth"], trial["category"], trial["clients"]): trial["sides"] for trial in results["trials"]}
    assert len(trials) == 2 * (7 + 1) + 2
    assert len(trials["shallow", "run", 1]["a"]["replies"]) == 3
    assert len(trials["deep", "mixed", 4]["a"]["replies"]) == 4
    assert trials["deep", "story", 1]["a"]["replies"][0]["cached_tokens"] > 2000
    kept = {row["side"]: row["accept_rate"] for row in results["summary"]["rows"] if row["cell"]["category"] == "edit"}
    assert kept["a"] > 0
    assert kept["b"] is None


def test_recorded_requests_go_to_each_side_with_their_own_history_tools_and_sampling(smollm, capsys, tmp_path):
    tools = [{"type": "function", "function": {"name": "read", "description": "Reads a file."}}]
    history = [{"role": role, "content": f"{role} text"} for role in ("user", "assistant", "user")]
    bodies = [{"model": "gone", "messages": history[:count], "tools": tools, "temperature": 0.6} for count in (1, 3)]
    (path := tmp_path / "pi.jsonl").write_text("".join(f"{json.dumps(body)}\r\n" for body in bodies))
    order = []

    with running(scripted(smollm, order, "a", call("read")), chat_template=TEMPLATE) as server:
        status, out, _ = bench(capsys, f"a={server.url}", "--requests", path, "--json")
        path.write_text('{"messages": []}\n{"prompt": "x"}')
        refused = bench(capsys, server.url, "--requests", path)

    (trial,) = json.loads(out)["trials"]
    assert (status, trial["category"], trial["inputs"]) == (0, "agent", ["pi"])
    assert [reply["text"] for reply in trial["sides"]["a"]["replies"]] == ["read{}"] * 2
    assert [("Reads a file." in prompt, "assistant text" in prompt) for _, prompt in order[1:]] == [
        (True, False),
        (True, True),
    ]
    assert refused[0] and "pi.jsonl, line 2" in refused[2]


def test_a_second_run_on_the_same_server_is_flagged(smollm, capsys):
    with running(scripted(smollm), api_key="secret") as server:
        runs = [bench(capsys, server.url, *SMALL, "--repeats", 1, "--api-key", "secret") for _ in range(2)]
        status, _, err = bench(capsys, server.url, *SMALL)
    assert ["had seen this input" in out for _, out, _ in runs] == [False, True]
    assert (status, "answered 401" in err) == (1, True)


def test_a_failed_request_spoils_only_its_own_figure(smollm, capsys):
    with running(scripted(smollm)) as large, running(scripted(smollm, reply="Other words.", ctx_size=300)) as small:
        sides = f"large={large.url}", f"small={small.url}"
        status, out, _ = bench(capsys, *sides, *SMALL, "--categories", "rewrite,story", "--repeats", 1)
    assert status == 1
    assert "shallow rewrite (forty-lines): small failed: /v1/chat/completions answered 400" in out
    assert "shallow story (lighthouse): the text differs from large's on small" in out


def test_started_servers_get_their_flags_alone_and_are_ended(models, capsys, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "would-lock-the-benchmark-out")
    before = psutil.Process().children()
    sides = [
        "--side",
        "fixed=forerun --spec-policy fixed",
        "--side",
        "plain",
        "--flags",
        "-t 1 -fa off",
        "--at-once",
        1,
    ]
    status, out, _ = bench(capsys, "-m", models / "llama.gguf", *sides, *SMALL, "--repeats", 1, "--json")
    results = json.loads(out)
    assert status == 0
    assert results["sides"]["fixed"] == "forerun -t 1 -fa off --spec-policy fixed"
    assert [row["accept_rate"] is None for row in results["summary"]["rows"]] == [False, True]
    (trial,) = results["trials"]
    assert {side: measured["shift"] for side, measured in trial["sides"].items()} == {"fixed": 0, "plain": 1}
    assert "plain ran afterwards" in results["summary"]["cautions"][0]
    assert psutil.Process().children() == before


def test_a_server_that_cannot_start_says_why(models, capsys):
    status, _, err = bench(capsys, "-m", models / "llama.gguf", "--side", "odd=forerun --spec-policy never", *SMALL)
    assert status == 1
    assert "odd: the server ended with status 2" in err
    assert "--spec-policy" in err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_server(models, how):
    command = [sys.executable, "-m", "server.cli.main", "bench", "http", "-m", models / "llama.gguf", "--side", "plain"]
    # A shell's background job inherits an ignored SIGINT.
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        children = psutil.Process(run.pid).children
        (server,) = wait_until(lambda: [child for child in children() if "serve" in child.cmdline()])
        run.send_signal(how)
    assert run.returncode == 128 + how
    assert not server.is_running()


def test_a_side_is_a_preset_with_further_flags(tmp_path):
    (side,) = parse_sides("long drafts = draft-model --spec-draft-n-max 7 --alias 'a, b'")
    command = Launcher(tmp_path / "my model", {"llama-server": tmp_path / "peer"}, tmp_path / "draft").command(
        side, 1, 4096
    )
    assert side.name == "long drafts"
    assert command[:3] == [str(tmp_path / "peer"), "-m", str(tmp_path / "my model")]
    assert command[command.index("-md") + 1] == str(tmp_path / "draft")
    assert command[-4:] == ["--spec-draft-n-max", "7", "--alias", "a, b"]


def test_a_side_that_divides_its_context_gets_room_in_every_slot():
    stage = Stage("deep", 1, ())
    assert [context_for(stage, side.slots) for side in parse_sides("no-drafts,split")] == [4096, 4 * 3072]


def test_servers_are_started_only_while_their_caches_have_room_to_grow():
    assert [has_room_for_another(servers, 20, 20 - 3 * servers) for servers in (1, 2, 3)] == [True, True, False]


def test_a_password_in_an_address_is_not_saved():
    side = parse_url("user:secret@localhost:8080/v1")
    assert (side.name, side.definition) == ("localhost:8080", "http://localhost:8080/v1")


def test_a_server_that_is_not_there_is_named(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, err = bench(capsys, f"gone=127.0.0.1:{unused.getsockname()[1]}")
    assert (status, "gone: cannot reach the server" in err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a server's URL"),
        (["ftp://localhost"], "not a server's address"),
        (["localhost:port"], "not a server's address"),
        (["--side", "fastest"], "not a preset"),
        (["--side", "a=forerun 'open"], "cannot split"),
        (["--side", "plain,plain"], "two sides are named plain"),
        (["--side", "no-drafts"], "need --llama-server"),
        (["--llama-server", "no/such/file"], "is not a program"),
        (["--side", "a=forerun -md {draft}", "-m", "other.gguf"], "give -md"),
        (["--side", "plain", "--inputs", "nothing"], "no input is named nothing"),
        (["--side", "plain", "--workloads", "no/such/folder"], "has none of"),
    ],
)
def test_a_wrong_command_line_gets_one_clear_line(capsys, arguments, cause):
    status, _, err = bench(capsys, *arguments)
    (line,) = err.splitlines()
    assert status != 0
    assert cause in line
