import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.models import write_all

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# The developer's own settings must not reach the engines and servers under test.
for name in [name for name in os.environ if name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY", "LLAMA_N_RS_SEQ"))]:
    del os.environ[name]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of the generated models."""
    directory = tmp_path_factory.mktemp("models")
    write_all(directory)
    return directory


@pytest.fixture(scope="session")
def smollm():
    """The path of a small real model, which is downloaded once."""
    from server.models import pull

    return pull("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
