"""What drafting itself costs: `python -m tests.slow.timing.replay_cost [--model GGUF] [--share]`."""

import argparse
import random
import sys
import sysconfig
import time
from pathlib import Path
from statistics import mean, quantiles

from server.args.arguments import parse
from server.bench.replay import ReplaySettings
from server.bench.traces.chatml import spelt_turns
from server.bench.traces.runs import Turn
from server.bench.workloads import load_cases, request_body
from server.models import resolve_model
from server.request import Conversation, Message
from speculative import DraftHints, Engine, SamplingParams, Sequence, Vocabulary, generate
from speculative.internal import Lookup, Spelling

_CONTEXTS = (25_000, 50_000, 100_000, 200_000)
_PASSAGE, _PASSAGES = 200, 20
_CHUNK_ROWS = 512


def _arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--share", action="store_true", help="run the model, and give the time outside its passes")


def main(argv: list[str]) -> int:
    prog, description = "python -m tests.slow.timing.replay_cost", "Time lookup's index and drafts on long contexts."
    settings, arguments = parse(ReplaySettings, argv, prog=prog, description=description, extend=_arguments)
    settings = settings.model_copy(update={"model": resolve_model(settings)})
    if arguments.share:
        _print_shares(settings)
    else:
        _print_lookup_costs(settings)
    return 0


def _print_lookup_costs(settings: ReplaySettings) -> None:
    vocabulary = Vocabulary.load(resolve_model(settings))
    needed = max(_CONTEXTS) + _PASSAGE * _PASSAGES
    texts = {"source code": _python_source(vocabulary, needed), "one token": vocabulary.tokenize("a")[-1:] * needed}
    print("text         context  index ms  longest stall ms   MiB  draft ms: mean  95%")
    for name, tokens in texts.items():
        for length in _CONTEXTS:
            lookup = Lookup(Spelling(vocabulary), settings.lookup_limits, most_bytes=1 << 40)
            sequence = Sequence(0, tokens[:length], prompt_length=length)
            indexing = []
            for call in [lookup.begin] + [lookup.read] * (length // _CHUNK_ROWS):
                started = time.thread_time()
                call(sequence)
                indexing.append(1e3 * (time.thread_time() - started))
            drafts = _time_drafts(lookup, sequence, _half_copied(tokens, length))
            lookup.end(sequence)
            index = f"{sum(indexing):>10.0f}{max(indexing):>18.1f}{lookup.library.nbytes / 2**20:>6.1f}"
            print(f"{name:<12}{length:>8}{index}{mean(drafts):>16.2f}{quantiles(drafts, n=20)[-1]:>5.2f}")


def _python_source(vocabulary: Vocabulary, count: int) -> list[int]:
    tokens: list[int] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if len(tokens) < count:
            tokens += vocabulary.tokenize(path.read_text(errors="replace"))
    return tokens


def _half_copied(tokens: list[int], length: int) -> list[int]:
    """A reply in which passages of the context alternate with new text."""
    chance = random.Random(0)
    starts = [chance.randrange(length) if number % 2 else length + number * _PASSAGE for number in range(_PASSAGES)]
    return [token for start in starts for token in tokens[start : start + _PASSAGE]]


def _time_drafts(lookup: Lookup, sequence: Sequence, reply: list[int]) -> list[float]:
    milliseconds = []
    while (written := len(sequence.tokens) - sequence.prompt_length) < len(reply):
        started = time.thread_time()
        guesses = lookup.propose(sequence, sys.maxsize)
        milliseconds.append(1e3 * (time.thread_time() - started))
        for token, guess in zip(reply[written:], [*guesses, None], strict=False):
            sequence.tokens.append(token)
            if guess is None or guess.token != token:
                break
    return milliseconds


def _print_shares(settings: ReplaySettings) -> None:
    """Sampling is counted too, so Python's own share is somewhat less."""
    with Engine.load(settings) as engine:
        for category in ("rewrite", "extract", "code", "story"):
            elapsed = in_passes = 0.0
            for case in load_cases(category):
                messages = tuple(Message(**each) for each in request_body(case, "shallow")["messages"])
                turn = Turn(Conversation(messages), Message("assistant"))
                [(prompt, _)] = spelt_turns([turn], engine.vocabulary, "json")
                hints = DraftHints(scope=f"{category}/{case.name}")
                pieces = generate(engine, prompt, SamplingParams(temperature=0), case.turns[0].max_tokens, hints)
                moments = [(time.perf_counter(), engine.totals.pass_seconds) for _ in pieces]
                elapsed += moments[-1][0] - moments[0][0]
                in_passes += moments[-1][1] - moments[0][1]
            print(f"{category:<8}{1 - in_passes / elapsed:.1%} of generation time is spent outside the model's passes")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
