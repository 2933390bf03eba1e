"""Connections: bounded in number, and none that a stalled client can hold for ever."""

import asyncio
import logging
import resource
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from server.api.protocols import error_response
from server.errors import RequestError
from server.service.limits import over_limit
from server.service.threads import shutting_down

logger = logging.getLogger(__name__)

# Accepted from a socket in one turn of the event loop. A surplus one holds its file for a few turns.
ACCEPTED_AT_ONCE = 8
# For those, and for the model's, the cache's and the log's files.
_SPARE_FILES = 128
# Of what a client sends while its request is being served, so much is read ahead.
_READ_AHEAD = 64 << 10


def affordable_connections(wanted: int) -> int:
    """Raises the process's limit on open files as far as that needs. With no file left, asyncio answers nobody."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    # macOS has a ceiling of its own, below the hard limit that it reports.
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard == resource.RLIM_INFINITY else min(needed, hard), hard)
        )
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = min(wanted, max(files - _SPARE_FILES, files // 4))
    if most < wanted:
        logger.warning("--max-connections is cut to %d: the system allows %d open files (see ulimit -n)", most, files)
    return most


def _last_words(error: RequestError, path: str = "") -> bytes:
    response, status = error_response(error, path), f"{error.status} {HTTPStatus(error.status).phrase}".encode()
    headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
    return b"HTTP/1.1 %s\r\n%sconnection: close\r\n\r\n%s" % (status, headers, response.body)


class Connections:
    """One too many displaces the connection that has waited longest for its client: itself, if all others are busy."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: set[Connection] = set()
        # Longest first.
        self._waiting: dict[Connection, None] = {}
        self._refusal = _last_words(over_limit("Too many connections", most, "max_connections", status=429))

    def add(self, connection: "Connection") -> None:
        self._open.add(connection)
        self._waiting[connection] = None
        if len(self._open) > self._most:
            displaced = next(iter(self._waiting))
            self.discard(displaced)
            displaced.drop(self._refusal)

    def set_waiting(self, connection: "Connection", waiting: bool) -> None:
        if waiting and connection in self._open:
            self._waiting.setdefault(connection)
        else:
            self._waiting.pop(connection, None)

    def discard(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)


class Connection(H11Protocol):
    """Drops a client that takes `stall_seconds` to send its headers or accept a write. The app sees a disconnect."""

    def __init__(self, *args: Any, among: Connections, stall_seconds: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._among = among
        self._stall_seconds = stall_seconds
        self._deadline: asyncio.TimerHandle | None = None

    def drop(self, refusal: bytes) -> None:
        """A request may be on its way, so `refusal` is sent first, unless it would land inside a reply."""
        if not (self.flow.write_paused or self.transport.is_closing()):
            self.transport.write(refusal)
        self.transport.abort()

    def shutdown(self) -> None:
        """The drain is over, so a request whose body is still on its way can no longer be served."""
        if self.cycle and self.cycle.more_body and not self.cycle.response_started:
            self.drop(_last_words(shutting_down(), self.scope["path"]))
        else:
            super().shutdown()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The kernel's buffer is enough. With none of our own, any write that has to wait starts the clock.
        # asyncio's TLS transport pauses at its limit, not above it.
        transport.set_write_buffer_limits(1 if transport.get_extra_info("sslcontext") else 0)
        self._among.add(self)
        self._watch()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # At the first byte past a request uvicorn stops reading, and would then not see the client leave.
        if self.cycle and not self.cycle.more_body and len(self.conn.trailing_data[0]) < _READ_AHEAD:
            self.flow.resume_reading()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # Until the next request's first byte, uvicorn's keep-alive timer is the clock.
        self._among.set_waiting(self, self._waits_for_client)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._among.discard(self)
        self._stop_clock()
        # After a reset, uvicorn leaves its keep-alive timer holding the connection.
        self._unset_keepalive_if_required()

    @property
    def _waits_for_client(self) -> bool:
        return self.flow.write_paused or self.cycle is None or self.cycle.response_complete

    def _watch(self) -> None:
        waiting = self._waits_for_client
        self._among.set_waiting(self, waiting)
        if not waiting:
            self._stop_clock()
        elif self._deadline is None:
            self._deadline = self.loop.call_later(self._stall_seconds, self.transport.abort)

    def _stop_clock(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
