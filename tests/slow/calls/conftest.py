import pytest

from server.models import pull
from tests.support.real_models import CORES, THINKER
from tests.support.servers import process


@pytest.fixture(scope="session")
def thinker():
    return pull(THINKER)


@pytest.fixture(scope="session")
def server(thinker):
    with process("-hf", THINKER, "-t", CORES) as server:
        yield server
