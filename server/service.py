"""The loaded server as every protocol sees it: a request goes in, and its events come out."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from server.chat import ChatFormat, Prompt, ReplyDecoder
from server.errors import ContextOverflowError, RequestError
from server.generation import ChoiceListener, Doorbell, Generation, PromptOnlyListener
from server.limits import check_limit, check_request, check_text, over_limit
from server.metrics import Metrics
from server.request import Conversation, GenerationRequest
from server.settings import ServerSettings
from server.slots import SlotManager
from server.slots.job import Job
from speculative import DraftHints, Engine, SamplingParams
from speculative.errors import InputError

T = TypeVar("T")

# Preparing is mostly Python, so more threads would only take the GIL from the worker more often.
_PREPARING_THREADS = 4
_SEEDS = 2**32 - 1
# Characters: four times the usual token.
_AMPLE_TOKEN = 16


@dataclass(frozen=True)
class _Plan:
    """A request after the slow work: all that its jobs need."""

    request: GenerationRequest
    tokens: tuple[int, ...]
    boundaries: tuple[int, ...]
    hints: DraftHints
    decoders: list[ReplyDecoder]
    prompt_only: bool


class Service:
    def __init__(
        self,
        settings: ServerSettings,
        engine: Engine,
        model_path: str,
        loop: asyncio.AbstractEventLoop,
        on_death: Callable[[BaseException], None],
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.model_path = model_path
        self.started = int(time.time())
        self.model_names = settings.alias or (_default_name(settings, engine, model_path),)
        self.model_name = self.model_names[0]
        # The most tokens that one request can hold, prompt and reply together.
        self.context_limit = engine.traits.n_ctx_seq
        self.chat = ChatFormat(engine.vocabulary, settings)
        self.slots = SlotManager(engine, settings, on_death)
        self.metrics = Metrics(engine, self.slots)
        self._doorbell = Doorbell(loop)
        self._threads = asyncio.Semaphore(_PREPARING_THREADS)
        self._closed = False

    async def start(self, *requests: GenerationRequest) -> Generation:
        """Queue the requests, all or none. Their choices are numbered in order.

        Whatever can be refused is refused here, with RequestError, so that no header has been sent yet.
        """
        choices = sum(request.n for request in requests)
        check_limit(self.settings, "max_choices", choices, "Too many choices", "n")
        plans = await self.off_loop(lambda: [self._plan(request) for request in requests])
        sizes = [len(plan.tokens) for plan in plans]
        generation = Generation(self._doorbell, sizes, choices, self.settings.max_unread_events)
        pairs = [(plan, decoder) for plan in plans for decoder in plan.decoders]
        jobs = [_job(plan, decoder, generation, choice) for choice, (plan, decoder) in enumerate(pairs)]

        def cancel_jobs() -> None:
            for job in jobs:
                self.slots.cancel(job)

        generation.on_cancel = cancel_jobs
        self.slots.submit(jobs)
        return generation

    async def render(self, request: GenerationRequest) -> Prompt:
        """The prompt that `start` would evaluate, whether or not it fits."""

        def checked() -> Prompt:
            check_request(request, self.settings)
            return self.chat.render(request)

        return await self.off_loop(checked)

    async def count_tokens(self, request: GenerationRequest) -> int:
        return len((await self.render(request)).tokens)

    async def tokenize(self, parts: Sequence[int | str], *, add_special: bool, parse_special: bool = True) -> list[int]:
        """Text and token ids, mixed. Only text that comes first gets a BOS token."""
        vocabulary = self.engine.vocabulary

        def tokens() -> Iterator[int]:
            check_text(sum(len(part) for part in parts if isinstance(part, str)), self.settings)
            vocabulary.check(part for part in parts if isinstance(part, int))
            for index, part in enumerate(parts):
                if isinstance(part, int):
                    yield part
                else:
                    first = add_special and index == 0
                    yield from vocabulary.tokenize(part, add_special=first, parse_special=parse_special)

        return await self.off_loop(lambda: list(tokens()))

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Run template, tokenizer or grammar work in a thread, under the time limit."""
        await self._threads.acquire()
        if self._closed:
            self._threads.release()
            raise shutting_down()
        running = asyncio.ensure_future(asyncio.to_thread(work))
        # A thread cannot be stopped, so one that overruns keeps its place until it really ends.
        running.add_done_callback(self._thread_ended)
        limit = self.settings.max_prepare_seconds
        await asyncio.wait([running], timeout=limit)
        if not running.done():
            raise over_limit("Too many seconds to prepare the prompt and its grammar", limit, "max_prepare_seconds")
        try:
            return running.result()
        except InputError as error:
            raise RequestError(str(error)) from None

    async def close(self, timeout: float) -> None:
        """Give open requests `timeout` seconds, save the cache and free the model."""
        await asyncio.to_thread(self.slots.stop, timeout)
        self._closed = True
        async with AsyncExitStack() as every_place:
            # A thread that is still tokenising reads the model's memory.
            for _ in range(_PREPARING_THREADS):
                await every_place.enter_async_context(self._threads)
            self.engine.close()

    def _thread_ended(self, running: "asyncio.Future[T]") -> None:
        self._threads.release()
        if not running.cancelled():
            # Marks the error of abandoned work as seen, or asyncio would log it.
            running.exception()

    def _plan(self, request: GenerationRequest) -> _Plan:
        self._refuse_hopeless(request)
        check_request(request, self.settings)
        sampling = self._sampling(request.sampling)
        prepared = self.chat.prepare(request)
        if not prepared.tokens:
            raise RequestError("The prompt is empty.", param="prompt")
        room = self.context_limit - len(prepared.tokens)
        if room < 1:
            raise ContextOverflowError(len(prepared.tokens), self.context_limit)
        wanted = self.settings.n_predict if request.max_tokens is None else request.max_tokens
        max_tokens = room if wanted < 0 else min(wanted, room)
        decoders = [prepared.decoder(_for_choice(sampling, i), max(max_tokens, 1)) for i in range(request.n)]
        hints = DraftHints(
            # As JSON, no salt can be mistaken for the end of another owner's name.
            scope=json.dumps([request.owner, request.cache_salt]),
            prediction=self._prediction(request),
            enabled=request.drafts,
        )
        return _Plan(request, tuple(prepared.tokens), tuple(prepared.boundaries), hints, decoders, max_tokens == 0)

    def _sampling(self, asked: Mapping[str, Any]) -> SamplingParams:
        if biases := asked.get("logit_bias"):
            vocabulary = self.engine.vocabulary
            if len(biases) > vocabulary.size:
                raise RequestError("logit_bias has more entries than the model has tokens.", param="logit_bias")
            check_text(sum(len(key) for key in biases if isinstance(key, str)), self.settings)
            # As in llama-server, a bias for a text applies to each of its tokens.
            tokens = {key: vocabulary.tokenize(key) if isinstance(key, str) else [key] for key in biases}
            asked = {**asked, "logit_bias": {token: bias for key, bias in biases.items() for token in tokens[key]}}
        return replace(self.engine.sampling, **asked)

    def _prediction(self, request: GenerationRequest) -> tuple[int, ...]:
        if not (request.prediction and request.drafts):
            return ()
        # A reply cannot outgrow the context, so the rest of a huge prediction is not worth tokenising.
        longest = min(_AMPLE_TOKEN * self.context_limit, self.settings.max_text_length)
        return tuple(self.engine.vocabulary.tokenize(request.prediction[:longest]))

    def _refuse_hopeless(self, request: GenerationRequest) -> None:
        """Refuse, without tokenising it, a text that would not fit even if it were all of the longest token."""
        source = request.input
        characters = sum(len(m.content) for m in source.messages) if isinstance(source, Conversation) else len(source)
        if characters > _AMPLE_TOKEN * self.context_limit:
            least = characters if isinstance(source, tuple) else characters // self._longest_piece
            if least > self.context_limit:
                raise ContextOverflowError(least, self.context_limit)

    @cached_property
    def _longest_piece(self) -> int:
        vocabulary = self.engine.vocabulary
        return max(len(vocabulary.piece(token)) for token in range(vocabulary.size))


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503, code="shutting_down")


def _for_choice(sampling: SamplingParams, index: int) -> SamplingParams:
    """Choices under one seed would all be the same."""
    if sampling.seed is None or index == 0:
        return sampling
    return replace(sampling, seed=(sampling.seed + index) % _SEEDS)


def _job(plan: _Plan, decoder: ReplyDecoder, generation: Generation, choice: int) -> Job:
    listener = PromptOnlyListener if plan.prompt_only else ChoiceListener
    return Job(
        request_id=plan.request.id,
        prompt=plan.tokens,
        decoder=decoder,
        listener=listener(generation, choice, decoder),
        boundaries=plan.boundaries,
        hints=plan.hints,
        owner=plan.request.owner,
        cache_salt=plan.request.cache_salt,
        cache_prompt=plan.request.cache_prompt,
        slot=plan.request.slot,
    )


def _default_name(settings: ServerSettings, engine: Engine, model_path: str) -> str:
    if settings.hf_repo and not settings.model:
        return settings.hf_repo
    return model_path.rpartition("/")[2] or engine.vocabulary.metadata.get("general.name", "model")
