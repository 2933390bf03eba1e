"""The cache's promises on SmolLM2-135M, whose prompts take too long to read for the quick tests."""

import pytest

from tests.support.cache_scenarios import SCENARIOS
from tests.support.slots import assert_as_cold, prose


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_cache_keeps_its_promises(smollm, tmp_path, scenario):
    clients = scenario(smollm, prose(2000), tmp_path, spec_type="none")
    # Quantised kernels round differently when a prompt is cut into other batches.
    assert_as_cold(smollm, *clients, tolerance=1.5)
