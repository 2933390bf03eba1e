"""The loaded server as every protocol sees it: a request goes in, and its events come out."""

import asyncio
import time
from collections.abc import Callable, Sequence

from server.chat import ChatFormat, Prompt, ReplyDecoder
from server.generation import ChoiceListener, Doorbell, Generation, PromptOnlyListener
from server.limits import check_limit
from server.metrics import Metrics
from server.planning import Plan, Planner
from server.request import GenerationRequest
from server.settings import ServerSettings
from server.slots import SlotManager
from server.slots.job import Job
from server.slots.run import fingerprint
from server.threads import PreparingThreads
from speculative import Engine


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
        self.threads = PreparingThreads(settings.max_prepare_seconds)
        self._planner = Planner(engine, self.chat, settings)
        self._doorbell = Doorbell(loop)

    async def start(self, *requests: GenerationRequest) -> Generation:
        """Queue the requests, all or none. Their choices are numbered in order.

        Whatever can be refused is refused here, with RequestError, so that no header has been sent yet.
        """
        choices = sum(request.n for request in requests)
        check_limit(self.settings, "max_choices", choices, "Too many choices", "n")
        # Clients retry a 429. Preparing each try would take the cores from the requests that they wait for.
        self.slots.check_room(choices)
        plans = await self.threads.run(lambda: [self._planner.plan(request) for request in requests])
        sizes = [len(plan.tokens) for plan in plans]
        generation = Generation(self._doorbell, sizes, choices, self.settings.max_unread_events)
        pairs = [(plan, decoder) for plan in plans for decoder in plan.decoders]
        jobs = [_job(plan, decoder, generation, choice) for choice, (plan, decoder) in enumerate(pairs)]

        def cancel_jobs() -> None:
            for job in jobs:
                self.slots.cancel(job)

        generation.on_cancel = cancel_jobs
        generation.fingerprint = fingerprint(jobs[0])
        self.slots.submit(jobs)
        return generation

    async def render(self, request: GenerationRequest) -> Prompt:
        """The prompt that `start` would evaluate, whether or not it fits."""
        return await self.threads.run(lambda: self._planner.render(request))

    async def count_tokens(self, request: GenerationRequest) -> int:
        return len((await self.render(request)).tokens)

    async def tokenize(self, parts: Sequence[int | str], *, add_special: bool, parse_special: bool = True) -> list[int]:
        """Text and token ids, mixed. Only text that comes first gets a BOS token."""
        return await self.threads.run(lambda: self._planner.tokenize(parts, add_special, parse_special))

    async def close(self, timeout: float) -> None:
        """Give open requests `timeout` seconds, save the cache and free the model."""
        await asyncio.to_thread(self.slots.stop, timeout)
        await self.threads.close()
        # A thread that is still tokenising reads the model's memory.
        if not self.threads.busy:
            self.engine.close()


def _job(plan: Plan, decoder: ReplyDecoder, generation: Generation, choice: int) -> Job:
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
