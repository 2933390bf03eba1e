import pytest

from tests.support.llama_source import llama_source


@pytest.fixture(scope="session")
def published():
    """llama.cpp's folder of published templates and vocabularies."""
    return llama_source() / "models"
