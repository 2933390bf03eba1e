import logging

import pytest

from tests.support.moe import write_tiny


@pytest.fixture
def llama_log(caplog):
    caplog.set_level(logging.DEBUG, "llama.cpp")
    caplog.set_level(logging.DEBUG, "speculative")
    return caplog


@pytest.fixture
def moe(models, tmp_path):
    return write_tiny(tmp_path / "moe.gguf", models / "qwen35.gguf")
