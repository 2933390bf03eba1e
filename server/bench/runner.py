"""Runs a schedule: each trial on every side in turn, so that a machine's changing load falls on all sides alike."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count

from server.bench.client import Endpoint, connect
from server.bench.errors import BenchError
from server.bench.launch import Launched, Launcher, launch
from server.bench.machine import available_memory
from server.bench.results import PREFIX, Measurement, Reply, TrialResult
from server.bench.schedule import Stage, Trial
from server.bench.sides import RunningSide, Side, StartedSide
from server.bench.workloads import Case, Depth, Turn, request_body
from server.settings.cache import CacheSettings

# Touches the weights, and whatever a server sets up on its first schema. Like no real input.
_WARM_UP = Case(
    "warm-up", "warm-up", (Turn("Count from one to thirty in words.", 24), Turn("Change a to b in x.txt.", 8, True))
)
# Forerun begins to copy its cache only after a pause, so a server is at rest only once it has been quiet for longer.
_QUIET_SECONDS = CacheSettings.model_fields["cache_write_delay"].default + 0.5
_SETTLE_SECONDS = 0.1
_SETTLE_TRIES = 1200
_QUIET_CORES = 0.15


@dataclass(frozen=True)
class Setup:
    sides: Sequence[Side]
    launcher: Launcher | None = None
    # For the servers that are started. None gives each stage what it needs.
    context: int | None = None
    # The most of them that run together. None is as many as fit in memory.
    at_once: int | None = None
    api_key: str = ""
    model_name: str = ""


@dataclass(frozen=True)
class Observer:
    doing: Callable[[str], None]
    # A trial, and the sides that have just run it. It comes again with each further shift.
    measured: Callable[[TrialResult, Sequence[str]], None]


@dataclass(frozen=True)
class _Contender:
    name: str
    endpoint: Endpoint
    server: Launched | None


def trials_of(stage: Stage) -> list[Trial]:
    """A deep stage opens by having each client read the shared prefix, which no later trial then pays for."""
    if stage.depth == "shallow":
        return list(stage.trials)
    readers = (Case(PREFIX, f"reader-{n}", (Turn(f"Say the number {n}.", 2),)) for n in range(1, stage.clients + 1))
    return [Trial(PREFIX, tuple(readers)), *stage.trials]


def context_for(stage: Stage, slots: int = 1) -> int:
    """No more than the stage needs, because several servers are in memory at once."""
    # A token of JSON or code is seldom under three characters.
    recorded = (len(turn.prompt) // 3 + turn.max_tokens for turn in _turns(stage) if turn.recorded)
    return max(
        4096, slots * max(recorded, default=0), max(stage.clients, slots) * (3072 if stage.depth == "deep" else 1024)
    )


def _turns(stage: Stage) -> list[Turn]:
    return [turn for trial in stage.trials for case in trial.cases for turn in case.turns]


def has_room_for_another(servers: int, memory_before: int, memory_now: int) -> bool:
    """A server's prompt cache grows to about the size that the server had at its start."""
    each = (memory_before - memory_now) / servers
    return 2 * each * (servers + 1) <= memory_before


async def run_schedule(schedule: Sequence[Stage], setup: Setup, observer: Observer) -> None:
    turns = count()
    for stage in schedule:
        trials = [(trial, _unmeasured(trial, stage)) for trial in trials_of(stage)]
        waiting, shift = list(setup.sides), 0
        while waiting:
            async with AsyncExitStack() as stack:
                contenders = await _start_shift(stack, waiting, setup, stage, observer)
                for trial, result in trials:
                    first = next(turns) % len(contenders)
                    for contender in contenders[first:] + contenders[:first]:
                        observer.doing(f"{stage.depth} {trial.category} on {contender.name}")
                        await _measure(trial, result, contender, contenders, shift)
                    observer.measured(result, [contender.name for contender in contenders])
            waiting, shift = waiting[len(contenders) :], shift + 1


