"""Foresees a conversation's next prompt, all but its last message, and has it read ahead."""

import asyncio
import logging
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from cachetools import LRUCache

from server.cache.keys import Fingerprint
from server.errors import RequestError
from server.events import Event
from server.request import Conversation, GenerationRequest, Message, Scope
from server.service.habits import Habits, learn, sent_back
from server.service.preparing import Preparer
from server.service.submission import as_message
from server.service.threads import PreparingThreads
from server.slots.ahead import ahead_job
from server.slots.job import Job
from server.slots.manager import SlotManager
from speculative.internal import common_prefix

logger = logging.getLogger(__name__)

# Seconds to wait after a reply. A program's next request comes sooner, and would only be held up.
DELAY = 0.1
# How many conversations, and how many clients, are remembered.
_REMEMBERED = 64
# The prompts that end with these part where the next message's text begins, or at a token that it may merge with.
_STAND_INS = ("a", "\n[")


@dataclass
class _Answered:
    """A conversation whose next request is awaited."""

    # The assistant's last two messages.
    replies: list[Message]
    # Weak, because a job holds a whole prompt and its images, and most conversations never go on.
    foreseeing: asyncio.Task[weakref.ref[Job] | None]

    def cancel(self) -> None:
        if not self.foreseeing.cancel() and (held := self.foreseeing.result()) and (job := held()):
            job.cancelled = True


class Foresight:
    """Belongs to the event loop."""

    def __init__(self, threads: PreparingThreads, slots: SlotManager, context: int) -> None:
        self._context = context
        self._threads = threads
        self._slots = slots
        self._answered: LRUCache[tuple[Scope, int], _Answered] = LRUCache(_REMEMBERED)
        self._habits: LRUCache[Hashable, Habits] = LRUCache(_REMEMBERED)

    def asked(self, request: GenerationRequest) -> list[Message]:
        """If it is a retry or the next turn, the guess at it is no longer wanted.

        Returns the last replies of the turn before, as they were written, for `answered`.
        """
        messages = _messages(request)
        if retried := self._answered.pop(_place(request, messages), None):
            retried.cancel()
        last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
        if answered := self._answered.pop(_place(request, messages[:last]), None):
            answered.cancel()
        return answered.replies if answered else []

    def answered(
        self,
        preparer: Preparer,
        request: GenerationRequest,
        earlier: list[Message],
        prompt: Fingerprint,
        events: Sequence[Event],
    ) -> None:
        messages, reply = _messages(request), as_message(events)
        # Not sooner: this parses the client's arguments, which only now are known to be within the limits.
        if earlier:
            habits = learn(self._habits_of(request, earlier[-1]), earlier, _last_replies(messages))
            self._habits[_client(request, calls=bool(earlier[-1].tool_calls))] = habits
        # A slot that was asked for by its id is left as the client expects to find it.
        if messages and messages[-1].role != "assistant" and request.cache_prompt and request.slot is None:
            foreseeing = asyncio.create_task(self._foresee(preparer, request, prompt, reply))
            self._answered[_place(request, messages)] = _Answered(_last_replies((*messages, reply)), foreseeing)

    def forget(self, owner: str) -> None:
        for place in [place for place in self._answered if place[0].owner == owner]:
            self._answered.pop(place).cancel()

    async def _foresee(
        self, preparer: Preparer, request: GenerationRequest, prompt: Fingerprint, reply: Message
    ) -> weakref.ref[Job] | None:
        await asyncio.sleep(DELAY)
        habits = self._habits_of(request, reply)
        try:
            job = await self._threads.run(lambda: self._job(preparer, request, prompt, reply, habits))
        except Exception as error:
            # The longer conversation may well be over a limit. Whatever the cause, no request must fail of it.
            if not isinstance(error, RequestError):
                logger.exception("The next prompt could not be foreseen")
            return None
        if len(job.prompt) < self._context:
            self._slots.read_ahead(job)
        return weakref.ref(job)

    def _job(
        self, preparer: Preparer, request: GenerationRequest, prompt: Fingerprint, reply: Message, habits: Habits
    ) -> Job:
        assert isinstance(request.input, Conversation)
        history = tuple(sent_back((*request.input.messages, reply), habits))
        one, other = (
            preparer.render(replace(request, input=replace(request.input, messages=history + _next(reply, text))))
            for text in _STAND_INS
        )
        known = common_prefix(one.tokens, other.tokens)
        boundaries = tuple(boundary for boundary in one.boundaries if boundary < known)
        return ahead_job(request.id, one.tokens[: known + 1], boundaries, prompt, one.images)

    def _habits_of(self, request: GenerationRequest, reply: Message) -> Habits:
        """Calls and answers may be sent back differently. Until one kind has been seen, the other stands for it."""
        calls = bool(reply.tool_calls)
        other = self._habits.get(_client(request, calls=not calls), frozenset())
        return self._habits.get(_client(request, calls=calls), other)


def _next(reply: Message, text: str) -> tuple[Message, ...]:
    return tuple(Message("tool", text, tool_call_id=call.id) for call in reply.tool_calls) or (Message("user", text),)


def _messages(request: GenerationRequest) -> tuple[Message, ...]:
    return request.input.messages if isinstance(request.input, Conversation) else ()


def _last_replies(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.role == "assistant"][-2:]


def _place(request: GenerationRequest, messages: Sequence[Message]) -> tuple[Scope, int]:
    """Recognises a point in a conversation, whatever the client does to the assistant's messages."""
    return request.scope, hash(tuple(message.content for message in messages if message.role != "assistant"))


def _client(request: GenerationRequest, *, calls: bool) -> Hashable:
    """A harness is known by its tools."""
    tools = request.input.tools if isinstance(request.input, Conversation) else ()
    return request.scope, hash(tuple(tool.name for tool in tools)), calls
