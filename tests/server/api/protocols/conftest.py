import pytest

from tests.support.agents import TEMPLATE
from tests.support.exchanges import scripted_server


@pytest.fixture(scope="module")
def shared_server(models):
    with scripted_server(models, engine={"ctx_size": 4096}, chat_template=TEMPLATE, alias="served") as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.script.reply = "Hello there."
    return shared_server
