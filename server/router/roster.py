"""The router's models by name, and their life inside an app."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from server.args.arguments import Invocation
from server.errors import RequestError, UsageError
from server.router.calls import affinity
from server.router.catalog import Entry, catalog_of, look_up, read_sections, serves_several
from server.router.discovery import discover
from server.router.loader import Loader
from server.router.model import Model
from server.router.presets import PresetOnly
from server.service.threads import shutting_down
from server.settings.server import ServerSettings

# The page lists the models every second. However large the stores, looking takes at most this share of the time.
_SHARE_OF_LOOKING = 0.05

Events = asyncio.Queue[dict[str, Any] | None]


class Roster:
    """With `single`, it stands in for a plain server that may sleep: its one model answers to every name."""

    busy = False

    def __init__(self, invocation: Invocation[ServerSettings]) -> None:
        """Raises UsageError."""
        settings = invocation.settings
        self.single = not serves_several(invocation)
        self.entries: list[Entry] = []
        self.models: list[Model] = []
        self.loader = Loader(settings.models_max, self._announce)
        self.failure: str | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._invocation = invocation
        self._reloading = asyncio.Lock()
        self._stopping = False
        self._announced: dict[str, str] = {}
        self._listeners: set[Events] = set()
        self._on_disk, self._sections = ({}, {}) if self.single else (discover(settings), read_sections(settings))
        self._next_look = 0.0
        alone = [Entry("model", "preset", settings, PresetOnly())]
        self._adopt(alone if self.single else catalog_of(invocation, self._on_disk, self._sections))

    @property
    def serving(self) -> str | None:
        if self.single:
            return self.models[0].card.get("id")
        count = sum(not entry.fault for entry in self.entries)
        return f"{count} model{'s' * (count != 1)}"

    def start(self) -> None:
        self.loader.start()
        for model in self.models:
            if self.single or any(entry.preset.load_on_startup for entry in model.entries):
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

    async def find(self, name: str | None, *, or_default: bool = True) -> Entry:
        if self.single:
            return self.entries[0]
        entry = look_up(name, self.entries) if name else None
        if name and not (entry and not entry.fault and self.model_of(entry).running):
            await self.look_again(at_once=not entry)
            entry = look_up(name, self.entries)
        entry = entry or next((each for each in self.entries if each.preset.default and or_default), None)
        if entry and not entry.fault:
            return entry
        if not name:
            message = "This server has several models: name one in `model`. GET /v1/models lists them."
            raise RequestError(message, param="model", code="model_required")
        problem = f"cannot be served: {entry.fault}" if entry else "is not found. GET /v1/models lists the models"
        code = "model_unusable" if entry else "model_not_found"
        raise RequestError(f"The model {name[:200]!r} {problem}.", param="model", code=code)

    def model_of(self, entry: Entry) -> Model:
        return next(model for model in self.models if any(entry.name == each.name for each in model.entries))

    def by_affinity(self, key: str) -> Entry:
        for entry in self.entries:
            if self.single or (affinity(entry.name) == key and not entry.fault):
                return entry
        raise RequestError("No model of this server has made a response with this id.", status=404, code="not_found")

    async def look_again(self, *, at_once: bool = False) -> None:
        """Take in pulls and removals. The presets stay as they were read, since their file may be half edited."""
        if not self.single and (at_once or time.monotonic() >= self._next_look):
            with suppress(RequestError):
                await self.reload(presets=False)

    async def reload(self, *, presets: bool = True) -> None:
        """A model whose settings have changed is unloaded. After a mistake, all stays as it was."""
        settings = self._invocation.settings
        async with self._reloading:
            try:
                began = time.monotonic()
                on_disk = await asyncio.to_thread(discover, settings)
                self._next_look = began + (time.monotonic() - began) / _SHARE_OF_LOOKING
                if on_disk == self._on_disk and not presets:
                    return
                sections = await asyncio.to_thread(read_sections, settings) if presets else self._sections
                entries = await asyncio.to_thread(catalog_of, self._invocation, on_disk, sections)
            except UsageError as error:
                raise RequestError(f"The models were not reloaded: {error}.", code="invalid_preset") from None
            self._on_disk, self._sections = on_disk, sections
            self._adopt(entries)
        self._publish({"model": "*", "event": "models_reload"})

    def _adopt(self, entries: list[Entry]) -> None:
        groups: list[list[Entry]] = []
        for entry in (entry for entry in entries if not entry.fault):
            if not (group := next((each for each in groups if each[0].load_settings == entry.load_settings), None)):
                groups.append(group := [])
            group.append(entry)
        earlier, self.entries, self.models = {model.name: model for model in self.models}, entries, []
        for group in groups:
            model = earlier.pop(group[0].name, None) or Model(group)
            if [each.settings for each in model.entries] != [each.settings for each in group]:
                model.card, model.scales = {}, {}
                self.loader.unload(model)
            model.entries = group
            self.models.append(model)
        for name, model in earlier.items():
            self.loader.unload(model, RequestError(f"The model {name} has been removed.", code="model_not_found"))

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
        for entry in model.entries:
            self._publish({"model": entry.name, "event": "model_status", "data": {"status": model.status, **failure}})
        if self.single and not self._stopping and (model.loads, model.status) in ((0, "unloaded"), (1, "loaded")):
            self.failure = None if model.loads else "The model could not be loaded."
            self.on_change()
