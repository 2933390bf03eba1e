"""Errors that a client is told about, which each protocol gives its own shape, and those that end a command."""

from collections.abc import Iterable


class RequestError(Exception):
    """The message names the cause, and holds no prompt text or key."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param
        self.code = code


class ContextOverflowError(RequestError):
    """Harnesses match this code and wording to know that they should compact."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. "
            f"The request ({tokens} tokens) exceeds the available context size.",
            param="messages",
            code="context_length_exceeded",
        )
        self.tokens = tokens
        self.limit = limit


class InvalidReplyError(RequestError):
    """Not a 5xx, which clients and proxies would take for a broken server, and send again unasked."""

    def __init__(self, fault: str, tries: int) -> None:
        super().__init__(f"{fault}." + f" It had {tries} tries." * (tries > 1), status=422, code="invalid_reply")


class NotServedError(RequestError):
    """A route that is not for this model. The status is llama-server's."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=501, code="not_supported")


class QueueFullError(RequestError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"The queue is full ({limit} requests; see --max-queue). Try again soon.", status=429, code="queue_full"
        )


class ClientGoneError(RequestError):
    """Nobody reads this one: it ends the handler, and gives the log nginx's status for a closed connection."""

    def __init__(self) -> None:
        super().__init__("The request was cancelled.", status=499, code="cancelled")


def check_queue(waiting: int, limit: int, owner: str, owners: Iterable[str]) -> None:
    """`waiting` includes the newcomers, and `owners` are those of the open requests.

    An owner's only request is never refused: not for another's batch, nor for its own many choices.
    """
    if waiting > limit and owner in owners:
        raise QueueFullError(limit)


class CommandError(Exception):
    """The message is one line that names the cause. It is printed with no traceback."""


class UsageError(CommandError):
    """A flag, an env var or a config file is wrong."""
