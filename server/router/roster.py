"""The router's models by name, and their life inside an app."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from server.errors import RequestError, UsageError
from server.router.calls import affinity
from server.router.catalog import Entry
from server.router.loader import Loader
from server.router.model import Model
from server.service.threads import shutting_down
from server.settings.server import ServerSettings

Events = asyncio.Queue[dict[str, Any] | None]


class Roster:
    """With `single`, it stands in for a plain server that may sleep: its one model answers to every name."""

    busy = False

    def __init__(self, settings: ServerSettings, read: Callable[[], list[Entry]], *, single: bool) -> None:
        self.single = single
        self.models = {entry.name: Model(entry) for entry in read()}
        self.loader = Loader(settings.models_max, self._announce)
        self.failure: str | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._read = read
        self._reloading = asyncio.Lock()
        self._stopping = False
        self._announced: dict[str, str] = {}
        self._listeners: set[Events] = set()

    @property
    def serving(self) -> str | None:
        if self.single:
            return self.find(None).card.get("id")
        return f"{len(self.models)} model{'s' * (len(self.models) != 1)}"

    def start(self) -> None:
        self.loader.start()
        for model in self.models.values():
            if self.single or model.entry.preset.load_on_startup:
                self.loader.request(model)
        self.on_change()

    async def stop(self) -> None:
        self._stopping = True
        await self.loader.stop()
        self._publish(None)

    def check_health(self) -> None:
        if self._stopping:
            raise shutting_down()
        if self.serving is None:
            raise RequestError("Loading model", status=503, code="loading")

    def find(self, name: str | None) -> Model:
        """By its name or an alias. Failing that, in any case, if that leaves no doubt."""
        models = self.models.values()
        if self.single:
            return next(iter(models))
        if not name:
            message = "This server has several models: name one in `model`. GET /v1/models lists them."
            raise RequestError(message, param="model", code="model_required")
        found = [model for model in models if name in model.entry.settings.alias]
        found = found or [model for model in models if name.lower() in map(str.lower, model.entry.settings.alias)]
        if len(found) != 1:
            message = f"The model {name[:200]!r} is not found. GET /v1/models lists the models."
            raise RequestError(message, param="model", code="model_not_found")
        return found[0]

    def by_affinity(self, key: str) -> Model:
        for model in self.models.values():
            if self.single or affinity(model.name) == key:
                return model
        raise RequestError("No model of this server has made a response with this id.", status=404, code="not_found")

    async def reload(self) -> None:
        """A model whose settings have changed is unloaded. After a mistake, all stays as it was."""
        async with self._reloading:
            try:
                entries = {entry.name: entry for entry in await asyncio.to_thread(self._read)}
            except UsageError as error:
                raise RequestError(f"The models were not reloaded: {error}.", code="invalid_preset") from None
        for name in self.models.keys() - entries.keys():
            gone = RequestError(f"The model {name} has been removed.", code="model_not_found")
            self.loader.unload(self.models[name], gone)
        self.models = {name: self.models.get(name) or Model(entry) for name, entry in entries.items()}
        for name, model in self.models.items():
            if model.entry.settings != entries[name].settings:
                model.card, model.scales = {}, {}
                self.loader.unload(model)
            model.entry = entries[name]
        self._publish({"model": "*", "event": "models_reload"})

    @contextmanager
    def events(self) -> Iterator[Events]:
        """None is the last."""
        events: Events = asyncio.Queue()
        self._listeners.add(events)
        try:
            yield events
        finally:
            self._listeners.remove(events)

    def _publish(self, event: dict[str, Any] | None) -> None:
        for events in self._listeners:
            events.put_nowait(event)

    def _announce(self, model: Model) -> None:
        if self._announced.get(model.name, "unloaded") == model.status:
            return
        self._announced[model.name] = model.status
        failure = {} if model.exit_code is None else {"exit_code": model.exit_code}
        self._publish({"model": model.name, "event": "model_status", "data": {"status": model.status, **failure}})
        if self.single and not self._stopping and (model.loads, model.status) in ((0, "unloaded"), (1, "loaded")):
            self.failure = None if model.loads else "The model could not be loaded."
            self.on_change()
