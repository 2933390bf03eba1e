"""Runs native work whose cost no rule can foresee in a process of its own, with limits on its time and memory.

Such a program calls `answer`. It reads a question a line, and answers each with a line, until its input closes.
"""

import atexit
import json
import resource
import signal
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from server.errors import RequestError

MOST_BYTES = 512 << 20
# A process that has worked for longer may hold much memory, so it is not kept.
_BRIEF_SECONDS = 1.0

_Process = subprocess.Popen[bytes]
_idle: defaultdict[Path, deque[_Process]] = defaultdict(deque)


class OverrunError(Exception):
    """The work took too much time or memory, or crashed."""


def ask(program: Path, cpu_seconds: float, *arguments: Any) -> Any:
    """From any thread. A process starts when none is idle. Raises OverrunError."""
    process, line = _process(program), b""
    assert process.stdin and process.stdout
    began = time.monotonic()
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps([cpu_seconds, *arguments]).encode() + b"\n")
        process.stdin.flush()
        line = process.stdout.readline()
    if not line.endswith(b"\n"):
        _end(process)
        raise OverrunError
    if time.monotonic() - began < _BRIEF_SECONDS:
        _idle[program].append(process)
    else:
        _end(process)
    return json.loads(line)


@atexit.register
def end_idle() -> None:
    """With them goes all that they remember."""
    for processes in list(_idle.values()):
        with suppress(IndexError):
            while True:
                _end(processes.pop())


def answer(work: Callable[..., Any]) -> None:
    # A terminal interrupts the whole process group. This one ends when the server closes its input.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MOST_BYTES)):
        # macOS refuses a limit on memory, and so does any system on which a lower one is set.
        with suppress(ValueError):
            resource.setrlimit(limit, (most, most))
    print(flush=True)
    for line in sys.stdin:
        cpu_seconds, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        result = work(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


def _process(program: Path) -> _Process:
    with suppress(IndexError):
        while (process := _idle[program].pop()).poll() is not None:
            _end(process)
        return process
    command = sys.executable, "-P", program
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    if not (process.stdout and process.stdout.readline()):
        _end(process)
        problem = f"The server's helper {program.name} did not start. Install Forerun again."
        raise RequestError(problem, status=500, code="internal_error")
    return process


def _end(process: _Process) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
