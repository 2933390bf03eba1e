"""From events to a whole reply, and the counts that replies carry."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from server.events import (
    Event,
    Finished,
    Progress,
    Reasoning,
    Text,
    TokenLogprob,
    Usage,
)
from server.request import ToolCall
from server.service.submission import Submission, as_message


@dataclass(frozen=True)
class Reply:
    """One choice, whole. It holds only calls that were complete."""

    text: str
    reasoning: str
    calls: tuple[ToolCall, ...]
    logprobs: tuple[TokenLogprob, ...]
    finished: Finished
    # Everything in its order, for a protocol whose reply is a list of blocks.
    events: tuple[Event, ...]


def assemble(events: Sequence[Event]) -> Reply:
    """`events` are all those of one choice."""
    message = as_message(events)
    return Reply(
        text=message.content,
        reasoning=message.reasoning,
        calls=message.tool_calls,
        logprobs=tuple(event for event in events if isinstance(event, TokenLogprob)),
        finished=next(event for event in reversed(events) if isinstance(event, Finished)),
        events=tuple(events),
    )


def merge_text(batch: list[tuple[int, Event]]) -> list[tuple[int, Event]]:
    """Join neighbouring pieces of text of one kind and choice, so that an accepted draft is one chunk."""
    merged = batch[:1]
    for choice, event in batch[1:]:
        last_choice, last = merged[-1]
        if choice == last_choice and isinstance(event, Text | Reasoning) and type(last) is type(event):
            merged[-1] = (choice, type(event)(last.text + event.text, event.source))
        else:
            merged.append((choice, event))
    return merged


def total_usage(finished: Sequence[Finished], n: int = 1) -> Usage:
    """The usage of a request whose prompts had `n` choices each. A prompt counts once, as its coldest choice met it."""
    usages = [choice.usage for choice in finished]
    prompts = [min(usages[i : i + n], key=lambda usage: usage.cached_tokens) for i in range(0, len(usages), n)]
    return Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in prompts),
        cached_tokens=sum(usage.cached_tokens for usage in prompts),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        queue_seconds=min(usage.queue_seconds for usage in usages),
        prompt_seconds=max(usage.prompt_seconds for usage in prompts),
        generation_seconds=max(usage.generation_seconds for usage in usages),
        drafted=_added(usage.drafted.items() for usage in usages),
        accepted=_added(usage.accepted.items() for usage in usages),
    )


def _added(counts: Iterable[Iterable[tuple[str, int]]]) -> Counter[str]:
    return sum((Counter(dict(items)) for items in counts), Counter())


def openai_usage(finished: Sequence[Finished], n: int = 1) -> dict[str, Any]:
    usage = total_usage(finished, n)
    predicted = usage.accepted.get("prediction", 0)
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": sum(choice.reasoning_tokens for choice in finished),
            "accepted_prediction_tokens": predicted,
            "rejected_prediction_tokens": usage.drafted.get("prediction", 0) - predicted,
        },
    }


def timings(usage: Usage) -> dict[str, Any]:
    """llama-server's `timings` of one choice, by its rules, so that the two compare fairly.

    The first token comes from the prompt's last pass: it is in `predicted_n`, but in neither generation rate.
    """
    evaluated = usage.prompt_tokens - usage.cached_tokens
    steps = max(usage.completion_tokens - 1, 0)
    prompt_ms, predicted_ms = 1000 * usage.prompt_seconds, 1000 * usage.generation_seconds
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": evaluated,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": _ratio(prompt_ms, evaluated),
        "prompt_per_second": _ratio(evaluated, usage.prompt_seconds),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": _ratio(predicted_ms, steps),
        "predicted_per_second": _ratio(steps, usage.generation_seconds),
        "draft_n": sum(usage.drafted.values()),
        "draft_n_accepted": sum(usage.accepted.values()),
        "drafts": {
            source: {"drafted": drafted, "accepted": usage.accepted.get(source, 0)}
            for source, drafted in sorted(usage.drafted.items())
            if drafted
        },
        "queue_ms": 1000 * usage.queue_seconds,
        "tries": usage.tries,
    }


class RunningTimings:
    """The `timings` of choices that are still running, as the event loop sees them. Drafts are counted at the end."""

    def __init__(self, submission: Submission) -> None:
        self._tokens = submission.tokens
        self._prompts: dict[int, Usage] = {}
        self._first_token: dict[int, float] = {}

    def note(self, choice: int, event: Event) -> None:
        if isinstance(event, Progress):
            self._prompts[choice] = Usage(event.processed, event.cached, prompt_seconds=event.seconds)
        elif self._tokens[choice]:
            self._first_token.setdefault(choice, time.perf_counter())

    def fields(self, choice: int) -> dict[str, Any]:
        if choice not in self._prompts:
            return {}
        usage = self._prompts[choice]
        if choice in self._first_token:
            seconds = time.perf_counter() - self._first_token[choice]
            usage = replace(usage, completion_tokens=len(self._tokens[choice]), generation_seconds=seconds)
        return {"timings": timings(usage)}


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0


def prompt_progress(progress: Progress) -> dict[str, int]:
    return {
        "total": progress.total,
        "cache": progress.cached,
        "processed": progress.processed,
        "time_ms": round(1000 * progress.seconds),
    }


def token_logprob(token: TokenLogprob) -> dict[str, Any]:
    return {**_alternative(token), "top_probs" if token.sampled else "top_logprobs": list(map(_alternative, token.top))}


def _alternative(token: TokenLogprob) -> dict[str, Any]:
    score = {"prob": math.exp(token.logprob)} if token.sampled else {"logprob": token.logprob}
    return {"id": token.token, "token": token.piece.decode(errors="replace"), "bytes": list(token.piece), **score}
