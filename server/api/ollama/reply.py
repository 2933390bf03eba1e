"""Events as the lines of /api/chat and /api/generate."""

import json
import time
from collections.abc import Sequence
from typing import Any

from server.api.framing import json_line
from server.api.ollama.cards import timestamp
from server.api.ollama.context import to_context
from server.api.ollama.framing import FRAMING
from server.errors import RequestError
from server.events import CallEnd, CallStart, Event, Finished, KeepAlive, Reasoning, Text, TokenLogprob, Usage
from server.request import Message
from server.service.submission import as_message

Json = dict[str, Any]


def without_reply(model: str, reason: str, *, chat: bool) -> Json:
    """For a request that only loads or unloads."""
    return ReplyWriter(model, chat=chat).line([]) | {"done": True, "done_reason": reason}


def nanoseconds(seconds: float) -> int:
    return round(1e9 * seconds)


class ReplyWriter:
    """A `StreamWriter`. With `history`, the last line has the `context` that goes on from it."""

    def __init__(self, model: str, *, chat: bool, history: Sequence[Message] = ()) -> None:
        self._model = model
        self._chat = chat
        self._history = history
        self._began = time.perf_counter()
        self._text: list[str] = []
        # A call is sent whole, and log probabilities with the next text.
        self._held: list[Event] = []

    def open(self) -> str:
        return ""

    def write(self, choice: int, event: Event) -> str:
        self._held.append(event)
        if not isinstance(event, Text | Reasoning | CallEnd | Finished):
            return json_line(self.line([])) if isinstance(event, KeepAlive) else ""
        events, self._held = self._held, []
        return json_line(self.line(events))

    def close(self) -> str:
        return ""

    def fail(self, error: RequestError) -> str:
        return FRAMING.error_event(error)

    def line(self, events: Sequence[Event]) -> Json:
        message = as_message(events)
        self._text.append(message.content)
        thinking = {"thinking": message.reasoning} if message.reasoning else {}
        line: Json = {"model": self._model, "created_at": timestamp(time.time())}
        if self._chat:
            line["message"] = {"role": "assistant", "content": message.content, **thinking, **_calls(message, events)}
        else:
            line |= {"response": message.content, **thinking}
        if tokens := [event for event in events if isinstance(event, TokenLogprob)]:
            line["logprobs"] = list(map(_logprob, tokens))
        if not (events and isinstance(finished := events[-1], Finished)):
            return line | {"done": False}
        line |= {"done": True, "done_reason": "length" if finished.reason == "length" else "stop"}
        if self._history:
            line["context"] = to_context([*self._history, Message("assistant", "".join(self._text))])
        return line | self._figures(finished.usage)

    def _figures(self, usage: Usage) -> Json:
        total = time.perf_counter() - self._began
        # The prompt's last pass gives the first token. Clients divide all tokens by this time, so it counts one more.
        writing = usage.generation_seconds * usage.completion_tokens / max(1, usage.completion_tokens - 1)
        return {
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(max(0.0, total - usage.prompt_seconds - usage.generation_seconds)),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(writing or usage.prompt_seconds),
        }


def _calls(message: Message, events: Sequence[Event]) -> Json:
    indexes = {event.id: event.index for event in events if isinstance(event, CallStart)}
    calls = [
        {
            "id": call.id,
            "function": {"index": indexes[call.id], "name": call.name, "arguments": json.loads(call.arguments)},
        }
        for call in message.tool_calls
    ]
    return {"tool_calls": calls} if calls else {}


def _logprob(token: TokenLogprob) -> Json:
    top = {"top_logprobs": list(map(_logprob, token.top))} if token.top else {}
    return {"token": token.piece.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.piece), **top}
