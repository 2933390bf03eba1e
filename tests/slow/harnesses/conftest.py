import os
import subprocess
import sys
from pathlib import Path

import pytest

from server.models import pull, resolve_model
from server.settings.server import ServerSettings
from tests.slow.harnesses.harnesses import Workspace
from tests.support.cache import CACHE
from tests.support.isolation import assert_isolated, restart_inside
from tests.support.node import node_modules
from tests.support.real_models import THINKER

SUITE = Path(__file__).parent


def pytest_runtestloop(session):
    restart_inside(session, SUITE, download)


def download(fixtures):
    variables = {"PATH": f"{node_modules(SUITE) / '.bin'}{os.pathsep}{os.environ['PATH']}"}
    if "vocabulary" in fixtures:
        variables["FORERUN_TEST_VOCABULARY"] = str(pull("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"))
    if "default_model" in fixtures:
        variables["FORERUN_TEST_DEFAULT_MODEL"] = str(resolve_model(ServerSettings()))
    if "thinker" in fixtures:
        variables |= {"FORERUN_TEST_THINKER": str(pull(THINKER)), "FORERUN_TEST_RECORDINGS": str(CACHE / "agent-runs")}
        variables["PATH"] += f"{os.pathsep}{install_aider()}"
    return variables


def install_aider():
    """It pins all that it needs, so it stays out of Forerun's own environment."""
    python = CACHE / "aider-venv" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "aider-chat==0.86.2"], check=True)
    return python.parent


@pytest.fixture(scope="session")
def vocabulary():
    """A real one, so that prompts have their real sizes."""
    return Path(os.environ["FORERUN_TEST_VOCABULARY"])


@pytest.fixture(scope="session")
def default_model():
    return Path(os.environ["FORERUN_TEST_DEFAULT_MODEL"])


@pytest.fixture(scope="session")
def thinker():
    return Path(os.environ["FORERUN_TEST_THINKER"])


@pytest.fixture
def workspace(tmp_path):
    assert_isolated()
    return Workspace(tmp_path)
