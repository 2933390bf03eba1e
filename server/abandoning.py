"""Lets long work in a thread find out that nobody waits for it any more."""

from contextvars import ContextVar
from threading import Event

from server.errors import ClientGoneError

ABANDONED: ContextVar[Event] = ContextVar("abandoned")


def stop_if_abandoned() -> None:
    if (abandoned := ABANDONED.get(None)) and abandoned.is_set():
        raise ClientGoneError
