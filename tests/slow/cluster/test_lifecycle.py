"""How `forerun cluster` starts, fails to start, and stops."""

import psutil
import pytest

from tests.slow.cluster.clusters import COMMAND, wait_for_health
from tests.support.exchanges import data_of, finish_reasons
from tests.support.servers import client_for, process

pytestmark = pytest.mark.timeout(600)


def test_sigterm_drains_saves_the_cache_and_leaves_no_process(models, tmp_path):
    flags = ("-m", models / "llama.gguf", "--cache-dir", tmp_path / "cache", "--cache-write-delay", 600)
    with (
        process(
            *flags, "--shutdown-timeout", 100, "--replicas", 1, "--port", 8081, command=COMMAND, wait=False
        ) as server,
        client_for("http://127.0.0.1:8081") as http,
    ):
        wait_for_health(http, server)
        children = psutil.Process(server.process.pid).children(recursive=True)
        body = {"prompt": "A long prompt. " * 100, "max_tokens": 2000, "ignore_eos": True, "speculative": False}
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            server.process.terminate()
            assert finish_reasons(data_of(reply.iter_lines())) == ["length"]
        assert server.process.wait(120) == 0, server.log
        assert list((tmp_path / "cache").iterdir())
        assert psutil.wait_procs(children, timeout=30)[1] == []


def test_a_model_that_cannot_load_ends_the_command_with_its_cause(models):
    flags = ("-m", models / "llama.gguf", "--chat-template-file", "missing.jinja", "--replicas", 1)
    with process(*flags, command=COMMAND, wait=False) as server:
        assert server.process.wait(400) == 1
        [line] = [line for line in server.log.splitlines() if line.startswith("forerun: ")]
        assert "missing.jinja" in line and len(line) < 300
