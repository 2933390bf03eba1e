from pathlib import Path

import pytest

from tests.support.isolation import assert_isolated, restart_inside


def pytest_runtestloop(session):
    restart_inside(session, Path(__file__).parent)


@pytest.fixture(scope="session", autouse=True)
def isolated():
    assert_isolated()
