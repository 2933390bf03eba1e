"""The loaded server as every protocol sees it: a request goes in, and its events come out."""

import asyncio
import time
import zlib
from collections.abc import Callable, Sequence
from importlib.metadata import version

from server.chat import ChatFormat, Prompt, ReplyDecoder
from server.chat.decoder import Promises
from server.checks.checker import Checker
from server.checks.review import Review
from server.errors import RequestError
from server.generation import ChoiceListener, Doorbell, Generation, PromptOnlyListener
from server.limits import check_choices, check_limit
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
        self.system_fingerprint = _system_fingerprint(engine)
        # The most tokens that one request can hold, prompt and reply together.
        self.context_limit = engine.traits.n_ctx_seq
        self.chat = ChatFormat(engine.vocabulary, settings)
        self.slots = SlotManager(engine, settings, on_death)
        self.metrics = Metrics(engine, self.slots)
        self.threads = PreparingThreads(settings.max_prepare_seconds)
        self._planner = Planner(engine, self.chat, settings)
        self._checker = Checker(settings.max_check_seconds)
        self._doorbell = Doorbell(loop)

    async def start(self, *requests: GenerationRequest) -> Generation:
        """Queue the requests, all or none. Their choices are numbered in order.

        Whatever can be refused is refused here, with RequestError, so that no header has been sent yet.
        """
        choices = check_choices(requests, self.settings)
        # Clients retry a 429. Preparing each try would take the cores from the requests that they wait for.
        self.slots.check_room(choices)
        plans = await self.threads.run(lambda: [self._planner.plan(request) for request in requests])
        # The prompts of one request share their schemas.
        promises = plans[0].decoders[0].promises
        if promises:
            await self._refuse_uncheckable(promises)
        # A token's number and its spelling, for itself and for each alternative.
        scores = sum(
            2 * len(p.tokens) * (2 + (p.request.logprobs or 0)) * p.request.n for p in plans if p.request.score_prompt
        )
        check_limit(
            self.settings, "max_json_values", scores, "Too many values in the scores of the prompts", "logprobs"
        )
        generation = Generation(
            self._doorbell, [plan.tokens for plan in plans], choices, self.settings.max_unread_events
        )
        pairs = [(plan, decoder) for plan in plans for decoder in plan.decoders]
        jobs = [_job(plan, decoder, generation, choice) for choice, (plan, decoder) in enumerate(pairs)]

        def cancel_jobs() -> None:
            for job in jobs:
                self.slots.cancel(job)

        async def retry(choice: int, tries: int) -> ReplyDecoder:
            plan, first = pairs[choice]
            decoder = await self.threads.run(lambda: plan.decoder(plan.decoders.index(first), tries))
            if not generation.failed:
                generation.tokens[choice].clear()
                jobs[choice] = _job(plan, decoder, generation, choice)
                self.slots.submit([jobs[choice]])
            return decoder

        if promises:
            generation.review = Review(self._checker, [decoder for _, decoder in pairs], retry)
        generation.on_cancel = cancel_jobs
        generation.fingerprint = fingerprint(jobs[0])
        self.slots.submit(jobs)
        return generation

    async def _refuse_uncheckable(self, promises: Promises) -> None:
        subjects = [(f"the tool {name!r}", "tools", schema) for name, schema in promises.calls.items()]
        if promises.answer is not None:
            subjects.append(("the response format", "response_format", promises.answer))
        faults = await self._checker.schema_faults(promises.scope, [schema for _, _, schema in subjects])
        for (subject, param, _), fault in zip(subjects, faults, strict=True):
            if fault:
                raise RequestError(f"Cannot check replies against the schema of {subject}: {fault}.", param=param)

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
        await self._checker.close()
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
        # The cache keeps no logits.
        cache_prompt=plan.request.cache_prompt and not decoder.scorer,
        scorer=decoder.scorer,
        slot=plan.request.slot,
    )


def _system_fingerprint(engine: Engine) -> str:
    """It changes with whatever may give a seed another text. llama-server's starts with a b too."""
    makers = [version("forerun"), dict(engine.identity), engine.description.get("cpu_kernels")]
    return f"build-{zlib.crc32(repr(makers).encode()):08x}"


def _default_name(settings: ServerSettings, engine: Engine, model_path: str) -> str:
    if settings.hf_repo and not settings.model:
        return settings.hf_repo
    return model_path.rpartition("/")[2] or engine.vocabulary.metadata.get("general.name", "model")
