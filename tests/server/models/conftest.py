import time

import pytest

from tests.server.models.hub import serving


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The pauses between retries, which then take no time."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds
