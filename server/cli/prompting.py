"""What `generate` and `sweep` share: an engine with no server around it, and a prompt as tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

from server.chat.format import ChatFormat
from server.errors import CommandError, RequestError
from server.models import SourceSettings, resolve_models
from server.request import Conversation, GenerationRequest, Message
from server.settings.chat import ChatSettings
from speculative import Engine, EngineSettings


class LocalSettings(ChatSettings, EngineSettings, SourceSettings):
    """The server's settings, less those of HTTP, slots and caches."""


def load_engine(settings: LocalSettings) -> Engine:
    # One sequence runs, so memory for more would be wasted.
    return Engine.load(resolve_models(settings).model_copy(update={"parallel": 1}))


def question(prompt: str, system: str | None = None) -> Conversation:
    messages = [Message("system", system)] if system is not None else []
    return Conversation((*messages, Message("user", prompt)))


@contextmanager
def as_command_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise CommandError(error.message) from None


def chat_tokens(chat: ChatFormat, prompt: str, system: str | None = None) -> list[int]:
    with as_command_errors():
        return list(chat.render(GenerationRequest("", question(prompt, system))).tokens)
