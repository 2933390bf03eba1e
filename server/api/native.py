"""llama-server's own completion route."""

from collections.abc import Sequence

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from server.api import shapes
from server.api.chunks import Json
from server.api.exchange import EventStream, collect, get_service, owner, read_body, request_id, sse
from server.api.failures import error_body
from server.api.openapi import describe
from server.api.prompts import PromptFields
from server.api.replies import prompt_progress, timings, token_logprob
from server.errors import RequestError
from server.events import Event, Finished, KeepAlive, Progress, Text, TokenLogprob
from server.generation import Generation

router = APIRouter()


class NativeBody(PromptFields):
    return_tokens: bool | None = Field(None, description="Give the reply's token ids. A stream always does.")


@router.post("/completions", include_in_schema=False)
@router.post("/completion", openapi_extra=describe(NativeBody, shapes.NativeCompletions, streams=True))
async def native_completion(http: Request) -> Response:
    """Continue a raw prompt, and answer in llama-server's shape. Several prompts or choices give a list."""
    service = get_service(http)
    body = await read_body(http, NativeBody)
    generation = await service.start(*await body.requests(service, request_id(http), owner(http)))
    if body.stream:
        return EventStream(generation, NativeWriter(generation, body, service.model_name))
    results = [
        _part(index, reply.text, generation.tokens[index] if body.return_tokens else [], reply.logprobs)
        | _ending(reply.finished, service.model_name)
        for index, reply in enumerate(await collect(http, generation))
    ]
    return JSONResponse(results if len(results) > 1 else results[0])


def _part(index: int, text: str, tokens: list[int], logprobs: Sequence[TokenLogprob]) -> Json:
    part = {"index": index, "content": text, "tokens": tokens, "stop": False}
    if logprobs:
        part["completion_probabilities"] = [token_logprob(token) for token in logprobs]
    return part


def _ending(finished: Finished, model: str) -> Json:
    usage = finished.usage
    return {
        "stop": True,
        "model": model,
        "tokens_predicted": usage.completion_tokens,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.prompt_tokens + max(usage.completion_tokens - 1, 0),
        "truncated": False,
        "stop_type": "limit" if finished.reason == "length" else "word" if finished.stop_string else "eos",
        "stopping_word": finished.stop_string or "",
        "timings": timings(usage),
    }


class NativeWriter:
    """The stream ends with a part whose `stop` is true, and has no [DONE]."""

    def __init__(self, generation: Generation, body: NativeBody, model: str) -> None:
        self._generation = generation
        self._body = body
        self._model = model
        self._sent = [0] * generation.choices
        self._logprobs: dict[int, list[TokenLogprob]] = {}

    def open(self) -> str:
        return ""

    def write(self, choice: int, event: Event) -> str:
        match event:
            case Text(text):
                return sse(self._next_part(choice, text))
            case TokenLogprob():
                self._logprobs.setdefault(choice, []).append(event)
            case Progress() if self._body.return_progress:
                return sse(_part(choice, "", [], ()) | {"prompt_progress": prompt_progress(event)})
            case KeepAlive():
                return sse(_part(choice, "", [], ()))
            case Finished():
                return sse(self._next_part(choice, "") | _ending(event, self._model))
        return ""

    def _next_part(self, choice: int, text: str) -> Json:
        tokens = self._generation.tokens[choice][self._sent[choice] :]
        self._sent[choice] += len(tokens)
        counts = {
            "tokens_predicted": self._sent[choice],
            "tokens_evaluated": self._generation.prompt_sizes[choice // self._body.choices],
        }
        return _part(choice, text, tokens, self._logprobs.pop(choice, ())) | counts

    def close(self) -> str:
        return ""

    def fail(self, error: RequestError) -> str:
        return sse(error_body(error))
