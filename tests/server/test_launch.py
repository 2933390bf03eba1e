"""One call gives a script a running server."""

import subprocess
import sys

import httpx
import openai
import psutil
import pytest

from server.launch import StartError, serving
from tests.support.routers import has_ended
from tests.support.servers import ROOT, wait_until

SMALL = ("-t", 1, "-c", 512)


def test_the_official_client_chats_inside_the_block_and_the_server_is_gone_after_it(models):
    with serving(models / "llama.gguf", *SMALL, "--alias", "mine") as server:
        client = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
        )
        reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}], max_tokens=3)
        assert (reply.model, reply.usage.completion_tokens) == ("mine", 3)
        assert "Serving mine" in server.log_file.read_text()
    with pytest.raises(httpx.ConnectError):
        httpx.get(server.url, trust_env=False)


@pytest.mark.parametrize(
    ("arguments", "words"), [(["missing.gguf"], "does not exist"), ([None, "--nope"], "unknown flag")]
)
def test_a_start_that_fails_raises_its_cause(arguments, words):
    with pytest.raises(StartError, match=words), serving(*arguments):
        pass


def test_the_server_ends_with_a_script_that_is_killed(models):
    script = (
        f"from server.launch import serving\nwith serving({str(models / 'llama.gguf')!r}, *{SMALL}): input('ready\\n')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"ready\n"
        [child] = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: has_ended(child))