def _unmeasured(trial: Trial, stage: Stage) -> TrialResult:
    names = [case.name for case in trial.cases]
    return TrialResult(category=trial.category, depth=stage.depth, clients=stage.clients, inputs=names)


async def _start_shift(
    stack: AsyncExitStack, sides: Sequence[Side], setup: Setup, stage: Stage, observer: Observer
) -> list[_Contender]:
    """As many of the first sides as fit in memory together."""
    contenders: list[_Contender] = []
    memory_before = available_memory()
    for side in sides:
        if isinstance(side, StartedSide) and (servers := sum(each.server is not None for each in contenders)):
            fits = has_room_for_another(servers, memory_before, available_memory())
            if not (servers < setup.at_once if setup.at_once else fits):
                break
        observer.doing(f"warming up {side.name}")
        contenders.append(await stack.enter_async_context(_ready(side, setup, stage)))
    return contenders


@asynccontextmanager
async def _ready(side: Side, setup: Setup, stage: Stage) -> AsyncIterator[_Contender]:
    async with AsyncExitStack() as stack:
        try:
            if isinstance(side, RunningSide):
                server, connection = None, connect(side.url, setup.api_key, setup.model_name)
            else:
                assert setup.launcher is not None
                context = setup.context or context_for(stage, side.slots)
                server = await stack.enter_async_context(launch(setup.launcher, side, context))
                connection = connect(server.url)
            endpoint = await stack.enter_async_context(connection)
            # A server that refuses schemas can still run the other categories.
            edits = any(turn.edit for turn in _turns(stage))
            await _converse(endpoint, _WARM_UP if edits else Case("", "", _WARM_UP.turns[:1]), "shallow")
        except BenchError as error:
            raise BenchError(f"{side.name}: {error}") from None
        yield _Contender(side.name, endpoint, server)


async def _measure(
    trial: Trial, result: TrialResult, contender: _Contender, contenders: Sequence[_Contender], shift: int
) -> None:
    await _settle(contenders)
    idle = [other for other in contenders if other is not contender]
    idle_before = _cpu_seconds(idle)
    start = time.perf_counter()
    # Every client runs to its end, even if another fails: it would otherwise go on into the next side's time.
    outcomes = await asyncio.gather(
        *(_converse(contender.endpoint, case, result.depth) for case in trial.cases), return_exceptions=True
    )
    seconds = time.perf_counter() - start
    replies: list[Reply] = []
    for outcome in outcomes:
        if isinstance(outcome, BenchError):
            result.errors[contender.name] = str(outcome)
            return
        if isinstance(outcome, BaseException):
            raise outcome
        replies += outcome
    idle_cores = (_cpu_seconds(idle) - idle_before) / seconds
    result.sides[contender.name] = Measurement(replies=replies, seconds=seconds, idle_cores=idle_cores, shift=shift)


async def _converse(endpoint: Endpoint, case: Case, depth: Depth) -> list[Reply]:
    replies: list[Reply] = []
    for _ in case.turns:
        replies.append(await endpoint.ask(request_body(case, depth, [reply.text for reply in replies])))
    return replies


async def _settle(contenders: Sequence[_Contender]) -> None:
    """Waits for work that outlasts a reply, such as saving a cache, so that it slows no other side."""
    if not any(contender.server for contender in contenders):
        return
    busy_at = time.monotonic()
    for _ in range(_SETTLE_TRIES):
        before = _cpu_seconds(contenders)
        await asyncio.sleep(_SETTLE_SECONDS)
        if _cpu_seconds(contenders) - before >= _QUIET_CORES * _SETTLE_SECONDS:
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at > _QUIET_SECONDS:
            return


def _cpu_seconds(contenders: Sequence[_Contender]) -> float:
    total = 0.0
    for contender in contenders:
        try:
            total += contender.server.cpu_seconds() if contender.server else 0.0
        except BenchError as error:
            raise BenchError(f"{contender.name}: {error}") from None
    return total
