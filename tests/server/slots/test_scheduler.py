from hypothesis import given
from hypothesis import strategies as st

from server.slots.scheduler import GENERATION_ROWS, MIN_CHUNK, Demand, share_rows

STREAM = Demand(True, 1, 1)


def reading(backlog, until_stop=None):
    return Demand(False, backlog, until_stop or backlog)


def test_a_prompt_alone_is_read_in_whole_micro_batches():
    assert share_rows([reading(5000)], 512, 100.0) == [512]
    assert share_rows([reading(5000), reading(6000)], 512, 100.0) == [512, 0]


def test_a_chunk_ends_where_a_checkpoint_is_due():
    assert share_rows([reading(5000, until_stop=301)], 512, 100.0) == [301]


def test_chunks_shrink_beside_a_stream_but_only_on_a_slow_machine():
    assert share_rows([STREAM, reading(5000)], 512, 100.0) == [GENERATION_ROWS, MIN_CHUNK]
    assert share_rows([STREAM, reading(5000)], 512, 405.0) == [GENERATION_ROWS, 200]
    assert share_rows([STREAM, reading(5000)], 512, 3000.0) == [GENERATION_ROWS, 512]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    assert share_rows([reading(8000), reading(30)], 512, 100.0) == [480, 30]


@given(
    st.lists(st.tuples(st.booleans(), st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=8),
    st.integers(1, 2048),
    st.floats(0, 10_000),
)
def test_every_stream_and_the_oldest_prompt_advance_within_the_budget(rows, n_ubatch, rate):
    demands = [Demand(generating, backlog, min(backlog, stop)) for generating, backlog, stop in rows]
    shares = list(zip(demands, share_rows(demands, n_ubatch, rate), strict=True))
    prompts = [(demand, share) for demand, share in shares if not demand.generating]
    assert all(share == GENERATION_ROWS for demand, share in shares if demand.generating)
    assert all(0 <= share <= demand.until_stop for demand, share in prompts)
    assert sum(share for _, share in prompts) <= n_ubatch
    assert not prompts or prompts[0][1] > 0
