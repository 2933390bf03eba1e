"""Ollama writes a store, Forerun serves it as docs/ollama.md says, and both get the same requests."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pexpect
import pytest

from tests.support.exchanges import user
from tests.support.servers import PATIENCE, client_for, wait_until

pytestmark = pytest.mark.timeout(900)

THEIRS, OURS = "127.0.0.1:11500", "127.0.0.1:11434"
GREEDY = {"temperature": 0, "num_predict": 12}
ASKED = {"model": "terse", "options": GREEDY}
QUESTION = "What is the capital of France?"


def ollama_command(host, *arguments, check=True):
    environment = os.environ | {"OLLAMA_HOST": host}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run(["ollama", *map(str, arguments)], env=environment, **options)
    assert (done.returncode == 0) == check, done.stderr
    return done.stdout if check else done.stderr


@contextmanager
def started(host, *command, **variables):
    def answers():
        with suppress(httpx.TransportError):
            return http.head("/").is_success

    with subprocess.Popen(command, env=os.environ | variables) as server, client_for(f"http://{host}") as http:
        try:
            wait_until(answers)
            yield http
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def ollama(store, tmp_path_factory):
    """Its store is in its usual place, in the suite's own home folder."""
    modelfile = tmp_path_factory.mktemp("create") / "Modelfile"
    [small], [embedder] = (
        store.glob(f"v1/*/{name}") for name in ("smollm2-135m-instruct/*Q8_0.gguf", "all-minilm-l6-v2/*F16.gguf")
    )
    texts = {
        "terse": f'FROM {small}\nSYSTEM "Be brief."\nPARAMETER top_k 1\nPARAMETER num_predict 30',
        "team/embed:v1": f"FROM {embedder}",
    }
    with started(THEIRS, "ollama", "serve", OLLAMA_HOST=THEIRS, OLLAMA_NO_CLOUD="1") as http:
        for name, text in texts.items():
            modelfile.write_text(text)
            ollama_command(THEIRS, "create", name, "-f", modelfile)
        yield http


@pytest.fixture(scope="module")
def forerun(ollama):
    def files():
        return {path: path.stat().st_mtime_ns for path in (Path.home() / ".ollama/models").rglob("*")}

    before = files()
    with started(OURS, Path(sys.executable).with_name("forerun"), "serve", "--config", "ollama") as http:
        yield http
    assert files() == before


def fields(value):
    """The names in a value, at every depth, with the kind of each."""
    if isinstance(value, dict):
        return {name: "header" if name == "model_info" else fields(each) for name, each in value.items()}
    return (
        [fields(each) for each in value[:1]]
        if isinstance(value, list)
        else "number"
        if type(value) in (int, float)
        else type(value)
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat", ASKED | {"messages": [user(QUESTION)]}),
        ("chat", ASKED | {"messages": [user(QUESTION)], "stream": False, "logprobs": True, "top_logprobs": 2}),
        ("chat", ASKED | {"messages": [user(QUESTION)], "stream": False, "format": {"enum": ["Paris"]}}),
        ("chat", {"model": "terse"}),
        ("generate", ASKED | {"prompt": QUESTION}),
        ("generate", ASKED | {"prompt": "One, two, three,", "raw": True, "stream": False}),
        ("generate", {"model": "terse"}),
        ("ps", None),
        ("generate", {"model": "terse", "keep_alive": 0}),
        ("embed", {"model": "team/embed:v1", "input": ["a", "b"]}),
        ("embeddings", {"model": "team/embed:v1", "prompt": "a"}),
        ("tags", None),
        ("version", None),
        ("show", {"model": "terse"}),
        ("show", {"model": "nope"}),
        ("chat", {"model": "nope", "messages": [user(QUESTION)]}),
    ],
)
def test_both_servers_reply_with_the_same_status_type_and_fields(ollama, forerun, path, body):
    def summary(http):
        reply = http.post(f"/api/{path}", json=body) if body else http.get(f"/api/{path}")
        lines = [json.loads(line) for line in reply.text.splitlines()]
        return reply.status_code, reply.headers["content-type"].partition(";")[0], fields(lines[0]), fields(lines[-1])

    assert summary(forerun) == summary(ollama)


def test_both_give_the_same_vectors_and_details(ollama, forerun):
    body = {"model": "team/embed:v1", "input": "How do I read a file?"}
    theirs, ours = (np.array(http.post("/api/embed", json=body).json()["embeddings"][0]) for http in (ollama, forerun))
    shown = [http.post("/api/show", json={"model": "terse"}).json() for http in (ollama, forerun)]

    assert theirs @ ours > 0.999
    assert (
        len(
            {
                (each["system"], each["details"]["quantization_level"], each["model_info"]["general.parameter_count"])
                for each in shown
            }
        )
        == 1
    )


def test_ollamas_own_command_works(forerun):
    assert {"terse:latest", "team/embed:v1"} <= set(ollama_command(OURS, "list").split())
    assert all(word in ollama_command(OURS, "show", "terse") for word in ("llama", "Q8_0", "completion", "Be brief."))
    assert "Paris" in ollama_command(OURS, "run", "terse", QUESTION)
    assert all(word in ollama_command(OURS, "ps") for word in ("terse:latest", "100% CPU", "minutes from now"))
    assert len(json.loads(ollama_command(OURS, "run", "team/embed:v1", "a text"))) == 384
    ollama_command(OURS, "stop", "terse")
    assert "terse" not in ollama_command(OURS, "ps")
    assert "forerun pull" in ollama_command(OURS, "run", "nope", "Hi", check=False)


@pytest.mark.parametrize(
    "program", ["ollama", str(Path(sys.executable).with_name("forerun"))], ids=["ollama", "forerun"]
)
def test_a_chat_in_the_terminal_finds_the_server_with_no_address(forerun, program):
    with pexpect.spawn(program, ["run", "terse"], timeout=PATIENCE, encoding="utf-8") as terminal:
        terminal.expect_exact(">>>")
        terminal.send(f"{QUESTION}\r")
        terminal.expect_exact("Paris")
    assert [each["name"] for each in forerun.get("/api/ps").json()["models"] if "terse" in each["name"]] == [
        "terse:latest"
    ]
