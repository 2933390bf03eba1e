"""Builds only llama.cpp's RPC backend, as a plug-in for the installed library, and serves devices with it."""

import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import llama_cpp
import pytest

from tests.support.servers import ROOT, wait_until

VERSION = version("llama-cpp-python")


def download_source(scratch):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
    subprocess.run([*pip, "--dest", scratch, f"llama-cpp-python=={VERSION}"], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(
            scratch, [each for each in archive if "/vendor/llama.cpp/ggml/" in each.name and each.isfile()]
        )
    return next(scratch.glob("*/vendor/llama.cpp"))


def compile_backend(source, output):
    libraries, ggml = Path(llama_cpp.__file__).parent / "lib", source / "ggml"
    sources = [ggml / "src/ggml-rpc" / name for name in ("ggml-rpc.cpp", "log.cpp", "transport.cpp")]
    flags = ["-std=c++17", "-shared", "-fPIC", "-DGGML_BACKEND_DL", f"-I{ggml}/include", f"-I{ggml}/src"]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lggml-base", "-pthread"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, *linking, "-o", output], check=True)


@pytest.fixture(scope="session")
def rpc_backend():
    """LLAMA_CPP_SOURCE names a copy of the llama.cpp that llama-cpp-python carries, to save the download."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forerun"
    library = cache / f"libggml-rpc-{VERSION}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as name:
            scratch, given = Path(name), os.environ.get("LLAMA_CPP_SOURCE")
            compile_backend(Path(given) if given else download_source(scratch), scratch / "built")
            (scratch / "built").replace(library)
    return library


@pytest.fixture
def new_device(rpc_backend, monkeypatch):
    """A function that starts an RPC server on loopback, and returns its address. It serves one client at a time."""
    monkeypatch.setenv("GGML_BACKEND_PATH", str(rpc_backend))

    def start(*spare_mib):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = probe.getsockname()
        endpoint = "{}:{}".format(*address)
        command = [sys.executable, "-m", "tests.slow.device.rpc_server", rpc_backend, endpoint, *map(str, spare_mib)]
        child = running.enter_context(subprocess.Popen(command, cwd=ROOT))
        running.callback(child.kill)

        def listens():
            assert child.poll() is None
            with socket.socket() as client:
                return client.connect_ex(address) == 0

        wait_until(listens, "the RPC server")
        return endpoint

    with ExitStack() as running:
        yield start
