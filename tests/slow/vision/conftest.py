import os
from pathlib import Path

import pytest

from server.models import resolve_models
from server.settings.server import ServerSettings
from tests.support.isolation import restart_inside
from tests.support.node import node_modules

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"


def pytest_runtestloop(session):
    restart_inside(session, Path(__file__).parent, download)


def download(fixtures):
    model = resolve_models(ServerSettings(hf_repo=NAME)).model
    # An import lies in STORE/v1/OWNER/REPO.
    variables = {"FORERUN_TEST_STORE": str(next(each for each in model.parents if each.name == "v1").parent)}
    if "workspace" in fixtures:
        variables["PATH"] = (
            f"{node_modules(Path(__file__).parents[1] / 'harnesses') / '.bin'}{os.pathsep}{os.environ['PATH']}"
        )
    return variables | {name: os.environ[name] for name in ["LLAMA_SERVER"] if os.environ.get(name)}


@pytest.fixture(scope="session")
def smolvlm():
    """Settings that name the model, and nothing of its projector. With so few tokens an image is two tiles."""
    return {"hf_repo": NAME, "model_store": Path(os.environ["FORERUN_TEST_STORE"]), "image_max_tokens": 64}
