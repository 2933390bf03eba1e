"""A reply as a row of blocks that open, grow and close: the shape that Responses and Messages share."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from server.api.framing import sse
from server.errors import RequestError
from server.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finished,
    KeepAlive,
    Progress,
    Reasoning,
    Text,
    TokenLogprob,
)

Json = dict[str, Any]
BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    # Those from `latest` on came with the last fragment.
    logprobs: list[TokenLogprob] = field(default_factory=list)
    latest: int = 0

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    def arguments(self) -> Json:
        """A call's text as an object that can be sent on: a model may write 1e999, or half of a surrogate pair."""
        value = json.loads(
            self.text or "{}", parse_float=lambda text: float(text) if math.isfinite(float(text)) else text
        )
        return dict(json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace")))


class BlockWriter(ABC):
    """A `StreamWriter` for one choice. A protocol supplies the stream's events, each of which has a `type`.

    A reply that is not streamed goes through the same writer, so the two cannot differ.
    """

    def __init__(self) -> None:
        self._open: Block | None = None
        self._count = 0
        # They wait for their text, which may be held back.
        self._logprobs: list[TokenLogprob] = []

    def open(self) -> str:
        return self.encode(self.started())

    def write(self, choice: int, event: Event) -> str:
        return self.encode(self._translate(event))

    def close(self) -> str:
        return ""

    def fail(self, error: RequestError) -> str:
        return self.encode([self.failed(error)])

    def encode(self, events: list[Json]) -> str:
        return "".join([sse(event, event["type"]) for event in events])

    def whole(self, events: Iterable[Event]) -> Json:
        for event in events:
            self._translate(event)
        return self.body()

    def _translate(self, event: Event) -> list[Json]:
        match event:
            case Reasoning(text) if text:
                return self._extend("reasoning", text)
            case Text(text) if text:
                return self._extend("text", text)
            case CallStart(_, call_id, name):
                return self._close_prose() + self._begin("call", call_id, name)
            case CallArguments(_, text):
                return self._extend("call", text)
            case CallEnd():
                return self._close(complete=True)
            case TokenLogprob():
                self._logprobs.append(event)
            case Progress() | KeepAlive():
                return [self.keep_alive()]
            case Finished():
                return self._close_prose(complete=event.reason != "length") + self.finished(event)
        return []

    def _extend(self, kind: BlockKind, text: str) -> list[Json]:
        events = [] if self._open and self._open.kind == kind else self._close_prose() + self._begin(kind)
        assert self._open is not None
        self._open.fragments.append(text)
        self._open.latest = len(self._open.logprobs)
        self._open.logprobs += self._logprobs
        self._logprobs = []
        return [*events, self.grew(self._open, text)]

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> list[Json]:
        self._open = Block(kind, self._count, call_id, name)
        self._count += 1
        return self.opened(self._open)

    def _close_prose(self, *, complete: bool = True) -> list[Json]:
        if self._open and self._open.kind == "call":
            # It was cut off. Clients run a call that closes, so this one never does.
            self._open = None
        return self._close(complete=complete)

    def _close(self, *, complete: bool) -> list[Json]:
        block, self._open = self._open, None
        return self.closed(block, complete=complete) if block else []

    @abstractmethod
    def started(self) -> list[Json]:
        """What opens the stream."""

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block, *, complete: bool) -> list[Json]: ...

    @abstractmethod
    def keep_alive(self) -> Json: ...

    @abstractmethod
    def finished(self, finished: Finished) -> list[Json]: ...

    @abstractmethod
    def failed(self, error: RequestError) -> Json:
        """What ends the stream in place of `finished`."""

    @abstractmethod
    def body(self) -> Json:
        """The reply so far, as one object."""
