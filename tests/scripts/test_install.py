"""`make install`, over a virtual environment whose Python records each pip command in place of running it."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

RECORDER = """#!/bin/sh
echo "$* | $CMAKE_ARGS" >> "$(dirname "$0")/calls"
[ "$3" = wheel ] || exit 0
while [ "$1" != --wheel-dir ]; do shift; done
touch "$2/llama.whl"
"""


@pytest.fixture
def install(tmp_path):
    def run(*variables, venv="venv", **environment):
        folder = tmp_path / venv / "bin"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "pip").touch()
        (folder / "python").write_text(RECORDER)
        (folder / "python").chmod(0o755)
        (folder / "calls").write_text("")
        env = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(tmp_path), **environment}
        command = ["make", "install", f"VENV={folder.parent}", f"PYTHON={sys.executable}", *variables]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return (folder / "calls").read_text().splitlines()

    return run


def test_a_change_of_backend_rebuilds_past_pips_cache_and_is_remembered(install):
    assert [call.split()[2] for call in install("BACKEND=cpu")] == ["wheel", "install", "install"]
    build, reinstall = install("BACKEND=vulkan", CMAKE_ARGS="-DGGML_NATIVE=OFF")
    assert "--no-cache-dir" in build
    assert build.endswith("-DGGML_VULKAN=ON -DGGML_NATIVE=ON -DGGML_NATIVE=OFF")
    assert "--force-reinstall" in reinstall
    assert install() == []
    (back,) = install("BACKEND=cpu", "CMAKE_ARGS=")
    assert "/wheels/cpu-" in back


def test_a_second_clone_reuses_the_compiled_wheel(install):
    install("BACKEND=cpu")
    assert [call.split()[2] for call in install("BACKEND=cpu", venv="other")] == ["install", "install"]


def test_a_missing_compiler_says_what_to_install(install):
    with pytest.raises(RuntimeError, match="apt install build-essential"):
        install("BACKEND=cpu", CXX="no-such-compiler")


def test_a_moved_environment_is_refused(install, tmp_path):
    install("BACKEND=cpu")
    (tmp_path / "venv").rename(tmp_path / "moved")
    with pytest.raises(RuntimeError, match="was moved"):
        install(venv="moved")
