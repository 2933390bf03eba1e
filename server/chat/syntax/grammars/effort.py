"""Bounds the work of making one grammar.

A short grammar can take llguidance minutes and gigabytes, within all its own limits, and it cannot be interrupted. So
each is first compiled on trial, in a process that can end.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from server import confined
from server.abandoning import stop_if_abandoned
from speculative.internal import GrammarError

_TRIAL_COMPILER = Path(__file__).with_name("trial_compiler.py")
_SECONDS_FOR_A_PART = 1.0

_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def stop_if_late() -> None:
    stop_if_abandoned()
    if time.monotonic() > _deadline.get():
        raise GrammarError("it took too long to compile (see --max-grammar-seconds)")


def is_workable(lark: str) -> bool:
    """Whether a part of a grammar compiles quickly, and can take its first steps."""
    stop_if_late()
    with suppress(confined.OverrunError):
        return bool(confined.ask(_TRIAL_COMPILER, _SECONDS_FOR_A_PART, lark))
    return False


def check_cost(lark: str, seconds: float) -> None:
    """Any other fault of the grammar is left for its real compile to name."""
    stop_if_late()
    try:
        confined.ask(_TRIAL_COMPILER, seconds, lark)
    except confined.OverrunError:
        most = f"{confined.MOST_BYTES >> 20} MiB"
        raise GrammarError(f"it takes over {most}, or too long, to compile (see --max-grammar-seconds)") from None
