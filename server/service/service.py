"""The loaded server as every protocol sees it: a request goes in, and its events come out."""

import asyncio
import time
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Self

from server import confined
from server.chat.format import ChatFormat
from server.chat.prompt.prompter import Prompt
from server.chat.reply.decoder import Promises, ReplyDecoder
from server.errors import RequestError
from server.request import GenerationRequest
from server.service.adapters import AdapterScales
from server.service.checks.checker import Checker
from server.service.checks.review import Review
from server.service.embedding_queue import EmbeddingQueue
from server.service.foresight import Foresight
from server.service.limits import check_choices, check_limit
from server.service.metrics import Metrics
from server.service.outbox import LoopWaker, Outbox
from server.service.preparing import Preparer
from server.service.served import Served
from server.service.submission import Submission
from server.settings.server import ServerSettings
from server.slots.job import Job
from server.slots.manager import SlotManager
from speculative import Embedder, Engine
from speculative.internal import recommended_sampling


class Service(Served):
    def __init__(
        self,
        settings: ServerSettings,
        engine: Engine,
        model_path: str,
        loop: asyncio.AbstractEventLoop,
        on_death: Callable[[BaseException], None],
    ) -> None:
        super().__init__(settings, engine.vocabulary, model_path, engine.traits.n_ctx_seq)
        self.engine = engine
        self.adapters = AdapterScales(engine.adapters)
        self.system_fingerprint = _system_fingerprint(engine)
        self.chat = ChatFormat(engine.vocabulary, settings, engine)
        self.slots = SlotManager(engine, settings, on_death)
        self.metrics = Metrics(engine, self.slots)
        self.sampling = engine.sampling
        self._preparer = Preparer(engine, self.chat, self.raw_text, settings, self.sampling)
        self._foresight = Foresight(self.threads, self.slots, self.context_limit)
        self._checker = Checker(settings.max_check_seconds)
        self._waker = LoopWaker(loop)

    def for_preset(self, settings: ServerSettings) -> Self:
        other = super().for_preset(settings)
        other.chat = self.chat.with_defaults(settings)
        other.sampling = settings.sampling_over(recommended_sampling(self.vocabulary.metadata))
        other._preparer = Preparer(self.engine, other.chat, self.raw_text, settings, other.sampling)
        return other

    def embed_with(self, embedder: Embedder) -> None:
        """Its passes take turns with the steps: two at once would fight for the cores."""
        self.embedding = EmbeddingQueue(
            embedder, self.slots.between_steps, self.settings.max_queue, lambda: self.slots.has_jobs
        )

    async def start(self, *requests: GenerationRequest) -> Submission:
        """Queue the requests, which differ only in their prompts: all or none. Their choices are numbered in order.

        Whatever can be refused is refused here, with RequestError, so that no header has been sent yet.
        """
        choices = check_choices(requests, self.settings)
        requests = tuple(map(self.adapters.scoped, requests))
        first, n = requests[0], requests[0].n
        # Clients retry a 429. Preparing each try would take the cores from the requests that they wait for.
        self.slots.check_room(choices, first.scope)
        earlier = self._foresight.asked(first)
        outbox, prepared = Outbox(self._waker, choices, self.settings.max_unread_events), dict[Job, ReplyDecoder]()

        def prepare() -> None:
            for index, request in enumerate(requests):
                prepared.update(self._preparer.jobs(request, outbox, range(index * n, index * n + n)))

        await self.threads.run(prepare)
        jobs, decoders = list(prepared), list(prepared.values())
        if first.score_prompt:
            # A token's number and its spelling, for itself and for each alternative.
            scores = 2 * sum(len(job.prompt) for job in jobs) * (2 + (first.logprobs or 0))
            check_limit(
                self.settings, "max_json_values", scores, "Too many values in the scores of the prompts", "logprobs"
            )
        review = on_end = None
        # The prompts of one request share their schemas.
        if promises := decoders[0].promises:
            await self._refuse_uncheckable(promises)
            review = Review(self._checker, outbox, decoders, partial(self._try_again, requests, outbox, jobs))
        if self.settings.read_ahead and self.settings.cache_prompt and choices == 1:
            on_end = partial(self._foresight.answered, self._preparer, first, earlier, jobs[0].fingerprint())
        self.slots.submit(jobs)
        return Submission(outbox, jobs, n, self.slots.cancel, review, on_end)

    async def _try_again(
        self, requests: Sequence[GenerationRequest], outbox: Outbox, jobs: list[Job], choice: int, tries: int
    ) -> ReplyDecoder:
        request, own = requests[choice // requests[0].n], range(choice, choice + 1)
        [(job, decoder)] = (await self.threads.run(lambda: self._preparer.jobs(request, outbox, own, tries))).items()
        if not outbox.failure.done():
            outbox.tokens[choice].clear()
            jobs[choice : choice + 1] = [job]
            self.slots.submit([job], admitted=True)
        return decoder

    async def _refuse_uncheckable(self, promises: Promises) -> None:
        subjects = [(f"the tool {name!r}", "tools", schema) for name, schema in promises.calls.items()]
        if promises.answer is not None:
            subjects.append(("the response format", "response_format", promises.answer))
        faults = await self._checker.schema_faults(promises.scope, [schema for _, _, schema in subjects])
        for (subject, param, _), fault in zip(subjects, faults, strict=True):
            if fault:
                raise RequestError(f"Cannot check replies against the schema of {subject}: {fault}.", param=param)

    def forget(self, owner: str) -> None:
        """Drop the messages, schemas and replies that are kept for an owner's next requests."""
        self.chat.forget(owner)
        confined.end_idle()
        self._foresight.forget(owner)

    async def render(self, request: GenerationRequest) -> Prompt:
        """The prompt that `start` would evaluate, whether or not it fits."""
        return await self.threads.run(lambda: self._preparer.render(request))

    async def count_tokens(self, request: GenerationRequest) -> int:
        return len((await self.render(request)).tokens)

    async def close(self, timeout: float) -> None:
        """Give open requests `timeout` seconds, save the cache and free the model."""
        deadline = time.monotonic() + timeout
        if self.embedding:
            await self.embedding.close(timeout)
        await asyncio.to_thread(self.slots.stop, max(0.0, deadline - time.monotonic()))
        await self.threads.close()
        await self._checker.close()
        # A thread that is still tokenising reads the model's memory.
        if not self.threads.busy:
            self.engine.close()

    def discard(self) -> None:
        self.slots.stop(0)
        if self.embedding:
            self.embedding.embedder.close()
        self.engine.close()


def _system_fingerprint(engine: Engine) -> str:
    """It changes with whatever may give a seed another text. llama-server's starts with a b too."""
    makers = [version("forerun"), dict(engine.identity), engine.description.get("cpu_kernels")]
    return f"build-{zlib.crc32(repr(makers).encode()):08x}"
