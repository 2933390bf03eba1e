from functools import cache

import pytest

from speculative import Vocabulary
from tests.support.chat import chat_format, write_vocabulary


@pytest.fixture(scope="session")
def vocabulary_path(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("chat") / "vocabulary.gguf")


@pytest.fixture(scope="session")
def vocabulary(vocabulary_path):
    return Vocabulary.load(vocabulary_path)


@pytest.fixture(scope="session")
def chat(vocabulary):
    """Makes the `ChatFormat` of a dialect's test template, with some settings."""
    return cache(lambda dialect="generic", **settings: chat_format(vocabulary, dialect, **settings))
