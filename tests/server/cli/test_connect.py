"""`forerun connect`, against a running server. tests/slow/harnesses gives its output to the real harnesses."""

import json
import subprocess
import tomllib

import pytest
import yaml

from server.cli.connect import base_url
from server.cli.harnesses import HARNESSES
from server.cli.main import main
from server.http.sockets import listen
from tests.support.agents import TEMPLATE
from tests.support.exchanges import scripted_server

# Whatever a file's name holds must stay text in JSON, TOML, YAML and the shell.
MODEL = 'org/it\'s "é" $(exit 1) #1:Q4'
KEY = "a-secret-key"


@pytest.fixture(scope="module")
def server(models):
    with scripted_server(models, engine={"ctx_size": 20000}, alias=[MODEL], api_key=KEY) as server:
        yield server


@pytest.fixture
def connect(server, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def connect(*arguments):
        assert main(["connect", *arguments, "--url", server.url, "--api-key", KEY]) == 0
        return capsys.readouterr()

    return connect


@pytest.mark.parametrize("harness", HARNESSES)
def test_no_file_is_written_and_the_key_is_named_but_not_printed(connect, tmp_path, harness):
    text = "".join(connect(harness))
    assert KEY not in text and "FORERUN_API_KEY" in text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("protocol, suffix", [("chat", "/v1"), ("responses", "/v1"), ("messages", "")])
def test_pi(connect, server, protocol, suffix):
    out, err = connect("pi", "--protocol", protocol)
    provider = json.loads(out)["providers"]["forerun"]
    assert provider["baseUrl"] == server.url + suffix
    assert provider["models"] == [{"id": MODEL, "contextWindow": 20000, "maxTokens": 5000}]
    assert '"reserveTokens": 5000' in err and "Warning" not in err


def test_each_harness_is_told_that_a_model_thinks_and_how_to_stop_it(models, capsys):
    def connect(harness):
        assert main(["connect", harness, "--url", server.url]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    with scripted_server(models, alias=["m"], chat_template=TEMPLATE) as server:
        (model,), opencode = connect("pi")["providers"]["forerun"]["models"], connect("opencode")
        assert (model["reasoning"], model["thinkingLevelMap"]) == (True, {"off": "none"})
        assert opencode["provider"]["forerun"]["models"]["m"]["variants"] == {"none": {"reasoningEffort": "none"}}
        assert connect("aider")["check-model-accepts-settings"] is False


def test_opencode(connect, server):
    provider = json.loads(connect("opencode").out)["provider"]["forerun"]
    assert provider["options"]["baseURL"] == f"{server.url}/v1"
    assert provider["models"] == {MODEL: {"limit": {"context": 20000, "output": 5000}}}


def test_codex_and_its_warning_of_a_small_context(connect, server):
    out, err = connect("Codex")
    config = tomllib.loads(out)
    assert (config["model"], config["model_context_window"]) == (MODEL, 20000)
    assert config["model_providers"][config["model_provider"]]["base_url"] == f"{server.url}/v1"
    assert "--ctx-size" in err


def test_claude_code(connect, server):
    names = "ANTHROPIC_BASE_URL ANTHROPIC_MODEL CLAUDE_CODE_MAX_CONTEXT_TOKENS ANTHROPIC_AUTH_TOKEN"
    names += " CLAUDE_STREAM_IDLE_TIMEOUT_MS"
    script = f"FORERUN_API_KEY=k\n{connect('claude-code').out}printenv {names}"
    values = subprocess.run(["sh", "-ec", script], capture_output=True, encoding="utf-8", check=True).stdout
    assert values.splitlines() == [server.url, MODEL, "20000", "k", "3600000"]


def test_aider(connect, server):
    out, err = connect("aider")
    assert yaml.safe_load(out) == {"model": f"openai/{MODEL}", "openai-api-base": f"{server.url}/v1"}
    assert '"max_input_tokens": 15000' in err


def test_the_servers_own_variables_find_it(server, monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_ARG_PORT", server.url.rpartition(":")[2])
    monkeypatch.setenv("LLAMA_API_KEY", f"{KEY},another")
    assert main(["connect", "codex"]) == 0
    assert server.url in capsys.readouterr().out


@pytest.mark.parametrize("text", ["127.0.0.1:9", " http://127.0.0.1:9/ ", '"http://127.0.0.1:9/v1/"', "0.0.0.0:9/v1"])
def test_an_address_is_taken_as_people_paste_it(text):
    assert base_url(text) == "http://127.0.0.1:9"


def test_each_failure_is_one_line_that_says_what_to_do(server, capsys):
    def failure(*arguments):
        assert main(["connect", *arguments]) != 0
        out, err = capsys.readouterr()
        assert not out and err.count("\n") == 1
        return err

    with listen(["127.0.0.1"], 0) as [listener]:
        closed = listener.getsockname()[1]
    assert "forerun serve" in failure("pi", "--port", str(closed))
    assert "--api-key" in failure("pi", "--url", server.url)
    assert "--api-key" in failure("pi", "--url", server.url, "--api-key", "wrong")
    assert "opencode" in failure("emacs")
    assert "for pi" in failure("codex", "--protocol", "chat")
    assert "http" in failure("pi", "--url", "ftp://127.0.0.1")
