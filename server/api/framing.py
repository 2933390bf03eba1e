"""How a protocol frames its streams and its errors. Each says so once, and `protocols.py` lists them."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from server.errors import RequestError

# JSON allows these unescaped, but clients that use Python's `splitlines` would cut an event at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True)
class Framing:
    # What the protocol's paths start with.
    prefixes: tuple[str, ...]
    error_body: Callable[[RequestError], dict[str, Any]]
    # The end of a stream that fails, for one who knows nothing of what it has held.
    error_event: Callable[[RequestError], str]
    stream_type: str = "text/event-stream"
    # The status that its clients expect for an error's code, where that is not ours.
    statuses: Mapping[str | None, int] = field(default_factory=dict, hash=False)


def json_line(data: Any) -> str:
    text = to_json(data)
    return (text if text.isascii() else _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)) + "\n"


def sse(data: Any, event: str | None = None) -> str:
    """One server-sent event whose data is this value as JSON."""
    return f"event: {event}\ndata: {json_line(data)}\n" if event else f"data: {json_line(data)}\n"
