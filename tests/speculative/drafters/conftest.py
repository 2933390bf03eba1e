import pytest

from speculative import Vocabulary


@pytest.fixture(scope="package")
def vocabulary(smollm):
    return Vocabulary.load(smollm)
