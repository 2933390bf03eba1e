"""A child's own code: `python -m server.router.child CHANNEL FOLDER`. It is a server that only its router can reach.

Over the channel it gets the settings of its presets, and answers each `MEASURE` with a `Need`. Anything else is the
word to load, and holds the stored responses that its predecessor left. When it has stopped, it sends its own, or as
text why it has failed.
"""

import logging
import os
import shutil
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import Scope

from server import logs
from server.api.exchange import AFFINITY, PRESET
from server.http.app import create_app
from server.http.heap import share_one_heap
from server.http.middleware import FrontMiddleware
from server.http.serving import HttpServer, exit_status
from server.http.sockets import listen
from server.models import ModelError, resolve_models
from server.router.calls import KEY_ID, PRESET_ID, REQUEST_ID, affinity
from server.router.memory import measure, planned_host_bytes
from server.router.process import MEASURE
from server.settings.server import ServerSettings
from speculative import SpeculativeError

logger = logging.getLogger("server.router.child")


class BehindRouter(FrontMiddleware):
    """The router has checked the origin and the key."""

    def _request_id(self, scope: Scope) -> str:
        return Headers(scope=scope)[REQUEST_ID]

    async def _check(self, scope: Scope) -> None:
        state = scope["app"].state
        scope["state"]["key_id"] = Headers(scope=scope)[KEY_ID]
        scope[PRESET] = Headers(scope=scope)[PRESET_ID]
        scope["state"]["routine"] = not scope["state"]["request_id"]
        if scope["path"].endswith("/responses"):
            scope[AFFINITY] = state.affinity
        await state.runtime.settled()


def main(channel: Connection, folder: Path) -> int:
    share_one_heap()
    threading.Thread(target=_end_with_router, args=(folder,), daemon=True).start()
    presets, common_slots = channel.recv()
    try:
        return _serve(channel, presets, common_slots)
    except (SpeculativeError, ModelError) as error:
        logger.critical("%s", error)
        channel.send(str(error))
        return 1


def _serve(channel: Connection, presets: dict[str, ServerSettings], common_slots: Path | None) -> int:
    (name, settings), *others = presets.items()
    logs.configure(settings, name)
    with listen([settings.host], 0) as sockets:
        resolved = resolve_models(settings)
        while (responses := channel.recv()) == MEASURE:
            channel.send(measure(resolved))
        channel.send(planned_host_bytes(resolved))
        for _, other in others:
            _adopt_cache(other.cache_dir, settings.cache_dir)
        app = create_app(settings, front=BehindRouter)
        # A redirect would name this socket.
        app.router.redirect_slashes = False
        app.state.affinity, app.state.common_slots = affinity(name), common_slots
        app.state.runtime.presets = {affinity(name): other for name, other in others}
        if responses is not None:
            app.state.responses = responses
        HttpServer(app).run(sockets)
    channel.send(app.state.runtime.failure or getattr(app.state, "responses", None))
    return exit_status(app.state.runtime)


def _adopt_cache(source: Path | None, folder: Path | None) -> None:
    """A preset has had a cache of its own if it once ran alone."""
    with suppress(OSError):
        for file in source.glob("*.forerun") if source else ():
            assert folder
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.rename(folder / file.name)


def _end_with_router(folder: Path) -> None:
    """Echoes the router's pulse. The system closes stdin when the router ends, by whatever cause."""
    with suppress(OSError):
        while pulse := os.read(sys.stdin.fileno(), 1):
            os.write(sys.stdin.fileno(), pulse)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        sys.exit(main(Connection(int(sys.argv[1])), Path(sys.argv[2])))
    _end_with_router(Path(sys.argv[2]))
