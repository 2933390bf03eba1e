"""The cache's promises on SmolLM2-135M, whose prompts take too long to read for the quick tests."""

import pytest

from server.models import pull
from tests.support.cache_scenarios import SCENARIOS
from tests.support.slots import assert_as_cold, prose


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_cache_keeps_its_promises(tmp_path, scenario):
    # At Q8_0, another cut into batches alone moves logits by nearly 1, which would hide a fault.
    model = pull("HuggingFaceTB/SmolLM2-135M-Instruct:F16")
    assert_as_cold(model, *scenario(model, prose(2000), tmp_path, spec_type="none"), tolerance=0.05)
