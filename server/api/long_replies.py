"""A JSON reply that may run to many megabytes, written without holding up the other streams."""

import asyncio
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from starlette.responses import Response

from server.api.exchange import to_json

# The event loop, and with it the GIL, is let go after so many seconds. On a thread, one call to the encoder would
# hold the GIL for all of the reply.
_TURN = 0.001
# A longer list is taken to have small items, and is encoded so many at a time.
_RUN = 64


async def long_reply(content: Any) -> Response:
    """An iterator in `content` becomes a list. Its items are made as they are written, and are never all in memory."""
    parts, since = [], time.perf_counter()
    for piece in _pieces(content):
        parts.append(piece.encode(errors="replace"))
        if time.perf_counter() - since > _TURN:
            await asyncio.sleep(0)
            since = time.perf_counter()
    return Response(b"".join(parts), media_type="application/json")


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{to_json(str(key))}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and (len(value) <= _RUN or _holds_iterator(value[0])):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _pieces(item)
        yield "]"
    elif isinstance(value, list | Iterator):
        items, separator = iter(value), ""
        yield "["
        while run := list(islice(items, _RUN)):
            yield separator + to_json(run)[1:-1]
            separator = ","
        yield "]"
    else:
        yield to_json(value)


def _holds_iterator(value: Any) -> bool:
    return any(map(_holds_iterator, value.values())) if isinstance(value, dict) else isinstance(value, Iterator)
