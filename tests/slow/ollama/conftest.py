import os
import shutil
import subprocess
from pathlib import Path

import pytest

from server.models import resolve_models
from server.settings.server import ServerSettings
from tests.support.cache import CACHE
from tests.support.isolation import assert_isolated, restart_inside
from tests.support.node import node_modules
from tests.support.real_models import CORES, EMBEDDER, SEER, SMALL, THINKER
from tests.support.servers import process

SUITE = Path(__file__).parent


def pytest_runtestloop(session):
    restart_inside(session, SUITE, download)


def download(fixtures):
    names = (SMALL, EMBEDDER, *[THINKER, SEER] * ("router" in fixtures))
    model, *_ = [resolve_models(ServerSettings(hf_repo=name)).model for name in names]
    ollama = CACHE / "ollama-0.24"
    if "ollama" in fixtures and not ollama.exists():
        if not shutil.which("micromamba"):
            pytest.exit("This suite gets Ollama from conda-forge, with micromamba", returncode=1)
        subprocess.run(
            ["micromamba", "create", "-y", "-p", ollama, "-c", "conda-forge", "ollama=0.24.*=cpu*"], check=True
        )
    return {
        # An import lies in STORE/v1/OWNER/REPO.
        "FORERUN_TEST_STORE": str(model.parents[3]),
        "NODE_PATH": str(node_modules(SUITE)),
        "PATH": f"{ollama / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }


@pytest.fixture(scope="session")
def store():
    assert_isolated()
    return Path(os.environ["FORERUN_TEST_STORE"])


@pytest.fixture(scope="module")
def router(store):
    with process(
        "--config", "ollama", "--model-store", store, "--offline", "-t", CORES, "--image-max-tokens", 64
    ) as server:
        yield server
