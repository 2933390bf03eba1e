import re

import pytest

from server.models import pull
from speculative import Vocabulary
from tests.support.real_models import CORES, THINKER
from tests.support.servers import process


@pytest.fixture(scope="session")
def thinker():
    return pull(THINKER)


@pytest.fixture(scope="session")
def template(thinker, tmp_path_factory):
    """The model's own, on a fixed day. It shows the date, which can tip a greedy reply."""
    source, dates = re.subn(r"strftime_now\([^)]*\)", '"31 December 2026"', Vocabulary.load(thinker).chat_template)
    assert dates
    (path := tmp_path_factory.mktemp("calls") / "template.jinja").write_text(source)
    return path


@pytest.fixture(scope="session")
def server(template):
    with process("-hf", THINKER, "-t", CORES, "--chat-template-file", template) as server:
        yield server
