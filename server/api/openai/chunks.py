"""The envelope and the stream that OpenAI's chat and text completions share."""

import time
from abc import ABC, abstractmethod
from typing import Any

from server.api.framing import sse
from server.api.openai.body import CompletionFields
from server.api.openai.framing import FRAMING
from server.api.replies import Reply, RunningTimings, openai_usage, prompt_progress, timings
from server.errors import RequestError
from server.events import Event, Finished, KeepAlive, Progress, TokenLogprob
from server.service.service import Service
from server.service.submission import Submission

Json = dict[str, Any]


def envelope(reply_id: str, kind: str, service: Service) -> Json:
    return {
        "id": reply_id,
        "object": kind,
        "created": int(time.time()),
        "model": service.model_name,
        "system_fingerprint": service.system_fingerprint,
    }


def whole_reply(head: Json, choices: list[Json], replies: list[Reply], n: int) -> Json:
    finished = [reply.finished for reply in replies]
    return {**head, "choices": choices, "usage": openai_usage(finished, n), "timings": timings(finished[0].usage)}


class ChunkWriter(ABC):
    """A `StreamWriter` for chunks that each hold one choice."""

    def __init__(self, head: Json, body: CompletionFields, submission: Submission, last: Json) -> None:
        """`last` is added to each choice's last chunk."""
        self._last = last
        self._running = RunningTimings(submission) if body.timings_per_token else None
        self._head = head
        self._body = body
        self._finished: dict[int, Finished] = {}
        # They wait for their choice's next chunk, since a token's text may be held back.
        self._logprobs: dict[int, list[TokenLogprob]] = {}

    @abstractmethod
    def open(self) -> str: ...

    @abstractmethod
    def content(self, choice: int, event: Event) -> str:
        """The chunk for a piece of text, reasoning or a call."""

    @abstractmethod
    def nothing(self) -> Json:
        """The fields of a choice that adds no text."""

    @abstractmethod
    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json: ...

    def counts(self, finished: Finished) -> Json:
        """What a choice's last chunk carries beside it."""
        return {"timings": timings(finished.usage), **self._last}

    def finish_reason(self, finished: Finished) -> str:
        return finished.reason

    def write(self, choice: int, event: Event) -> str:
        if self._running:
            self._running.note(choice, event)
        match event:
            case TokenLogprob():
                self._logprobs.setdefault(choice, []).append(event)
                return ""
            case Progress() if self._body.return_progress:
                return self.chunk(choice, self.nothing(), prompt_progress=prompt_progress(event))
            case Progress():
                return ""
            case KeepAlive():
                # No chunk may follow a choice's finish reason.
                choice = min(set(range(len(self._finished) + 1)) - set(self._finished))
                return self.chunk(choice, self.nothing())
            case Finished():
                self._finished[choice] = event
                fields = {**self.nothing(), "finish_reason": self.finish_reason(event)}
                return self.chunk(choice, fields, **self.counts(event))
        return self.content(choice, event)

    def chunk(self, choice: int, fields: Json, **extra: Any) -> str:
        tokens = self._logprobs.pop(choice, None)
        logprobs = self.logprobs(choice, tokens) if tokens else None
        only = {"index": choice, "logprobs": logprobs, "finish_reason": None, **fields}
        running = self._running.fields(choice) if self._running else {}
        return sse({**self._head, "choices": [only], **running, **extra})

    def close(self) -> str:
        finished = [event for _, event in sorted(self._finished.items())]
        counts = {"usage": openai_usage(finished, self._body.choices), "timings": timings(finished[0].usage)}
        return (sse({**self._head, "choices": [], **counts}) if self._body.include_usage else "") + "data: [DONE]\n\n"

    def fail(self, error: RequestError) -> str:
        return FRAMING.error_event(error)
