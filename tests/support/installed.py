"""A server that some other installation runs: a container's, or another virtual environment's."""

import re
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from openai import OpenAI

from tests.support.servers import PATIENCE, ProcessServer, client_for, wait_until


@contextmanager
def serving(command, *, env=None, patience=PATIENCE):
    """Runs `command` in an empty folder until its server is ready, and afterwards ends it with its children."""
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        child = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = ProcessServer(child, Path(log.name))

        def port():
            assert child.poll() is None, f"The server exited with {child.returncode}:\n{server.log}"
            return re.search(r"Serving .* on http://[\d.]+:(\d+)", server.log)

        try:
            server.url = f"http://127.0.0.1:{wait_until(port, 'the server', patience)[1]}"
            with client_for(server.url) as server.http:
                yield server
        finally:
            if child.poll() is None:
                for process in psutil.Process(child.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            child.kill()
            child.wait()


def assert_streams_an_answer(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        stream = client.chat.completions.create(model="", messages=messages, temperature=0, max_tokens=24, stream=True)
        pieces = [text for chunk in stream for choice in chunk.choices if (text := choice.delta.content)]
    assert len(pieces) > 1
    assert "Paris" in "".join(pieces)
    assert server.http.get("/props").json()["engine"]["cpu_kernels"]["same_bits"], "it runs without our kernels"
