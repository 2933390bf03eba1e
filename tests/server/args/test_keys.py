"""Whoever tries to give the server a key gets that key, or no start."""

import os
import shlex
from unittest import mock

import pytest
from starlette.datastructures import Headers

from server.args.arguments import read
from server.args.config import preset_names
from server.errors import RequestError, UsageError
from server.http.keys import Keys
from server.settings.server import ServerSettings
from speculative.errors import InputError


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the keys of a server that is started with this command line, config file and key file."""
    monkeypatch.chdir(tmp_path)

    def keys_of(line="", config=None, key_file=None):
        argv = shlex.split(line)
        while argv and not argv[0].startswith("-"):
            os.environ.update([argv.pop(0).split("=", 1)])
        for flag, name, content in (("--config", "my.env", config), ("--api-key-file", "keys", key_file)):
            if content is not None:
                (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
                argv = [flag, name, *argv]
        return Keys(read(ServerSettings, argv, prog="forerun serve", description="").settings)

    with mock.patch.dict(os.environ, {"MY_KEY": "hunter2"}, clear=True):
        yield keys_of


def admitted(keys, *offers):
    def admits(offer):
        try:
            keys.key_id(Headers({"x-api-key": offer}))
        except RequestError:
            return False
        return True

    return [offer for offer in offers if admits(offer)]


def refusal(start, **given):
    with pytest.raises((UsageError, InputError)) as error:
        start(**given)
    assert "hunter2" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--api-key ''", "--api-key is empty"),
        ("--api-key= --api-key hunter2", "--api-key is empty"),
        ("--api-key ,", "the key is empty"),
        ("--api-key hunter2,", "the key is empty"),
        ("--api-key '$MY_KEY'", "was not expanded"),
        ("--api-key hunter1 hunter2", "unrecognized arguments"),
        ("--api-key-file a --api-key-file b", "only one would count"),
        ("--config ''", "no such file or preset"),
        ("LLAMA_API_KEY=", "LLAMA_API_KEY is empty"),
        ("LLAMA_API_KEY='\"\"'", "LLAMA_API_KEY is empty"),
        ("LLAMA_ARG_API_KEY_FILE=", "LLAMA_ARG_API_KEY_FILE is empty"),
        ("LLAMA_API_KEY='${MY_KEY}'", "was not expanded"),
        ("LLAMA_API_KEY='hunter2 # dana'", "holds a space"),
        ("LLAMA_API_KEY=hunter2\u200b", "invisible character"),
        ("LLAMA_API_KEY=hunter1 LLAMA_ARG_API_KEY=hunter2", "only one would count"),
        ("LLAMA_API_KEYS=hunter2", "LLAMA_API_KEYS is no setting"),
        ("LLAMA_API_KYE=hunter2", "LLAMA_API_KYE is no setting"),
        ("LLAMA_API_KEY_FILE=keys", "LLAMA_API_KEY_FILE is no setting"),
        ("llama_api_key=hunter2", "llama_api_key is no setting"),
        ("FORERUN_API_KEY=hunter2 --host 0.0.0.0", "FORERUN_API_KEY gives this server no key"),
    ],
)
def test_a_failed_attempt_to_set_a_key_stops_the_start(start, line, message):
    assert message in refusal(start, line=line)


def test_an_empty_flag_does_not_beat_a_real_key(start):
    assert "--api-key is empty" in refusal(start, line="--api-key ''", config="LLAMA_API_KEY=hunter2")


def test_a_second_config_file_keeps_the_first_ones_key(start):
    assert admitted(start("--config cpu", config="LLAMA_API_KEY=hunter2"), "hunter2", "") == ["hunter2"]


@pytest.mark.parametrize(
    "text",
    [
        "LLAMA_API_KEY=",
        "LLAMA_API_KEY= # to do",
        "LLAMA_API_KEY=${UNSET:-}",
        "FORERUN_API_KEY=hunter2",
        "API_KEY=hunter2",
        "export A=1 LLAMA_API_KEY=hunter2",
        'A="1\nLLAMA_API_KEY=hunter2\nB=2"',
        "# the end of one file\ufeffLLAMA_API_KEY=hunter2",
        "LLAMA_API_KEY=hunter1\nLLAMA_API_KEY=hunter2",
        "LLAMA_API_KEY=$UNSET",
        "LLAMA_API_KEY=my$hunter2",
        "LLAMA_API_KEY=$(cat f)",
        "LLAMA_API_KEY=`cat f`",
        "LLAMA_API_KEY=${MY_KEY:?x}",
        "LLAMA_API_KEY=%K%",
        "LLAMA_API_KEY='$MY_KEY'",
        'LLAMA_API_KEY=hunter2"',
    ],
)
def test_a_config_line_that_gives_no_key_or_the_wrong_one_is_refused_by_its_number(start, text):
    assert "my.env, line 2" in refusal(start, config=f"LLAMA_ARG_PORT=1\n{text}\n")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("LLAMA_API_KEY=$MY_KEY", "hunter2"),
        ('FORERUN_API_KEY=a$MY_KEY\nLLAMA_API_KEY="$FORERUN_API_KEY"', "ahunter2"),
        ("LLAMA_API_KEY='pa$$word'", "pa$$word"),
    ],
)
def test_a_key_in_a_config_file_is_expanded_as_in_a_shell(start, text, key):
    assert admitted(start(config=text), key, "$MY_KEY", "$FORERUN_API_KEY") == [key]


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_starts_with_no_key_among_other_programs_keys(start, preset):
    assert not start(f"OPENAI_API_KEY=k OLLAMA_API_KEY=k LLAMA_API_URL=u --config {preset} --host 0.0.0.0")
    assert not start(f"FORERUN_API_KEY=k --config {preset}")


def test_a_key_file_gives_the_meant_keys_only(start):
    files = ["# ours\r\none\r\n", '# theirs\ntwo # dana\n"a, b" # quoted\nYWI/+w==\np@ss#w0rd!\n']
    keys = start(key_file=b"".join(text.encode("utf-8-sig") for text in files))
    meant = ["one", "two", "a, b", "YWI/+w==", "p@ss#w0rd!"]
    assert admitted(keys, *meant, "\ufeff# theirs".encode().decode("latin-1"), "two # dana", "a") == meant


@pytest.mark.parametrize(
    "line",
    [
        *("; old keys", ";hunter2", "//hunter2", "Old keys", "[keys]", "-----", '""', "$MY_KEY", "<your-key>"),
        *("hunter1,hunter2", "dana: hunter2", "- hunter2", "LLAMA_API_KEY=hunter2", "hunter1\ufeffhunter2"),
    ],
)
def test_a_line_of_a_key_file_that_may_not_be_one_key_is_refused_by_its_number(start, line):
    assert "--api-key-file keys, line 3: " in refusal(start, key_file=f"one\n\n{line}\n")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1,::1"])
def test_a_server_on_loopback_starts_beside_another_programs_key(start, host):
    assert not start(f"API_KEY=k --host {host}")
