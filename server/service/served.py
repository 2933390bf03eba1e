"""What every loaded model has, whether it writes text or only embeds it."""

import time
from abc import ABC, abstractmethod
from copy import copy
from typing import Protocol, Self

from server.service.embedding_queue import EmbeddingQueue
from server.service.raw_text import Pieces, RawText
from server.service.threads import PreparingThreads
from server.settings.server import ServerSettings
from speculative import Vocabulary


class Rendered(Protocol):
    def render(self) -> bytes: ...


class Served(ABC):
    metrics: Rendered

    def __init__(self, settings: ServerSettings, vocabulary: Vocabulary, model_path: str, context_limit: int) -> None:
        self.settings = settings
        self.vocabulary = vocabulary
        self.model_path = model_path
        self.started = int(time.time())
        self.model_names = settings.alias or (_default_name(settings, vocabulary, model_path),)
        # The most tokens that one request can hold, prompt and reply together.
        self.context_limit = context_limit
        self.threads = PreparingThreads(settings.max_prepare_seconds)
        self.raw_text = RawText(vocabulary, settings)
        self.embedding: EmbeddingQueue | None = None

    @property
    def model_name(self) -> str:
        return self.model_names[0]

    def for_preset(self, settings: ServerSettings) -> Self:
        """The same model, slots and caches, under settings that differ only in what is `PER_REQUEST`."""
        other = copy(self)
        other.settings, other.model_names = settings, settings.alias or self.model_names
        return other

    async def tokenize(self, parts: Pieces, *, add_special: bool, parse_special: bool = True) -> list[int]:
        return await self.threads.run(lambda: self.raw_text.tokenize(parts, add_special, parse_special))

    @abstractmethod
    async def close(self, timeout: float) -> None:
        """Give open requests `timeout` seconds, and free the model."""

    @abstractmethod
    def discard(self) -> None:
        """Free a model that has had no request. It is quick, and needs no event loop."""


def _default_name(settings: ServerSettings, vocabulary: Vocabulary, model_path: str) -> str:
    if settings.hf_repo and not settings.model:
        return settings.hf_repo
    return model_path.rpartition("/")[2] or vocabulary.metadata.get("general.name", "model")
