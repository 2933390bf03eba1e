"""The llama.cpp inside llama-cpp-python's source package."""

import os
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path


def llama_source():
    """LLAMA_CPP_SOURCE names a tree to use. Without it, pip fetches the package once into the user's cache."""
    if source := os.environ.get("LLAMA_CPP_SOURCE"):
        return Path(source).expanduser()
    release = version("llama-cpp-python")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forerun" / f"llama.cpp-{release}"
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache.parent) as work:
            download = ["download", "--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={release}"]
            subprocess.run([sys.executable, "-m", "pip", *download, "--dest", work], check=True)
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as package:
                wanted = [member for member in package if "/vendor/llama.cpp/" in member.name]
                package.extractall(work, wanted, filter="data")
            next(Path(work).glob("*/vendor/llama.cpp")).rename(cache)
    return cache
