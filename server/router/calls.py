"""HTTP from the router to a child. A connection serves one request, so that closing it cancels that request.

It is h11 on a bare stream: all that is spent on a token here is taken from llama.cpp's cores.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import h11

from server.request import digest

KEY_ID, REQUEST_ID, PRESET_ID = "x-forerun-key-id", "x-forerun-request-id", "x-forerun-preset"
_READ_BYTES = 1 << 16
_GLANCE_SECONDS = 3
_OF_ONE_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"expect"}
_NOT_SENT = {
    *_OF_ONE_HOP,
    *map(str.encode, (KEY_ID, REQUEST_ID, PRESET_ID, "host", "content-length", "authorization", "x-api-key")),
}
_NOT_RETURNED = {*_OF_ONE_HOP, b"x-request-id", b"request-id"}


class ChildGoneError(Exception):
    """The child ended before its answer did."""


class NotTakenError(ChildGoneError):
    """It had not read the request, which can therefore go to its successor."""


def affinity(name: str) -> str:
    """Stands for a model's name in a header, and at the end of its stored responses' ids."""
    return digest(name)[:16]


class Reply:
    status: int
    headers: list[tuple[bytes, bytes]]

    def __init__(self, connection: h11.Connection, reader: asyncio.StreamReader) -> None:
        self.ended = False
        self._connection = connection
        self._reader = reader

    async def read_head(self) -> None:
        while not isinstance(head := self._connection.next_event(), h11.Response):
            self._connection.receive_data(await self._reader.read(_READ_BYTES))
        self.status = head.status_code
        self.headers = [header for header in head.headers.raw_items() if header[0].lower() not in _NOT_RETURNED]

    async def read(self) -> bytes:
        """A whole body, or the whole writes of a stream that have come, so that an error event can follow them."""
        pieces: list[bytes] = []
        whole = False
        while not self.ended:
            event = self._connection.next_event()
            if isinstance(event, h11.Data):
                pieces.append(event.data)
                whole = event.chunk_end
            elif isinstance(event, h11.EndOfMessage):
                self.ended = True
            elif whole:
                break
            else:
                self._connection.receive_data(await self._reader.read(_READ_BYTES))
        return b"".join(pieces)


@asynccontextmanager
async def call(
    socket: str,
    method: str,
    target: str | bytes,
    headers: Iterable[tuple[bytes, bytes]] = (),
    body: bytes = b"",
    key_id: str = "",
    request_id: str = "",
    preset: str = "",
) -> AsyncIterator[Reply]:
    """Raises ChildGoneError, also from the block. The router's own calls have no `request_id`."""
    own = {"host": "localhost", "content-length": str(len(body)), KEY_ID: key_id, REQUEST_ID: request_id}
    own[PRESET_ID] = affinity(preset)
    sent = [(name, value) for name, value in headers if name not in _NOT_SENT]
    sent += [(name.encode(), value.encode()) for name, value in own.items()]
    connection, writer, answered = h11.Connection(h11.CLIENT), None, False
    try:
        reader, writer = await asyncio.open_unix_connection(socket)
        events = h11.Request(method=method, target=target, headers=sent), h11.Data(body), h11.EndOfMessage()
        writer.write(b"".join(connection.send(event) or b"" for event in events))
        reply = Reply(connection, reader)
        await reply.read_head()
        answered = True
        yield reply
    except OSError as error:
        # A Unix socket that is closed with bytes unread resets its peer. One that has read them all just ends.
        raise (ChildGoneError if answered else NotTakenError) from error
    except h11.RemoteProtocolError as error:
        raise ChildGoneError from error
    finally:
        if writer:
            writer.transport.abort()


class Answer(NamedTuple):
    status: int
    body: bytes


async def ask(socket: str, path: str, body: bytes = b"", key_id: str = "") -> Answer | None:
    """A request of the router's own: a POST if it has a body. None if the child has gone."""
    try:
        async with call(socket, "POST" if body else "GET", path, body=body, key_id=key_id) as reply:
            return Answer(reply.status, await reply.read())
    except ChildGoneError:
        return None


async def glance(socket: str, path: str) -> Answer | None:
    """For a listing of all models, which a child that hangs must not hold up."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(ask(socket, path), _GLANCE_SECONDS)
    return None
