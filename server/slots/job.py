"""One completion as the slot manager sees it: tokens in, tokens out."""

from dataclasses import dataclass
from typing import Protocol

from server.errors import RequestError
from server.events import Progress, Usage
from speculative import Decoder, DraftHints, Scorer


class Listener(Protocol):
    """Called on the worker thread, so no call may block. Unless cancelled, a job ends with one of the last two."""

    def progress(self, progress: Progress) -> None: ...

    def emitted(self, tokens: tuple[int, ...], sources: tuple[str, ...]) -> None:
        """The job's decoder has already accepted these tokens."""

    def finished(self, reason: str, usage: Usage) -> None: ...

    def failed(self, error: RequestError) -> None: ...


@dataclass(frozen=True, eq=False)
class Job:
    request_id: str
    prompt: tuple[int, ...]
    decoder: Decoder
    listener: Listener
    # Prompt lengths, ascending, at which a later prompt is likely to part from this one: the start of each
    # message's content, the end of the system text and tools, and the start of the generation prompt.
    boundaries: tuple[int, ...] = ()
    hints: DraftHints = DraftHints()  # noqa: RUF009
    # State is reused only between jobs of one owner and salt.
    owner: str = ""
    cache_salt: str = ""
    cache_prompt: bool = True
    # The one slot that it may run in, as llama-server's `id_slot` asks. Too large a number wraps around.
    slot: int | None = None
    scorer: Scorer | None = None
