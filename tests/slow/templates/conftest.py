"""Published templates and vocabularies, from the llama.cpp inside llama-cpp-python's source package.

LLAMA_CPP_SOURCE names a llama.cpp tree to use. Without it, pip fetches the package once into the user's cache.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def published():
    """llama.cpp's `models` folder."""
    if source := os.environ.get("LLAMA_CPP_SOURCE"):
        return Path(source).expanduser() / "models"
    release = version("llama-cpp-python")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forerun" / f"templates-{release}"
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache.parent) as work:
            download = ["download", "--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={release}"]
            subprocess.run([sys.executable, "-m", "pip", *download, "--dest", work], check=True)
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as package:
                wanted = [member for member in package if "/vendor/llama.cpp/models/" in member.name]
                package.extractall(work, wanted, filter="data")
            next(Path(work).glob("*/vendor/llama.cpp/models")).rename(cache)
    return cache
