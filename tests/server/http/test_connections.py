"""Clients that wait, leave or stall, against a slow scripted model."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse
from itertools import islice

import pytest

from tests.support.exchanges import (
    CHAT,
    chat,
    chat_body,
    connect,
    data_of,
    deltas,
    finish_reasons,
    raw_request,
    refusal,
    scripted_server,
    streamed,
    text_of,
    unread_request,
    wait_for_load,
)
from tests.support.servers import wait_until

# Minutes of generation, so that a slot which frees itself within the test's patience was cancelled.
ENDLESS = "z" * 30_000
SLOW = {"seconds_per_pass": 0.01, "parallel": 1, "ctx_size": 32768, "batch_size": 16, "spec_type": "none"}


@pytest.fixture(scope="module")
def slow(models):
    with scripted_server(models, ENDLESS, engine=SLOW, sse_ping_interval=0.02, max_queue=1) as server:
        yield server


@pytest.fixture
def server(slow):
    slow.script.reply = ENDLESS
    yield slow
    wait_for_load(slow, 0)


def keep_alives(chunks):
    return [chunk for chunk in chunks if not chunk["choices"][0]["delta"] and not finish_reasons([chunk])]


def test_data_events_come_while_queued(server):
    with unread_request(server, chat_body()):
        wait_for_load(server, 1)
        with server.http.stream("POST", CHAT, json=chat_body(stream=True)) as response:
            lines = list(islice(filter(None, response.iter_lines()), 4))
    assert len(keep_alives(data_of(lines))) == 3


def test_data_events_come_while_the_prompt_is_read(server):
    chunks = streamed(server, chat_body("p" * 1000, max_tokens=1, cache_prompt=False))
    assert keep_alives(chunks)
    assert (deltas(chunks), finish_reasons(chunks)) == (["z"], ["length"])


def test_data_events_come_while_a_call_is_held(server):
    server.script.reply = f'Ok<tool_call>[{{"name": "f", "arguments": {{"p": "{"x" * 30}"}}}}]</tool_call>'
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"p": {"type": "string"}}}}
    chunks = streamed(server, chat_body(tools=[{"type": "function", "function": tool}]))
    spoke = next(index for index, chunk in enumerate(chunks) if deltas([chunk]))
    assert keep_alives(chunks[spoke:])
    assert finish_reasons(chunks) == ["tool_calls"]


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_during_generation_frees_the_slot(server, stream):
    with unread_request(server, chat_body(stream=stream)):
        passes = server.service.engine.totals.passes
        wait_until(lambda: server.service.engine.totals.passes > passes + 5)
    wait_for_load(server, 0)


def test_leaving_after_a_stray_blank_line_frees_the_slot(server):
    with unread_request(server, chat_body()) as connection:
        wait_for_load(server, 1)
        connection.sendall(b"\r\n")
        wait_for_load(server, 1)
    wait_for_load(server, 0)


def test_slot_actions_whose_clients_have_left_neither_run_nor_fill_the_queue(server):
    actions = server.service.slots._actions
    with unread_request(server, chat_body()):
        wait_for_load(server, 1)
        for _ in range(3):
            with unread_request(server, {}, "/slots/0?action=erase"):
                wait_until(lambda: actions, timeout=30)
            wait_until(lambda: not actions, timeout=30)
    wait_for_load(server, 0)
    assert server.http.get("/slots").json()[0]["state"] == "cached"


def test_a_long_reply_with_logprobs_never_holds_the_event_loop_for_100_ms(models, request):
    turns = []
    # As `forerun serve` does. A full collection would otherwise walk all that the other tests hold.
    gc.freeze()
    request.addfinalizer(gc.unfreeze)

    async def measure():
        while True:
            # The loop's own time, which other processes do not add to.
            began = time.thread_time()
            await asyncio.sleep(0.002)
            turns.append(time.thread_time() - began)

    with scripted_server(models, "z" * 200) as server:
        measuring = asyncio.run_coroutine_threadsafe(measure(), server.app.state.runtime._loop)
        choices = chat(server, n=16, logprobs=True, top_logprobs=20, max_tokens=200)["choices"]
        measuring.cancel()
    assert [len(token["top_logprobs"]) for choice in choices for token in choice["logprobs"]["content"]] == [20] * 3200
    assert max(turns) < 0.1


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_abandoned_in_the_queue_never_runs(server, stream):
    with unread_request(server, chat_body()):
        wait_for_load(server, 1)
        with unread_request(server, chat_body("abandoned", stream=stream)):
            wait_for_load(server, 1, waiting=1)
        wait_for_load(server, 1)
    wait_for_load(server, 0)
    assert not any("abandoned" in prompt for prompt in server.prompts)


@pytest.mark.parametrize("stream", [False, True])
def test_a_retry_resumes_a_prompt_that_was_cut_off(server, stream):
    body = chat_body("r" * 30_000, cache_salt=str(stream), return_progress=True)
    passes = server.service.engine.totals.passes
    with unread_request(server, {**body, "stream": stream}):
        wait_until(lambda: server.service.engine.totals.passes > passes + 10)
    wait_for_load(server, 0)
    with server.http.stream("POST", CHAT, json={**body, "stream": True}) as response:
        progress = next(chunk for chunk in data_of(response.iter_lines()) if "prompt_progress" in chunk)
    assert 100 < progress["prompt_progress"]["cache"] < 30_000


def test_overlapping_streams_both_finish(models):
    count = " ".join(map(str, range(30)))
    with scripted_server(models, count, engine={"seconds_per_pass": 0.002}) as server, ThreadPoolExecutor() as pool:
        streams = list(pool.map(lambda content: streamed(server, chat_body(content)), "ab"))
    assert ["".join(deltas(chunks)) for chunks in streams] == [count, count]


def test_a_full_queue_is_a_429_with_retry_after_and_costs_no_preparing(server, monkeypatch):
    with unread_request(server, chat_body()):
        wait_for_load(server, 1)
        with unread_request(server, chat_body()):
            wait_for_load(server, 1, waiting=1)
            monkeypatch.setattr(server.service.chat, "prepare", lambda request: 1 / 0)
            response = server.http.post(CHAT, json=chat_body(stream=True))
    assert "--max-queue" in refusal(response, 429)["message"]
    assert response.headers["retry-after"] == "1"


@pytest.mark.parametrize("limit", [{"timeout": 0.5}, {"max_unread_events": 200}], ids=str)
def test_a_client_that_stops_reading_loses_its_slot(models, limit):
    engine = {"parallel": 1, "ctx_size": 32768, "spec_type": "none", "seconds_per_pass": 0.0005}
    # Long chunks fill the kernel's buffers soon.
    with scripted_server(models, ENDLESS, engine=engine, alias="m" * 20_000, **limit) as server:
        with unread_request(server, chat_body(stream=True, return_sources=True), receive_buffer=4096):
            wait_until(lambda: server.prompts)
            assert text_of(chat(server, max_tokens=2)) == "zz"
        assert server.service.engine.totals.passes < len(ENDLESS) / 2


@pytest.mark.parametrize(("sent", "answer"), [(0, b""), (20, b""), (-5, b"HTTP/1.1 408")])
def test_a_client_that_stops_sending_is_dropped(models, sent, answer):
    with scripted_server(models, timeout=0.3) as server, connect(server) as connection:
        connection.sendall(raw_request(chat_body())[:sent])
        assert connection.makefile("rb").read()[:12] == answer


def test_one_connection_too_many_displaces_the_longest_idle_and_never_a_busy_one(models):
    with scripted_server(models, ENDLESS, engine=SLOW, max_connections=3) as server, ExitStack() as stack:
        stack.enter_context(unread_request(server, chat_body()))
        wait_until(lambda: server.prompts)
        first, second = (stack.enter_context(connect(server)) for _ in range(2))
        assert [health_status(connection) for connection in (first, second, first)] == [200] * 3
        assert server.http.get("/health").status_code == 200
        assert second.recv(12) == b"HTTP/1.1 429"
        with connect(server):
            assert first.recv(12) == b"HTTP/1.1 429"
            wait_for_load(server, 1)


def test_a_connection_that_has_sent_nothing_is_displaced_too(models):
    with scripted_server(models, max_connections=1) as server, connect(server) as silent, connect(server) as second:
        assert health_status(second) == 200
        assert silent.recv(12) == b"HTTP/1.1 429"


def health_status(connection):
    connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    response = HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status


def test_when_all_connections_are_busy_a_new_one_gets_a_429(models):
    with scripted_server(models, ENDLESS, engine=SLOW, max_connections=1) as server:
        with unread_request(server, chat_body()):
            wait_until(lambda: server.prompts)
            response = server.http.post(CHAT, json=chat_body())
        assert "--max-connections" in refusal(response, 429)["message"]
        assert response.headers["retry-after"] == "1"
        wait_until(lambda: server.http.get("/health").status_code == 200)


def test_open_requests_share_a_bound_on_their_bodies(models):
    def short_reply(size):
        return server.http.post(CHAT, json=chat_body(max_tokens=1, padding="p" * size))

    with scripted_server(models, ENDLESS, engine=SLOW | {"parallel": 2}, max_open_bytes=10_000) as server:
        with unread_request(server, chat_body(padding="p" * 6000)):
            wait_for_load(server, 1)
            assert "--max-open-bytes" in refusal(short_reply(4000), 429)["message"]
            assert [short_reply(3000).status_code for _ in range(3)] == [200] * 3
        # Alone, even a body that is over the bound is served.
        wait_until(lambda: short_reply(20_000).status_code == 200)
