"""A running server for a script or a test."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

__all__ = ["Server", "StartError", "serving"]

# They would move the server away from the address that is returned.
_NOT_INHERITED = ("LLAMA_ARG_SSL_", "LLAMA_ARG_API_PREFIX")
_POLL_SECONDS = 0.05


class StartError(RuntimeError):
    """The message is the last line of the server's log."""


@dataclass(frozen=True)
class Server:
    # As Anthropic's and Ollama's clients take it. OpenAI's need `/v1` after it.
    url: str
    log_file: Path


@contextmanager
def serving(
    model: str | os.PathLike[str] | None = None, *flags: str | int | float | os.PathLike[str]
) -> Iterator[Server]:
    """Run `forerun serve` on a free port of this machine, until the block or this process ends.

    `model` is a GGUF file or a name as `-hf` takes it, and `flags` are further arguments. It returns once the server
    is ready. Raises StartError.
    """
    named = [] if model is None else ["-m" if is_file(model) else "-hf", model]
    arguments = map(str, [*named, *flags, "--host", "127.0.0.1", "--port", 0])
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    with (
        tempfile.NamedTemporaryFile(prefix="forerun-", suffix=".log") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "server.cli.attached", *arguments],
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Leaving this block closes the pipe, at which the server stops, and waits for that.
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # Ctrl-C is the caller's to handle.
            start_new_session=True,
        ) as process,
    ):
        while not (url := _ready_at(process.pid)):
            if process.poll() is not None:
                lines = Path(log.name).read_text(errors="replace").strip().splitlines()
                raise StartError(lines[-1] if lines else f"The server ended with status {process.returncode}.")
            time.sleep(_POLL_SECONDS)
        yield Server(url, Path(log.name))


def is_file(model: str | os.PathLike[str]) -> bool:
    """As opposed to a name on the hub, which may be a file's address."""
    if not isinstance(model, str) or os.path.isfile(model):  # noqa: PTH113 (Path's raises for a long name)
        return True
    return model.lower().endswith(".gguf") and not any(mark in model for mark in ("://", "huggingface.co/", "hf.co/"))


def _ready_at(pid: int) -> str | None:
    with suppress(psutil.Error, httpx.TransportError):
        for connection in psutil.Process(pid).net_connections("tcp4"):
            url = f"http://127.0.0.1:{connection.laddr.port}"
            if connection.status == psutil.CONN_LISTEN and httpx.get(f"{url}/health", trust_env=False).is_success:
                return url
    return None
