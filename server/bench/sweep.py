"""Prompt and generation speed at each depth of context, with and without drafts, straight through the engine."""

import time
from collections.abc import Iterator
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import median

from server.bench.errors import BenchError
from speculative import DraftHints, Engine, SamplingDecoder, SamplingParams, Sequence, Work


@dataclass(frozen=True)
class Task:
    """A prompt that is made deeper by putting filler between its `head` and its `tail`."""

    head: Tokens[int]
    filler: Tokens[int]
    tail: Tokens[int]
    reply_tokens: int

    def context(self, depth: int) -> list[int]:
        """At least `depth` tokens. A deeper one starts with each shallower one, so no filler is read twice."""
        return [*self.head, *islice(cycle(self.filler), max(0, depth - len(self.head)))]

    def room(self, depth: int) -> int:
        return max(depth, len(self.head)) + len(self.tail) + self.reply_tokens


@dataclass(frozen=True)
class Speeds:
    """Speeds are medians over the repeats, and counts are sums."""

    prompt_per_second: float
    generated_per_second: float
    drafted: int
    accepted: int
    replayed: int


@dataclass(frozen=True)
class Point:
    depth: int
    prompt_tokens: int
    reply_tokens: int
    plain: Speeds
    drafts: Speeds
    same_text: bool
    speedup: float


@dataclass(frozen=True)
class _Run:
    speeds: Speeds
    reply: tuple[int, ...]


def sweep(engine: Engine, task: Task, depths: Tokens[int], repeats: int, sampling: SamplingParams) -> Iterator[Point]:
    if task.room(max(depths)) > engine.traits.n_ctx_seq:
        raise BenchError(
            f"depth {max(depths)} needs a context of {task.room(max(depths))} tokens, and this one holds "
            f"{engine.traits.n_ctx_seq}: raise -c, or lower --depths or -n"
        )
    # Replies of one length and one text, so that every run does the same work.
    sampling = replace(sampling, ignore_eos=True, seed=sampling.seed or 0)
    sequence = engine.open()
    try:
        warm_up = Task((), task.filler, task.filler[:16], min(4, task.reply_tokens))
        _run(engine, sequence, warm_up, 0, sampling, DraftHints(enabled=False))
        for depth in sorted(depths):
            runs: dict[bool, list[_Run]] = {False: [], True: []}
            for repeat in range(repeats):
                for drafting in (False, True) if repeat % 2 else (True, False):
                    # In a scope of its own, or it would draft from an earlier run's reply.
                    hints = DraftHints(scope=f"sweep {depth} {repeat} {drafting}", enabled=drafting)
                    runs[drafting].append(_run(engine, sequence, task, depth, sampling, hints))
            plain, drafts = _typical(runs[False]), _typical(runs[True])
            same_text = len({run.reply for run in runs[False] + runs[True]}) == 1
            speedup = drafts.generated_per_second / plain.generated_per_second
            yield Point(depth, len(task.tail), len(runs[False][0].reply), plain, drafts, same_text, speedup)
    finally:
        engine.release(sequence)


def _run(
    engine: Engine, sequence: Sequence, task: Task, depth: int, sampling: SamplingParams, hints: DraftHints
) -> _Run:
    context = task.context(depth)
    prompt = [*context, *task.tail]
    _hold(engine, sequence, context)

    decoder = SamplingDecoder(engine.vocabulary, sampling, prompt, task.reply_tokens)
    replayed = engine.totals.replayed
    started = time.perf_counter()
    reused = engine.begin(sequence, prompt, decoder, hints)
    while not sequence.generating and sequence.decoder is not None:
        # No row is spare for a draft, whose time would be charged to the prompt.
        _step(engine, sequence, sequence.backlog)
    first_token = time.perf_counter()
    while sequence.decoder is not None:
        _step(engine, sequence, engine.traits.n_batch)
    ended = time.perf_counter()

    reply = tuple(sequence.tokens[len(prompt) :])
    speeds = Speeds(
        prompt_per_second=(len(prompt) - reused) / (first_token - started),
        generated_per_second=(len(reply) - 1) / (ended - first_token),
        drafted=sequence.counts.drafted.total(),
        accepted=sequence.counts.accepted.total(),
        replayed=engine.totals.replayed - replayed,
    )
    return _Run(speeds, reply)


def _hold(engine: Engine, sequence: Sequence, context: list[int]) -> None:
    """Leave just the context in memory, in a state that a later run can come back to."""
    # A further token, never evaluated, keeps the prompt from ending.
    prompt = [*context, 0]
    decoder = SamplingDecoder(engine.vocabulary, engine.sampling, prompt, 1)
    engine.begin(sequence, prompt, decoder, DraftHints(enabled=False))
    while sequence.evaluated < len(context):
        _step(engine, sequence, len(context) - sequence.evaluated)
    engine.checkpoint(sequence)


def _step(engine: Engine, sequence: Sequence, rows: int) -> None:
    (outcome,) = engine.step([Work(sequence, min(rows, engine.traits.n_batch))])
    if outcome.error:
        raise outcome.error
    if outcome.starved:
        raise BenchError("the context is full: raise -c")


def _typical(runs: list[_Run]) -> Speeds:
    speeds = [run.speeds for run in runs]
    return Speeds(
        prompt_per_second=median(each.prompt_per_second for each in speeds),
        generated_per_second=median(each.generated_per_second for each in speeds),
        drafted=sum(each.drafted for each in speeds),
        accepted=sum(each.accepted for each in speeds),
        replayed=sum(each.replayed for each in speeds),
    )
