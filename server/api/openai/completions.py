"""OpenAI's text completions: a raw prompt, with no template."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response
from pydantic import Field

from server.api.exchange import (
    EventStream,
    collect,
    get_service,
    json_reply,
    owner,
    read_body,
    request_id,
    while_connected,
)
from server.api.inputs.refusals import unsupported
from server.api.openai import shapes
from server.api.openai.chunks import ChunkWriter, Json, envelope, whole_reply
from server.api.openai.echoes import verbose
from server.api.openai.framing import FRAMING
from server.api.openai.prompts import PromptFields, filling
from server.api.openai.text_logprobs import TextLogprobs
from server.api.openapi import describe
from server.api.replies import Reply, openai_usage
from server.chat.prompt.infill import Gap, can_infill
from server.events import Event, Finished, PromptLogprobs, Text, TokenLogprob
from server.request import GenerationRequest
from server.service.service import Service
from server.service.submission import Submission

router = APIRouter()


class CompletionBody(PromptFields):
    suffix: str | None = Field(None, description="The text after the completion, for a model that can fill in.")
    logprobs: int | None = Field(None, ge=0, description="How many alternatives to report with each token.")
    echo: bool | None = Field(None, description="Put the prompt before the text, and its tokens in `logprobs`.")
    best_of: int | None = Field(None, description="It must be n.")


@router.post("/v1/completions", openapi_extra=describe(CompletionBody, shapes.TextCompletion, streams=True))
async def completions(http: Request) -> Response:
    """Continue one or more raw prompts."""
    service = get_service(http)
    body = await read_body(http, CompletionBody)
    if body.best_of not in (None, 1, body.choices):
        raise unsupported("best_of", "ask for that many with n, and choose by their logprobs")
    if body.suffix:
        request = body.request(request_id(http), owner(http), (), body.logprobs)
        requests = [await filling(service, request, _gap(service, body))]
    else:
        requests = await body.requests(service, request_id(http), owner(http), body.logprobs)
    with_logprobs = requests[0].logprobs is not None
    requests = [replace(request, score_prompt=bool(body.echo) and with_logprobs) for request in requests]
    prompts = [await _prompt_text(service, request) if body.echo else "" for request in requests]
    echoes = [prompt for prompt in prompts for _ in range(body.choices)]
    submission = await while_connected(http, service.start(*requests))
    head = envelope(f"cmpl-{request_id(http)}", "text_completion", service)
    extra = await verbose(service, body.verbose, requests, submission)
    if body.stream:
        return EventStream(
            submission, TextWriter(head, body, submission, extra, echoes, requests[0].score_prompt), FRAMING
        )
    replies = await collect(http, submission)

    def whole() -> Json:
        choices = [_choice(index, reply, echoes[index], with_logprobs) for index, reply in enumerate(replies)]
        return whole_reply(head, choices, replies, body.choices) | extra

    return await json_reply(whole)


def _gap(service: Service, body: CompletionBody) -> Gap:
    if not can_infill(service.vocabulary):
        raise unsupported("suffix", "this model has no tokens for filling in")
    prompt = body.prompt[0] if isinstance(body.prompt, list) and len(body.prompt) == 1 else body.prompt
    if body.echo or not isinstance(prompt, str):
        raise unsupported("suffix", "it takes one prompt, as text, and no echo")
    return Gap(prompt, body.suffix or "")


def _choice(index: int, reply: Reply, echo: str, with_logprobs: bool) -> Json:
    prompt = next((event for event in reply.events if isinstance(event, PromptLogprobs)), None)
    logprobs = TextLogprobs(echo).lists(reply.logprobs, prompt) if with_logprobs else None
    return {"index": index, "text": echo + reply.text, "logprobs": logprobs, "finish_reason": reply.finished.reason}


async def _prompt_text(service: Service, request: GenerationRequest) -> str:
    prompt = request.input
    if isinstance(prompt, tuple):
        return await service.threads.run(lambda: service.engine.vocabulary.detokenize(prompt))
    return str(prompt)


class TextWriter(ChunkWriter):
    def __init__(
        self, head: Json, body: CompletionBody, submission: Submission, last: Json, echoes: list[str], scored: bool
    ) -> None:
        """A `scored` prompt is echoed when its scores come, and any other at once."""
        super().__init__(head, body, submission, last)
        self._echoes = echoes
        self._scored = scored
        self._lists = [TextLogprobs(echo) for echo in echoes]

    def open(self) -> str:
        echoes = () if self._scored else enumerate(self._echoes)
        return "".join(self.chunk(choice, {"text": text}) for choice, text in echoes if text)

    def content(self, choice: int, event: Event) -> str:
        if isinstance(event, PromptLogprobs):
            return self.chunk(choice, {"text": self._echoes[choice], "logprobs": self._lists[choice].lists((), event)})
        return self.chunk(choice, {"text": event.text}) if isinstance(event, Text) else ""

    def counts(self, finished: Finished) -> Json:
        # llama-server sends usage here unasked. Were it also sent at the end, a client might count it twice.
        return super().counts(finished) | ({} if self._body.include_usage else {"usage": openai_usage([finished])})

    def nothing(self) -> Json:
        return {"text": ""}

    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json:
        return self._lists[choice].lists(tokens)
