"""llama.cpp's own server tests, run against Forerun. They fail exactly where differences.toml says.

With LLAMA_SERVER=PATH they run against that binary instead, and must fail wherever the list blames the model.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from tests.slow.peer.model import write_adapter, write_model
from tests.support.isolation import assert_isolated
from tests.support.llama_source import llama_source
from tests.support.models.architectures import gemma
from tests.support.models.projectors import gemma_projector
from tests.support.models.variants import INFILL_TOKENS, variant
from tests.support.servers import ROOT

pytestmark = pytest.mark.timeout(1800)

LIST = tomllib.loads(Path(__file__).with_name("differences.toml").read_text())


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """The tests write beside themselves, and find templates three folders up."""
    root = tmp_path_factory.mktemp("llama.cpp")
    (root / "models").symlink_to(llama_source() / "models")
    folder = shutil.copytree(llama_source() / "tools/server/tests", root / "tools/server/tests")
    (folder / "tmp").mkdir(exist_ok=True)
    write_model(folder / "stories.gguf", root / "models/ggml-vocab-llama-spm.gguf")
    gemma(folder / "gemma3.gguf", "gemma3")
    gemma_projector(folder / "mmproj.gguf")
    (root / "tools/mtmd").mkdir()
    shutil.copy(llama_source() / "tools/mtmd/test-1.jpeg", root / "tools/mtmd")
    variant(folder / "stories.gguf", folder / "infill.gguf", control_tokens=INFILL_TOKENS)
    write_adapter(folder / "shakespeare.gguf")
    for name in ("bert", "reranker"):
        (folder / f"{name}.gguf").symlink_to(os.environ[f"PEER_{name.upper()}"])
    return folder


def listed(file, *kinds):
    """How many cases fail at each line of each test."""
    groups = [group for kind in kinds for group in LIST[kind]]
    return sum((Counter(group.get(file, {})) for group in groups), Counter())


def test_each_of_the_peers_files_is_run_or_has_a_reason(suite):
    found = {path.stem.removeprefix("test_") for path in suite.glob("unit/test_*.py")}
    assert sorted(found) == sorted([*LIST["passing"], *LIST["not_run"]])


@pytest.mark.parametrize("file", LIST["passing"])
def test_the_peers_tests_fail_only_where_the_list_says(suite, tmp_path, file):
    assert_isolated()
    log = tmp_path / "results"
    variables = {"PEER_RESULTS": str(log), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-p", "tests.slow.peer.plugin", "-q", "--tb=short", "-m", "not slow"]
    run = subprocess.run([*command, f"unit/test_{file}.py"], cwd=suite, env=os.environ | variables, check=False)
    assert run.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)

    results = [json.loads(line) for line in log.read_text().splitlines()]
    failed = Counter(f"{each['test']}:{each['line']}" for each in results if each["outcome"] == "failed")
    if "LLAMA_SERVER" in os.environ:
        assert failed >= listed(file, "model")
    else:
        assert failed == listed(file, "model", "feature", "choice")
        assert sum(each["outcome"] == "passed" for each in results) == LIST["passing"][file]
