"""OpenAI's text completions: a raw prompt, with no template."""

from collections.abc import Sequence
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from server.api import shapes
from server.api.chunks import ChunkWriter, Json, envelope, whole_reply
from server.api.exchange import EventStream, collect, get_service, owner, read_body, request_id
from server.api.openapi import describe
from server.api.prompts import PromptFields
from server.api.replies import openai_usage, token_logprob
from server.errors import RequestError
from server.events import Event, Finished, Text, TokenLogprob
from server.request import GenerationRequest
from server.service import Service

router = APIRouter()


class CompletionBody(PromptFields):
    logprobs: int | None = Field(None, ge=0, description="How many alternatives to report with each token.")
    echo: bool | None = Field(None, description="Put the prompt before the text. Not with logprobs.")
    suffix: str | None = Field(None, description="Not supported: it must be empty.")


@router.post("/v1/completions", openapi_extra=describe(CompletionBody, shapes.TextCompletion, streams=True))
async def completions(http: Request) -> Response:
    """Continue one or more raw prompts."""
    service = get_service(http)
    body = await read_body(http, CompletionBody)
    if body.suffix:
        raise RequestError("suffix is not supported: put the model's fill-in markers in the prompt.", param="suffix")
    if body.echo and body.logprobs is not None:
        raise RequestError("echo with logprobs is not supported: a prompt has no log probabilities.", param="echo")
    requests = await body.requests(service, request_id(http), owner(http), body.logprobs)
    prompts = [await _prompt_text(service, request) if body.echo else "" for request in requests]
    echoes = [prompt for prompt in prompts for _ in range(body.choices)]
    generation = await service.start(*requests)
    head = envelope(f"cmpl-{request_id(http)}", "text_completion", service.model_name)
    if body.stream:
        return EventStream(generation, TextWriter(head, body, echoes))
    replies = await collect(http, generation)
    choices = [
        {
            "index": index,
            "text": echoes[index] + reply.text,
            "logprobs": None if requests[0].logprobs is None else _logprobs(reply.logprobs, 0),
            "finish_reason": reply.finished.reason,
        }
        for index, reply in enumerate(replies)
    ]
    return JSONResponse(whole_reply(head, choices, replies, body.choices))


async def _prompt_text(service: Service, request: GenerationRequest) -> str:
    prompt = request.input
    if isinstance(prompt, tuple):
        return await service.threads.run(lambda: service.engine.vocabulary.detokenize(prompt))
    return str(prompt)


def _logprobs(tokens: Sequence[TokenLogprob], offset: int) -> Json:
    """OpenAI's parallel lists, and beside them the `content` that llama-server gives."""
    content = [token_logprob(token) for token in tokens]
    return {
        "tokens": [item["token"] for item in content],
        "token_logprobs": [item["logprob"] for item in content],
        "top_logprobs": [{other["token"]: other["logprob"] for other in item["top_logprobs"]} for item in content],
        "text_offset": list(accumulate((len(item["token"]) for item in content), initial=offset))[:-1],
        "content": content,
    }


class TextWriter(ChunkWriter):
    def __init__(self, head: Json, body: CompletionBody, echoes: list[str]) -> None:
        super().__init__(head, body)
        self._echoes = echoes
        self._offsets = [0] * len(echoes)

    def open(self) -> str:
        return "".join(self.chunk(choice, {"text": text}) for choice, text in enumerate(self._echoes) if text)

    def content(self, choice: int, event: Event) -> str:
        return self.chunk(choice, {"text": event.text}) if isinstance(event, Text) else ""

    def counts(self, finished: Finished) -> Json:
        # llama-server sends usage here unasked. Were it also sent at the end, a client might count it twice.
        return super().counts(finished) | ({} if self._body.include_usage else {"usage": openai_usage([finished])})

    def nothing(self) -> Json:
        return {"text": ""}

    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json:
        logprobs = _logprobs(tokens, self._offsets[choice])
        self._offsets[choice] += sum(map(len, logprobs["tokens"]))
        return logprobs
