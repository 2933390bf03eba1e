"""The life of the service inside an app: loading in the background, ready, failed or stopping."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from server.errors import RequestError
from server.models import ModelError, resolve_models
from server.service.embedding_service import EmbeddingService
from server.service.served import Served
from server.service.service import Service
from server.service.threads import shutting_down
from server.settings.server import ServerSettings
from speculative import Embedder, Engine, SpeculativeError

logger = logging.getLogger(__name__)


class Runtime:
    """Knows nothing of the process: whoever runs the app reads `failure`, or sets `on_change`, and acts on it."""

    def __init__(self, settings: ServerSettings, load_engine: Callable[[], Engine] | None) -> None:
        self.settings = settings
        self.service: Served | None = None
        # Set before the start: further names for the model, each with its own defaults for requests.
        self.presets: Mapping[str, ServerSettings] = {}
        self._for_preset: dict[str, Served] = {}
        # One line that says why the load failed or the worker died. The app cannot recover from either.
        self.failure: str | None = None
        # Called on the event loop when the service becomes ready, and when it fails.
        self.on_change: Callable[[], None] = lambda: None
        self._load_engine = load_engine
        self._settled = asyncio.Event()
        self._stopping = False
        self._loader = threading.Thread(target=self._load, name="forerun-load", daemon=True)

    @property
    def busy(self) -> bool:
        """Whether a thread is in work that cannot be interrupted: the load, or tokenising a huge text."""
        loading = self._loader.is_alive() and not self._settled.is_set()
        return loading or (self.service is not None and self.service.threads.busy)

    @property
    def serving(self) -> str | None:
        """What is served, for the log, once it is ready."""
        return self.service.model_name if self.service else None

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loader.start()

    async def settled(self) -> None:
        """Wait until the load has succeeded or failed."""
        await self._settled.wait()

    def require(self, preset: str = "") -> Served:
        """The service, or a 503 that says why there is none."""
        if self.failure is not None:
            raise RequestError("The server has failed. Its log has the cause.", status=503, code="server_failed")
        if self._stopping:
            raise shutting_down()
        if self.service is None:
            raise RequestError("Loading model", status=503, code="loading")
        return self._for_preset.get(preset, self.service)

    async def stop(self) -> None:
        """Refuse new requests, give open ones a bounded time, save the cache and free the model."""
        if not self._stopping:
            self._stopping = True
            if self.service is not None:
                await self.service.close(self.settings.shutdown_timeout)

    def _load(self) -> None:
        try:
            service = self._make_service()
            self._for_preset = {name: service.for_preset(settings) for name, settings in self.presets.items()}
        except (SpeculativeError, ModelError, RequestError, OSError) as error:
            self._tell(self._fail, str(error))
        except Exception as error:
            logger.exception("Unexpected error while loading")
            self._tell(self._fail, f"The model could not be loaded: {error!r}")
        else:
            self._tell(self._ready, service)

    def _make_service(self) -> Served:
        if self._load_engine is None:
            settings = resolve_models(self.settings)
            if Embedder.is_only_use(settings):
                return EmbeddingService(self.settings, Embedder.load(settings), str(settings.model))
            engine = Engine.load(settings)
        else:
            settings, engine = self.settings, self._load_engine()
        try:
            service = Service(self.settings, engine, str(settings.model or ""), self._loop, self._died)
            if settings.embeddings:
                service.embed_with(Embedder.load(settings, beside=engine))
            service.slots.start()
        except BaseException:
            engine.close()
            raise
        return service

    def _died(self, error: BaseException) -> None:
        cause = error if isinstance(error, SpeculativeError) else repr(error)
        self._tell(self._fail, f"The worker thread died: {cause}")

    def _tell(self, callback: Callable[..., None], argument: object) -> None:
        # The loop is closed if the server was stopped during the load.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, argument)

    def _ready(self, service: Served) -> None:
        if self._stopping:
            # The loop may not live to await anything.
            service.discard()
        else:
            self.service = service
        self._settled.set()
        self.on_change()

    def _fail(self, reason: str) -> None:
        self.failure = " ".join(reason.split())
        self._settled.set()
        self.on_change()
