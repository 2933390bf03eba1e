"""A child as the router sees it: a process, its socket in a private folder, and a channel for their own talk."""

import asyncio
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from server.api.responses.store import ResponseStore
from server.router.calls import ChildGoneError, ask
from server.router.catalog import Entry
from server.router.memory import HOST, Need
from server.slots.manager import SAVE_SECONDS

logger = logging.getLogger(__name__)

MEASURE = "measure"
SCALES_PATH = "/lora-adapters"
_EXIT_SECONDS = 10.0
# A child echoes each byte on its stdin. Missed echoes are counted, not timed, so a machine that slept kills no child.
PULSE_SECONDS, MISSED_PULSES = 1.0, 30
_BEHIND_THE_ROUTER = {
    "api_key": (),
    "api_key_file": None,
    "ssl_cert_file": None,
    "ssl_key_file": None,
    "api_prefix": "",
    "cors_origins": (),
}


class Child:
    """Only the event loop uses it."""

    def __init__(self, entries: list[Entry], responses: ResponseStore | None, on_exit: Callable[[], None]) -> None:
        """Raises OSError. `responses` are those that the model's last child left."""
        self.responses = responses
        # Its entry in its own `/v1/models`, once it has loaded.
        self.card: dict[str, Any] | None = None
        self.places = frozenset([HOST])
        self.host_bytes = 0
        self.stopping = False
        self.exit_code: int | None = None
        # Why it could not load, in its own words.
        self.cause = ""
        self.exited = asyncio.Event()
        self._entries, self._entry = entries, entries[0]
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._answers: asyncio.Queue[Any] = asyncio.Queue()
        self._deadline: asyncio.TimerHandle | None = None
        # Only this user can enter it.
        self._folder = tempfile.mkdtemp(prefix="forerun-")
        self.socket = f"{self._folder}/model.sock"
        self._channel, theirs = Pipe()
        self._sending = threading.Lock()
        self._pulse, stdin = socket.socketpair()
        self._pulse.setblocking(False)
        with theirs, stdin:
            try:
                self._process = _spawn(theirs.fileno(), stdin.fileno(), self._folder)
            except OSError:
                self._pulse.close()
                shutil.rmtree(self._folder)
                raise
        self.pid = self._process.pid
        threading.Thread(target=self._listen, name="child", daemon=True).start()
        self._watchdog = asyncio.create_task(self._kill_when_silent())

    async def introduce(self) -> None:
        changes = {**_BEHIND_THE_ROUTER, "host": self.socket}
        presets = {entry.name: entry.settings.model_copy(update=changes) for entry in self._entries}
        await self._send((presets, self._entry.common_slots))

    async def measure(self) -> Need:
        """Like `load`, it raises ChildGoneError once the process has ended."""
        need: Need = await self._exchange(MEASURE)
        self.places = need.devices | {HOST}
        return need

    async def load(self, scales: Mapping[str, bytes]) -> None:
        """`scales` has the last body with which each key set the scales of the model's adapters."""
        self.host_bytes = await self._exchange(self.responses)
        for key_id, body in list(scales.items()):
            await ask(self.socket, SCALES_PATH, body, key_id)
        listing = await ask(self.socket, "/v1/models")
        if listing is None or listing.status != 200 or self.stopping or self.exited.is_set():
            await self.exited.wait()
            raise ChildGoneError
        # A crash must not bring back what has been deleted since.
        self.responses = None
        self.card = json.loads(listing.body)["data"][0]

    def stop(self) -> None:
        """Open requests may finish, and the cache is saved."""
        if self.stopping or self.exited.is_set():
            return
        self.stopping = True
        self._process.terminate()
        patience = self._entry.preset.stop_timeout
        if patience is None:
            patience = self._entry.settings.shutdown_timeout + SAVE_SECONDS + _EXIT_SECONDS
        self._deadline = self._loop.call_later(patience, self._process.kill)

    async def _send(self, message: object) -> None:
        def send() -> None:
            # If it has gone, the wait for its answer says so.
            with suppress(OSError), self._sending:
                self._channel.send(message)

        await asyncio.to_thread(send)

    async def _exchange(self, message: object) -> Any:
        await self._send(message)
        if (answer := await self._answers.get()) is None:
            await self.exited.wait()
            raise ChildGoneError
        return answer

    async def _kill_when_silent(self) -> None:
        missed = 0
        while missed < MISSED_PULSES:
            await asyncio.sleep(PULSE_SECONDS)
            missed += 1
            with suppress(OSError):
                self._pulse.send(b".")
                missed = 0 if self._pulse.recv(MISSED_PULSES) else missed
        logger.error("The process of %s no longer answers, and is killed", self._entry.name)
        self._process.kill()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._loop.call_soon_threadsafe(self._heard, self._channel.recv())
        with self._sending:
            self._channel.close()
        self._loop.call_soon_threadsafe(self._ended, self._process.wait())

    def _heard(self, message: object) -> None:
        if isinstance(message, ResponseStore):
            self.responses = message
        elif isinstance(message, str):
            self.cause = message
        else:
            self._answers.put_nowait(message)

    def _ended(self, code: int) -> None:
        self.exit_code = code
        if self._deadline:
            self._deadline.cancel()
        self._watchdog.cancel()
        self._pulse.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._answers.put_nowait(None)
        self.exited.set()
        self._on_exit()


def _spawn(channel: int, stdin: int, folder: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        # It imports what this process does, and not a `server` in the working folder.
        [sys.executable, "-P", "-m", "server.router.child", str(channel), folder],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=stdin,
        pass_fds=[channel],
        # Ctrl-C would reach it twice, from the terminal and from the router, and a second signal skips the save.
        start_new_session=True,
    )
