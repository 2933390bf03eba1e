"""One model's state in the router."""

import asyncio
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
    entry: Entry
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
    loads: int = 0
    failures: int = 0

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
