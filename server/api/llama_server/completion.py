"""llama-server's own completion route."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem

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
from server.api.framing import sse
from server.api.inputs.fields import Items
from server.api.inputs.refusals import EVERYWHERE, each
from server.api.openai import shapes
from server.api.openai.body import CompletionFields
from server.api.openai.chunks import Json
from server.api.openai.echoes import echoes
from server.api.openai.framing import FRAMING
from server.api.openai.prompts import PromptFields
from server.api.openapi import describe
from server.api.replies import RunningTimings, prompt_progress, timings, token_logprob
from server.errors import RequestError
from server.events import Event, Finished, KeepAlive, Progress, Text, TokenLogprob
from server.request import GenerationRequest
from server.service.service import Service
from server.service.submission import Submission

router = APIRouter()


class NativeFields(CompletionFields):
    refused = EVERYWHERE | each("use /v1/completions", "echo")

    logprobs: int | None = Field(None, ge=0, description="Another name for n_probs.")
    response_fields: Items[str] | None = Field(None, max_length=256, description="Give only these: `a`, or `a/b`.")
    return_tokens: bool | None = Field(None, description="Give the reply's token ids. A stream always does.")


class NativeBody(NativeFields, PromptFields):
    pass


@router.post("/completions", include_in_schema=False)
@router.post("/completion", openapi_extra=describe(NativeBody, shapes.NativeCompletions, streams=True))
async def native_completion(http: Request) -> Response:
    """Continue a raw prompt, and answer in llama-server's shape. Several prompts or choices give a list."""
    service = get_service(http)
    body = await read_body(http, NativeBody)
    requests = await body.requests(service, request_id(http), owner(http), body.logprobs or None)
    return await native_reply(http, body, requests)


async def native_reply(http: Request, body: NativeFields, requests: list[GenerationRequest]) -> Response:
    service = get_service(http)
    submission = await while_connected(http, service.start(*requests))
    ending = _Ending(service, body, await echoes(service, requests, submission))
    if body.stream:
        return EventStream(submission, NativeWriter(submission, body, ending), FRAMING)
    results = []
    for index, reply in enumerate(await collect(http, submission)):
        part = _part(index, reply.text, submission.tokens[index] if body.return_tokens else [], ())
        if reply.logprobs:
            part["completion_probabilities"] = map(token_logprob, reply.logprobs)
        results.append(ending.after(part, reply.finished, has_new_line="\n" in reply.text))
    return await json_reply(lambda: results if len(results) > 1 else results[0])


def _part(index: int, text: str, tokens: list[int], logprobs: Sequence[TokenLogprob]) -> Json:
    part = {"index": index, "content": text, "tokens": tokens, "stop": False}
    if logprobs:
        part["completion_probabilities"] = [token_logprob(token) for token in logprobs]
    return part


class _Ending:
    def __init__(self, service: Service, body: NativeFields, echoes: list[Json]) -> None:
        self._service = service
        self._body = body
        self._echoes = echoes

    def after(self, part: Json, finished: Finished, *, has_new_line: bool) -> Json:
        usage, limited = finished.usage, finished.reason == "length"
        whole = {
            **part,
            **self._echoes[part["index"] // self._body.choices],
            "stop": True,
            "id_slot": usage.slot,
            "model": self._service.model_name,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.prompt_tokens + max(usage.completion_tokens - 1, 0),
            "has_new_line": has_new_line,
            "truncated": limited and usage.fills(self._service.context_limit),
            "stop_type": "limit" if limited else "word" if finished.stop_string else "eos",
            "stopping_word": finished.stop_string or "",
            "timings": timings(usage),
        }
        chosen = {}
        for path in self._body.response_fields or ():
            with suppress(KeyError, TypeError):
                chosen[path] = reduce(getitem, path.split("/"), whole)
        return chosen if self._body.response_fields else whole


class NativeWriter:
    """The stream ends with a part whose `stop` is true, and has no [DONE]."""

    def __init__(self, submission: Submission, body: NativeFields, ending: _Ending) -> None:
        self._submission = submission
        self._body = body
        self._ending = ending
        self._running = RunningTimings(submission) if body.timings_per_token else None
        self._with_new_line: set[int] = set()
        self._sent = [0] * submission.choices
        self._logprobs: dict[int, list[TokenLogprob]] = {}

    def open(self) -> str:
        return ""

    def write(self, choice: int, event: Event) -> str:
        if self._running:
            self._running.note(choice, event)
        running = self._running.fields(choice) if self._running else {}
        match event:
            case Text(text):
                if "\n" in text:
                    self._with_new_line.add(choice)
                return sse(self._next_part(choice, text) | running)
            case TokenLogprob():
                self._logprobs.setdefault(choice, []).append(event)
            case Progress() if self._body.return_progress:
                return sse(_part(choice, "", [], ()) | {"prompt_progress": prompt_progress(event)} | running)
            case KeepAlive():
                return sse(_part(choice, "", [], ()))
            case Finished():
                last = self._next_part(choice, "")
                return sse(self._ending.after(last, event, has_new_line=choice in self._with_new_line))
        return ""

    def _next_part(self, choice: int, text: str) -> Json:
        tokens = self._submission.tokens[choice][self._sent[choice] :]
        self._sent[choice] += len(tokens)
        counts = {
            "tokens_predicted": self._sent[choice],
            "tokens_evaluated": len(self._submission.prompts[choice // self._body.choices]),
        }
        return _part(choice, text, tokens, self._logprobs.pop(choice, ())) | counts

    def close(self) -> str:
        return ""

    def fail(self, error: RequestError) -> str:
        return FRAMING.error_event(error)
