"""Where checkpoints go when each pass has a high price of its own, as with experts on the CPU."""

from types import SimpleNamespace

import pytest

from server.cache.checkpoints import likely_places
from server.settings.cache import CacheSettings
from server.slots.checkpointer import Checkpointer
from server.slots.slot import Slot
from speculative import Sequence
from speculative.target import Traits

LENGTH = 20_000


def passes(seconds_a_pass):
    """For a long conversation, after five short chunks were timed. A row takes half a millisecond."""
    slot = Slot(Sequence(0, [0] * LENGTH))
    engine = SimpleNamespace(traits=Traits(1000, 32768, 32768, recurrent=True))
    checkpointer = Checkpointer(engine, [slot], CacheSettings(), 1 << 40)
    for _ in range(5):
        checkpointer.timed_chunk(100, seconds_a_pass + 0.05, 512 / (seconds_a_pass + 0.256))
    checkpointer.begin(slot, likely_places(LENGTH, [*range(701, LENGTH - 500, 613), LENGTH - 3]), 0)
    marks = slot.plan.marks
    assert {701, 1314, LENGTH - 3} <= set(marks)
    assert len(marks) > 25
    return sum(-(-(end - start) // 512) for start, end in zip([0, *marks], [*marks, LENGTH], strict=True))


def test_costly_stops_cost_a_pass_only_at_the_likeliest_places():
    assert passes(0.6) <= LENGTH / 512 + 5


@pytest.mark.parametrize("seconds_a_pass", [0.0, 0.02])
def test_cheap_stops_stay_at_the_messages(seconds_a_pass):
    assert passes(seconds_a_pass) > 1.5 * LENGTH / 512
