"""From a request to its jobs: checks, tokens, sampling and decoders. It blocks, so it runs in a thread."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from server.abandoning import stop_if_abandoned
from server.chat.format import ChatFormat
from server.chat.prompt.prompter import Prompt
from server.chat.reply.decoder import ReplyDecoder
from server.errors import ContextOverflowError, RequestError
from server.request import Conversation, GenerationRequest
from server.service.limits import check_request, check_text
from server.service.outbox import ChoiceListener, Outbox, PromptOnlyListener
from server.service.raw_text import RawText
from server.settings.http import HttpSettings
from server.slots.job import Job
from speculative import DraftHints, Engine, SamplingParams

_SEEDS = 2**32 - 1
_RETRY_TEMPERATURE = 0.8
# Characters: four times the usual token.
_AMPLE_TOKEN = 16


class Preparer:
    """Thread-safe. Its methods raise RequestError or InputError."""

    def __init__(
        self, engine: Engine, chat: ChatFormat, raw_text: RawText, settings: HttpSettings, defaults: SamplingParams
    ) -> None:
        self._vocabulary = engine.vocabulary
        self._defaults = defaults
        self._context = engine.traits.n_ctx_seq
        self._chat = chat
        self._raw_text = raw_text
        self._settings = settings

    def jobs(
        self, request: GenerationRequest, outbox: Outbox, choices: range, tries: int = 0
    ) -> dict[Job, ReplyDecoder]:
        """A job for each of these choices of the outbox, which have had so many tries."""
        self._refuse_hopeless(request)
        self._check(request)
        sampling = self._sampling(request.sampling)
        stop_if_abandoned()
        prepared = self._chat.prepare(request)
        if not prepared.tokens:
            raise RequestError("The prompt is empty.", param="prompt")
        room = self._context - len(prepared.tokens)
        if room < 1:
            raise ContextOverflowError(len(prepared.tokens), self._context)
        wanted = self._settings.n_predict if request.max_tokens is None else request.max_tokens
        max_tokens = room if wanted < 0 else min(wanted, room)
        hints = DraftHints(str(request.scope), self._prediction(request), request.drafts)

        def job(choice: int) -> tuple[Job, ReplyDecoder]:
            varied = _for_choice(_for_retry(sampling) if tries else sampling, choice % request.n + tries * request.n)
            decoder = prepared.decoder(varied, max(max_tokens, 1))
            return Job(
                request_id=request.id,
                prompt=prepared.tokens,
                decoder=decoder,
                listener=(ChoiceListener if max_tokens else PromptOnlyListener)(outbox, choice, decoder),
                boundaries=prepared.boundaries or request.boundaries,
                messages=prepared.messages,
                images=prepared.images,
                hints=hints,
                scope=request.scope,
                # The cache keeps no logits.
                cache_prompt=request.cache_prompt and not decoder.scorer,
                scorer=decoder.scorer,
                slot=request.slot,
                overruled=lambda: decoder.overruled,
            ), decoder

        return dict(map(job, choices))

    def render(self, request: GenerationRequest) -> Prompt:
        self._check(request)
        return self._chat.render(request)

    def _check(self, request: GenerationRequest) -> None:
        check_request(request, self._settings)
        if isinstance(request.input, str):
            self._raw_text.check([request.input])

    def _sampling(self, asked: Mapping[str, Any]) -> SamplingParams:
        if biases := asked.get("logit_bias"):
            vocabulary = self._vocabulary
            if len(biases) > vocabulary.size:
                raise RequestError("logit_bias has more entries than the model has tokens.", param="logit_bias")
            check_text(sum(len(key) for key in biases if isinstance(key, str)), self._settings)
            # As in llama-server, a bias for a text applies to each of its tokens.
            tokens = {key: vocabulary.tokenize(key) if isinstance(key, str) else [key] for key in biases}
            asked = {**asked, "logit_bias": {token: bias for key, bias in biases.items() for token in tokens[key]}}
        return replace(self._defaults, **asked).within(self._context)

    def _prediction(self, request: GenerationRequest) -> tuple[int, ...]:
        if not (request.prediction and request.drafts):
            return ()
        # A reply cannot outgrow the context, so the rest of a huge prediction is not worth tokenising.
        longest = min(_AMPLE_TOKEN * self._context, self._settings.max_text_length)
        return tuple(self._vocabulary.tokenize(request.prediction[:longest]))

    def _refuse_hopeless(self, request: GenerationRequest) -> None:
        """Refuse, without tokenising it, a text that would not fit even if it were all of the longest token."""
        source = request.input
        characters = sum(len(m.content) for m in source.messages) if isinstance(source, Conversation) else len(source)
        if characters > _AMPLE_TOKEN * self._context:
            least = characters if isinstance(source, tuple) else characters // self._longest_piece
            if least > self._context:
                raise ContextOverflowError(least, self._context)

    @cached_property
    def _longest_piece(self) -> int:
        vocabulary = self._vocabulary
        return max(len(vocabulary.piece(token)) for token in range(vocabulary.size))


def _for_retry(sampling: SamplingParams) -> SamplingParams:
    """A greedy model would write the same again. A greedy request stays repeatable, by a fixed seed."""
    if sampling.temperature >= _RETRY_TEMPERATURE and sampling.top_k != 1:
        return sampling
    greedy = sampling.temperature <= 0 or sampling.top_k == 1
    return replace(
        sampling,
        temperature=max(sampling.temperature, _RETRY_TEMPERATURE),
        top_k=SamplingParams().top_k if sampling.top_k == 1 else sampling.top_k,
        seed=0 if greedy and sampling.seed is None else sampling.seed,
    )


def _for_choice(sampling: SamplingParams, index: int) -> SamplingParams:
    """Choices under one seed would all be the same."""
    if sampling.seed is None or index == 0:
        return sampling
    return replace(sampling, seed=(sampling.seed + index) % _SEEDS)
