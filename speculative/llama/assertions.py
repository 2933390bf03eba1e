"""Survives the assertions with which llama.cpp meets a file whose metadata makes no sense."""

import ctypes
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from speculative.errors import LoadError
from speculative.llama.ggml import Pointer, bind

Result = TypeVar("Result")

_AbortCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_set_abort_callback = bind("ggml_set_abort_callback", Pointer, Pointer)
_SOURCE_LINE = re.compile(r"^.*?:\d+: ")
_OMP_PAUSE_SOFT = 1
# The process has one callback.
_one_at_a_time = threading.Lock()


class _Loader(threading.Thread):
    """One serves every load, since each new thread may take a heap of its own."""

    def __init__(self) -> None:
        super().__init__(name="model-loader", daemon=True)
        self.calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.stuck = False
        self.start()

    def run(self) -> None:
        while True:
            self.calls.get()()
            # Packing for AMX leaves this thread an OpenMP team, and with more threads than cores, passes slow down.
            with suppress(AttributeError):
                bind("omp_pause_resource_all", ctypes.c_int, ctypes.c_int)(_OMP_PAUSE_SOFT)


def surviving(load: Callable[[], Result], failure: str) -> Result:
    """Run a call that loads something, and computes nothing. If it asserts, raises LoadError with these words first.

    ggml aborts the process once its callback returns. So the call runs on another thread, which after a failed
    assertion sleeps for ever in the callback, with all that it has allocated.
    """
    outcome: Future[Result] = Future()

    def call() -> None:
        try:
            outcome.set_result(load())
        except BaseException as error:
            outcome.set_exception(error)

    def on_abort(message: bytes) -> None:
        text = message.decode(errors="replace")
        if threading.get_ident() != loader.ident:
            print(text, file=sys.stderr, flush=True)
            return
        loader.stuck, cause = True, " ".join(_SOURCE_LINE.sub("", text).split())
        outcome.set_exception(LoadError(f"{failure}: it is damaged, or llama.cpp cannot run it so ({cause})."))
        threading.Event().wait()

    callback = _AbortCallback(on_abort)
    with _one_at_a_time:
        ready = (each for each in threading.enumerate() if isinstance(each, _Loader) and not each.stuck)
        loader = next(ready, None) or _Loader()
        previous = _set_abort_callback(callback)
        loader.calls.put(call)
        try:
            wait([outcome])
        finally:
            # Even after Ctrl-C: a process that exits under a running load can crash.
            wait([outcome])
            _set_abort_callback(previous)
    return outcome.result()
