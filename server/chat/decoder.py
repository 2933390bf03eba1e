"""Picks a reply's tokens and turns them into events, one token at a time."""

import codecs
from collections.abc import Sequence
from dataclasses import replace

from server.chat.logprobs import token_logprob
from server.chat.stops import StopFilter
from server.events import Event, Finished, ReplyEvent, Text, Usage
from server.request import GenerationRequest
from speculative import Sampler, Vocabulary
from speculative.decoder import Logits


class ReplyDecoder:
    def __init__(
        self, vocabulary: Vocabulary, sampler: Sampler, request: GenerationRequest, max_tokens: int | None
    ) -> None:
        self._vocabulary = vocabulary
        self._sampler = sampler
        self._logprobs = request.logprobs
        self._remaining = max_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopFilter(request.stop)
        self._events: list[ReplyEvent] = []
        self._undrained: list[list[ReplyEvent]] = []

    def pick(self, logits: Logits) -> int:
        token = self._sampler.sample(logits)
        if self._logprobs is not None and token not in self._vocabulary.end_tokens:
            self._events.append(token_logprob(self._vocabulary, logits, token, self._logprobs))
        return token

    def accept(self, token: int) -> str | None:
        self._sampler.accept(token)
        ended = token in self._vocabulary.end_tokens
        piece = b"" if ended or self._vocabulary.is_control(token) else self._vocabulary.piece(token)
        if text := self._stops.feed(self._utf8.decode(piece)):
            self._events.append(Text(text))
        self._undrained.append(self._events)
        self._events = []
        if self._remaining is not None:
            self._remaining -= 1
        if ended or self._stops.matched:
            return "stop"
        return "length" if self._remaining is not None and self._remaining <= 0 else None

    def remaining(self) -> int | None:
        return self._remaining

    def forced(self) -> list[int]:
        return []

    def allowed(self, draft: Sequence[int]) -> int:
        return len(draft)

    def drain(self, sources: Sequence[str]) -> list[ReplyEvent]:
        undrained, self._undrained = self._undrained, []
        return [
            replace(event, source=source) if isinstance(event, Text) else event
            for events, source in zip(undrained, sources, strict=True)
            for event in events
        ]

    def finish(self, reason: str, usage: Usage) -> list[Event]:
        text = self._stops.feed(self._utf8.decode(b"", final=True)) + self._stops.flush()
        finished = Finished("length" if reason == "length" else "stop", usage, self._stops.matched)
        return [Text(text), finished] if text else [finished]
