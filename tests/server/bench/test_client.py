import pytest

from server.bench.client import read_reply
from server.bench.errors import BenchError

ROLE = {"choices": [{"delta": {"role": "assistant", "content": None}}]}
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 10}}


def text(content, field="content"):
    return {"choices": [{"delta": {field: content}}]}


def test_generation_is_timed_from_the_first_text_to_the_finish():
    tokens = [(2 + n / 10, text("ab")) for n in range(10)]
    reply = read_reply([(0.1, ROLE), *tokens, (2.9, END), (7.0, USAGE)])
    assert (reply.text, reply.first_token_seconds, reply.timed_tokens) == ("ab" * 10, 2, 9)
    assert reply.generation_seconds == pytest.approx(0.9)


@pytest.mark.parametrize("first", [[(1, text("ababababab"))], [(1 + n / 100_000, text("ab")) for n in range(5)]])
def test_a_draft_that_comes_with_the_first_token_is_not_free(first):
    assert read_reply([*first, (2, text("ababababab")), (2, END), (2, USAGE)]).timed_tokens == 5


def test_reasoning_is_generation_too():
    reply = read_reply([(1, text("hm", "reasoning_content")), (3, text("yes")), (3, END), (3, USAGE)])
    assert (reply.first_token_seconds, reply.generation_seconds) == (1, 2)


def test_a_servers_own_timings_add_drafts_and_prompt_time_but_not_generation_speed():
    timings = {"cache_n": 7, "prompt_ms": 250, "predicted_ms": 1, "draft_n": 8, "draft_n_accepted": 6}
    reply = read_reply([(1, text("a")), (5, END), (5, {**USAGE, "timings": timings})])
    assert (reply.cached_tokens, reply.prompt_seconds, reply.drafted, reply.accepted) == (7, 0.25, 8, 6)
    assert reply.generation_seconds == 4


@pytest.mark.parametrize(
    ("rest", "cause"), [([USAGE], "no finish reason"), ([END], "no usage"), ([{"error": {"message": "full"}}], "full")]
)
def test_a_broken_stream_gives_no_figure(rest, cause):
    with pytest.raises(BenchError, match=cause):
        read_reply([(1, chunk) for chunk in [text("a"), *rest]])
