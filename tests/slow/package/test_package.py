"""Forerun as pip installs it into an empty virtual environment, run from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cache import CACHE
from tests.support.installed import BESIDE_CHAT, assert_streams_an_answer, serving
from tests.support.servers import ROOT

pytestmark = pytest.mark.timeout(3600)


def output(*command, cwd="/", **options):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def tracked(*folders):
    return [Path(name) for name in output("git", "ls-files", *folders, cwd=ROOT).splitlines()]


def built_wheel(folder):
    # From a copy, because setuptools packs whatever an earlier build left in the checkout.
    for name in tracked():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name, follow_symlinks=False)
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, folder / "source")
    return next(folder.glob("forerun-*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def venv(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = built_wheel(folder) if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    output(sys.executable, "-m", "venv", folder / "venv")
    # pip takes the llama.cpp that `make install` compiled. It resolves the rest with no constraints, as for a user.
    compiled = CACHE / "wheels" / json.loads(Path(sys.prefix, "forerun-install.json").read_text())["wheel_key"]
    output(folder / "venv/bin/pip", "install", "--find-links", compiled, source)
    return folder / "venv"


def test_every_file_of_both_packages_is_installed(venv):
    (packages,) = venv.glob("lib/*/site-packages")
    assert [name for name in tracked("server", "speculative") if not (packages / name).exists()] == []
    assert not (packages / "tests").exists()


def test_it_serves_from_a_preset_with_its_page(venv, smollm):
    command = [venv / "bin/forerun", "serve", "--config", "cpu", "-m", smollm, "--port", "0", "-t", "1"]
    with serving(command) as server:
        assert_streams_an_answer(server)
        page = server.http.get("/").raise_for_status()
        assets = re.findall(r'(?:src|href)="([^"#:]+\.(?:js|css|svg))"', page.text)
        assert assets
        for asset in assets:
            server.http.get(asset).raise_for_status()


@pytest.mark.parametrize(("flags", "check"), BESIDE_CHAT.values(), ids=BESIDE_CHAT)
def test_it_serves_more_than_chat(venv, flags, check):
    with serving([venv / "bin/forerun", "serve", *flags, "--port", "0", "-t", "1"], patience=900) as server:
        check(server)


def test_every_preset_is_found_by_name(venv):
    text = " ".join(output(venv / "bin/forerun", "serve", "--help", env=os.environ | {"COLUMNS": "999"}).split())
    assert f"a preset: {', '.join(sorted(path.stem for path in ROOT.glob('configs/*.env')))}" in text


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["serve", "--help"], ["pull", "--help"]])
def test_help_and_the_version_wait_for_no_heavy_import(venv, arguments):
    command = [venv / "bin/python", "-X", "importtime", venv / "bin/forerun", *arguments]
    done = subprocess.run(command, cwd="/", check=True, capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "forerun" in done.stdout
    assert "server.cli.main" in imported
    assert not imported & {"llama_cpp", "fastapi", "numpy", "huggingface_hub"}


def test_the_manuals_library_example_runs(venv, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (example,) = [example for example in examples if "generate(engine" in example]
    env = os.environ | {"LLAMA_ARG_THREADS": "1"}
    assert len(output(venv / "bin/python", "-c", example, cwd=tmp_path, env=env).split()) > 2
