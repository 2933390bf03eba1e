"""The hand-over of events from the worker thread to the event loop."""

import asyncio
from unittest.mock import Mock

import pytest

from server.api.exchange import EventStream
from server.api.openai.framing import FRAMING
from server.errors import RequestError
from server.events import Finished, Reasoning, Text, Usage
from server.service.outbox import LoopWaker, Outbox
from server.service.submission import Submission
from server.settings.http import HttpSettings

END = Finished("stop", Usage())


def submission(waker=None, max_unread=100):
    outbox, cancel = Outbox(waker or LoopWaker(asyncio.get_running_loop()), 1, max_unread), Mock()
    made = Submission(outbox, [Mock(prompt=(1,))], 1, cancel)
    made.on_cancel = cancel
    return made


def test_a_step_wakes_the_loop_once_for_all_its_streams():
    async def run():
        loop = Mock(wraps=asyncio.get_running_loop())
        waker = LoopWaker(loop)
        streams = [submission(waker) for _ in range(4)]
        for step in (1, 2):
            readers = asyncio.gather(*(stream.next_batch() for stream in streams))
            await asyncio.sleep(0)
            for stream in streams:
                stream.outbox.push(0, [Text("a"), Text("b")])
            assert await readers == [[(0, Text("a")), (0, Text("b"))]] * 4
            assert loop.call_soon_threadsafe.call_count == step

    asyncio.run(run())


def test_a_reply_that_is_not_streamed_wakes_the_loop_only_at_its_end():
    async def run():
        loop = Mock(wraps=asyncio.get_running_loop())
        whole = submission(LoopWaker(loop), max_unread=2)
        whole.outbox.streamed = False
        for _ in range(5):
            whole.outbox.push(0, [Text("a")])
        loop.call_soon_threadsafe.assert_not_called()
        whole.outbox.push(0, [END])
        loop.call_soon_threadsafe.assert_called_once()
        assert len(await whole.next_batch()) == 6

    asyncio.run(run())


def test_a_steps_events_are_one_write_with_neighbouring_text_merged():
    writes = []

    async def send(message):
        writes.append(message.get("body"))

    async def run():
        stream = submission()
        stream.outbox.push(0, [Reasoning("a"), Reasoning("b"), Text("c"), Text("d", "lookup"), END])
        writer = Mock(open=lambda: "(", write=lambda _, event: f"<{getattr(event, 'text', '')}>", close=lambda: ")")
        scope = {"app": Mock(state=Mock(settings=HttpSettings()))}
        await EventStream(stream, writer, FRAMING)(scope, asyncio.Event().wait, send)

    asyncio.run(run())
    assert writes == [None, b"(", b"<ab><cd><>", b")"]


def test_an_error_comes_after_the_events_before_it_and_cancels_the_other_choices():
    async def run():
        stream = submission()
        cancel = stream.on_cancel
        stream.outbox.push(0, [Text("a")])
        stream.outbox.fail(RequestError("first"))
        stream.outbox.fail(RequestError("second"))
        stream.outbox.push(0, [Text("late")])
        assert await stream.next_batch() == [(0, Text("a"))]
        with pytest.raises(RequestError, match="first"):
            await stream.next_batch()
        cancel.assert_called_once()

    asyncio.run(run())


def test_unread_events_are_bounded():
    async def run():
        stream = submission(max_unread=3)
        cancel = stream.on_cancel
        for _ in range(1000):
            stream.outbox.push(0, [Text("a")])
        cancel.assert_called_once()
        assert len(await stream.next_batch()) == 3
        with pytest.raises(RequestError, match="--max-unread-events"):
            await stream.next_batch()

    asyncio.run(run())


def test_a_finished_request_is_not_cancelled():
    async def run():
        stream = submission()
        cancel = stream.on_cancel
        stream.outbox.push(0, [END])
        assert [await stream.next_batch(), await stream.next_batch()] == [[(0, END)], []]
        stream.cancel()
        cancel.assert_not_called()

    asyncio.run(run())
