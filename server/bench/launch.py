"""Starts a side's server on loopback, and ends it."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from server.bench.errors import BenchError
from server.bench.sides import DRAFT, FORERUN, StartedSide

_HOST = "127.0.0.1"
_START_SECONDS = 900


@dataclass(frozen=True)
class Launcher:
    model: Path
    # The binary of each program but our own.
    programs: Mapping[str, Path] = field(default_factory=dict)
    draft_model: Path | None = None

    def command(self, side: StartedSide, port: int, context: int) -> list[str]:
        ours = [sys.executable, "-m", "server.cli.main", "serve"]
        program = ours if side.program == FORERUN else [str(self.programs[side.program])]
        common = ["-m", str(self.model), "--host", _HOST, "--port", str(port), "-c", str(context)]
        # A side's own flags come last, so they win.
        return [*program, *common, *(str(self.draft_model) if flag == DRAFT else flag for flag in side.flags)]


@dataclass(frozen=True)
class Launched:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            lines = self.log.read_text(errors="replace").strip().splitlines()
            causes = [line for line in lines if "error" in line.lower()] or lines
            raise BenchError(f"the server ended with status {self.process.returncode}: {' '.join(causes[-3:])}")

    def cpu_seconds(self) -> float:
        self.check_alive()
        times = psutil.Process(self.process.pid).cpu_times()
        return float(times.user + times.system)


@asynccontextmanager
async def launch(launcher: Launcher, side: StartedSide, context: int) -> AsyncIterator[Launched]:
    with tempfile.TemporaryDirectory(prefix="forerun-bench-") as folder:
        port, log = _free_port(), Path(folder) / "log"
        # A side's settings are its flags alone, or "defaults" would be this user's.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        command = launcher.command(side, port, context)
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
            except OSError as error:
                raise BenchError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            server = Launched(f"http://{_HOST}:{port}", process, log)
            await _until_healthy(server)
            yield server
        finally:
            # It holds nothing worth saving, so there is no need to wait for a graceful stop.
            process.kill()
            process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


async def _until_healthy(server: Launched) -> None:
    deadline = time.monotonic() + _START_SECONDS
    async with httpx.AsyncClient(trust_env=False) as http:
        while time.monotonic() < deadline:
            server.check_alive()
            try:
                if (await http.get(f"{server.url}/health")).is_success:
                    return
            except httpx.TransportError:
                pass
            # Rarely enough not to disturb a server that is timing its own passes.
            await asyncio.sleep(0.25)
    raise BenchError(f"the server was not ready after {_START_SECONDS} seconds")
