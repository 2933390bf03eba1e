"""One model's state in the router."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import Any

from server.api.responses.store import ResponseStore
from server.router.calls import Answer
from server.router.catalog import Entry
from server.router.process import Child

# What monitors and the page ask for. To ask is no use of a model, and does not wake it.
WATCHED_PATHS = ("/props", "/metrics", "/status", "/slots", "/models", "/v1/models")


@dataclass(eq=False)
class Model:
    # The presets that share it. The first has its name, and the settings with which it loads.
    entries: list[Entry]
    # From its start to its exit.
    child: Child | None = None
    # Whether a new request may hold it at once. One that is to make room takes none, and so becomes idle.
    open: bool = False
    holders: int = 0
    # The requests that wait for it, each with its owner.
    waiting: dict[asyncio.Future[Child], str] = field(default_factory=dict)
    # A load has been asked for with no request.
    requested: bool = False
    last_used: float = 0.0
    # While it sleeps, its last answer for each watched path.
    asleep: dict[str, Answer] | None = None
    responses: ResponseStore | None = None
    # As in `Child.load`.
    scales: dict[str, bytes] = field(default_factory=dict)
    card: dict[str, Any] = field(default_factory=dict)
    # If its last child ended unasked.
    exit_code: int | None = None
    # Why its last load failed, if its child could say.
    cause: str = ""
    # The seconds that a request has asked it to stay when idle, in place of `sleep_idle_seconds`, until it leaves.
    keep_alive: float | None = None
    # The preset that the last request named.
    asked_as: str = ""
    loads: int = 0
    failures: int = 0

    @property
    def entry(self) -> Entry:
        return self.entries[0]

    @property
    def pinned(self) -> bool:
        return any(entry.preset.pin for entry in self.entries)

    @property
    def idle_seconds(self) -> float:
        """How long it stays with no request."""
        usual = self.entry.settings.sleep_idle_seconds
        asked = (usual if usual > 0 else math.inf) if self.keep_alive is None else self.keep_alive
        return math.inf if self.pinned else asked

    @property
    def seconds_to_sleep(self) -> float:
        return self.last_used + self.idle_seconds - time.monotonic() if self.open and not self.holders else math.inf

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def wanted(self) -> bool:
        return self.requested or bool(self.waiting)

    @property
    def running(self) -> Child | None:
        """Its child, if that has loaded and is not leaving."""
        return self.child if self.child and self.child.card and not self.child.stopping else None

    @property
    def status(self) -> str:
        if self.child and self.child.card and self.asleep is None:
            return "loaded"
        if self.wanted or (self.child and not self.child.stopping):
            return "loading"
        return "unloaded" if self.asleep is None else "sleeping"
