"""Times streamed chat requests on the client's clock, so that any OpenAI-compatible server can be measured."""

import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from server.bench.errors import BenchError
from server.bench.results import Reply

# Chunks this close together were made by one pass of the model.
_SAME_PASS_SECONDS = 0.001
# A long prompt on a slow machine is silent for minutes.
_TIMEOUT = httpx.Timeout(900, connect=10)

Arrival = tuple[float, Mapping[str, Any]]


@dataclass(frozen=True)
class Endpoint:
    http: httpx.AsyncClient
    model: str

    async def ask(self, body: Mapping[str, Any]) -> Reply:
        request = {"model": self.model, **body, "stream": True, "stream_options": {"include_usage": True}}
        lines = []
        start = time.perf_counter()
        try:
            async with self.http.stream("POST", "chat/completions", json=request) as response:
                await _check(response)
                # Parsing waits until the end: the client may share its cores with the server.
                lines = [(time.perf_counter() - start, line) async for line in response.aiter_lines() if line]
        except httpx.HTTPError as error:
            raise BenchError(f"the request failed: {_reason(error)}") from None
        try:
            events = [(at, line.removeprefix("data:").strip()) for at, line in lines if line.startswith("data:")]
            return read_reply([(at, json.loads(data)) for at, data in events if data != "[DONE]"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BenchError("the reply is not an OpenAI chat stream") from None


@asynccontextmanager
async def connect(url: str, api_key: str = "", model: str = "") -> AsyncIterator[Endpoint]:
    """`url` may end in /v1 or not. With no `model`, requests name the first one that the server lists."""
    base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1/"
    if not (api_key.isascii() and api_key.isprintable()):
        raise BenchError("the API key holds a character that an HTTP header cannot")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # No proxy, which would be measured too. No kept connections, which servers close while they wait for their turn.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=base, headers=headers, timeout=_TIMEOUT, limits=limits, trust_env=False
    ) as http:
        yield Endpoint(http, model or await _first_model(http))


async def _first_model(http: httpx.AsyncClient) -> str:
    try:
        response = await http.get("models", timeout=30)
        await _check(response)
        return str(response.json()["data"][0]["id"])
    except httpx.HTTPError as error:
        raise BenchError(f"cannot reach the server: {_reason(error)}") from None
    except (ValueError, LookupError, TypeError):
        raise BenchError("/v1/models lists no model; name one with --model-name") from None


async def _check(response: httpx.Response) -> None:
    if response.status_code != httpx.codes.OK:
        detail = " ".join((await response.aread()).decode(errors="replace").split())[:300]
        raise BenchError(f"{response.url.path} answered {response.status_code}: {detail}")


def _reason(error: httpx.HTTPError) -> str:
    return str(error) or type(error).__name__


def read_reply(arrivals: Sequence[Arrival]) -> Reply:
    """`arrivals` are a stream's chunks, each with the seconds since the request was sent."""
    pieces: list[tuple[float, str]] = []
    end, thought_length = None, 0
    usage: Mapping[str, Any] = {}
    timings: Mapping[str, Any] = {}
    for at, chunk in arrivals:
        if chunk.get("error"):
            raise BenchError(f"the stream ended in an error: {json.dumps(chunk['error'])[:300]}")
        usage, timings = chunk.get("usage") or usage, chunk.get("timings") or timings
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
            thought_length += len(thought)
            calls = (call.get("function") or {} for call in delta.get("tool_calls") or ())
            called = "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
            if text := thought + (delta.get("content") or "") + called:
                pieces.append((at, text))
            if choice.get("finish_reason"):
                end = at
    if end is None:
        raise BenchError("the stream ended with no finish reason")
    if "completion_tokens" not in usage:
        raise BenchError("the stream reports no usage, so its tokens cannot be counted")

    first = pieces[0][0] if pieces else end
    text = "".join(text for _, text in pieces)
    return Reply(
        text=text,
        thought_length=thought_length,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or timings.get("cache_n") or 0,
        completion_tokens=usage["completion_tokens"],
        first_token_seconds=first,
        timed_tokens=_tokens_after_first_delivery(pieces, usage["completion_tokens"]),
        generation_seconds=end - first,
        prompt_seconds=(timings.get("prompt_ms") or 0) / 1000,
        drafted=timings.get("draft_n") or 0,
        accepted=timings.get("draft_n_accepted") or 0,
    )


def _tokens_after_first_delivery(pieces: Sequence[tuple[float, str]], tokens: int) -> int:
    """Tokens that came with the first were made before the clock started, and would count as free."""
    if not pieces:
        return 0
    early = [text for at, text in pieces if at - pieces[0][0] < _SAME_PASS_SECONDS]
    # A chunk may hold several tokens. Its share of the text then says how many.
    by_text = tokens * sum(map(len, early)) // sum(len(text) for _, text in pieces)
    return max(tokens - max(len(early), by_text), 0)
