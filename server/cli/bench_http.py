"""`forerun bench http`: time OpenAI-compatible servers side by side."""

import argparse
import asyncio
import json
import os
import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from server.args.values import at_least, list_of, one_of, user_path
from server.bench import sides as known
from server.bench.launch import Launcher
from server.bench.results import Results, TrialResult, write_whole
from server.bench.runner import Observer, Setup, run_schedule, trials_of
from server.bench.schedule import Decks, Stage, Trial, make_schedule
from server.bench.summary import document
from server.bench.tables import plain_console, trial_line
from server.bench.workloads import AGENT, BUILT_IN, CATEGORIES, DEPTHS, load_cases, load_recorded
from server.cli.bench_results import add_output_arguments, show
from server.errors import UsageError
from server.models import DEFAULT_MODEL, SourceSettings, pull
from server.models.drafters import UNIVERSAL
from server.models.resolve import local_model, pull_with_drafter


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="forerun bench http",
        description="Time OpenAI-compatible servers side by side. Speed-ups are the first side's over each other's.",
        epilog="presets:\n" + "\n".join(f"  {name:<16}{flags}" for name, flags in known.PRESETS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("servers that are running").add_argument
    add("urls", nargs="*", metavar="[NAME=]URL", help="restart them before each run: they remember earlier replies")
    add("--api-key", default="", metavar="KEY", help="sent to each URL (default: the first of LLAMA_API_KEY)")
    add("--model-name", default="", metavar="NAME", help="the requests' `model` (default: the first that is listed)")

    add = parser.add_argument_group("servers to start").add_argument
    add("--llama-server", metavar="PATH", help=f"the binary. Alone, it implies --side {','.join(known.DEFAULT_SIDES)}")
    add("--ik-server", metavar="PATH", help=f"ik_llama.cpp's. Alone, it implies {','.join(known.DEFAULT_IK_SIDES)}")
    add("--side", action="append", default=[], help="presets with commas between, or 'NAME=PRESET FLAGS'; repeatable")
    add("--flags", default="", help="flags for every side, such as '-t 8 -ngl 99'")
    add("-m", "--model", type=user_path, metavar="GGUF")
    add("-hf", "--hf-repo", default=DEFAULT_MODEL, metavar="OWNER/REPO:QUANT", help="default: %(default)s")
    add("-md", "--draft-model", type=user_path, metavar="GGUF", help=f"for {known.DRAFT} in a side's flags")
    add("-c", "--ctx-size", type=at_least(1), metavar="N", help="default: what the built-in inputs need")
    add("--at-once", type=at_least(1), metavar="N", help="the most servers in memory (default: as many as fit in RAM)")

    add = parser.add_argument_group("work").add_argument
    add("--categories", type=list_of(one_of(CATEGORIES)), metavar="LIST", help=f"default: {','.join(CATEGORIES)}")
    add("--depths", type=list_of(one_of(DEPTHS)), default=",".join(DEPTHS), metavar="LIST", help="default: %(default)s")
    add("--clients", type=list_of(at_least(1)), default="1,4", metavar="LIST", help="default: %(default)s")
    add("--repeats", type=at_least(1), default=2, metavar="N", help="inputs for each kind of work (default: 2)")
    add("--inputs", type=list_of(str), metavar="LIST", help="only the inputs with these names")
    add("--requests", type=user_path, nargs="+", metavar="FILE", help="send a harness's recorded chat requests instead")
    add("--workloads", type=user_path, default=BUILT_IN, metavar="FOLDER", help="your own CATEGORY.toml files")

    parser.add_argument("-o", "--output", type=user_path, metavar="FILE", help="save JSON, after every trial")
    add_output_arguments(parser)
    return parser


def main(argv: list[str]) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    sides = _sides(arguments)
    started = [side for side in sides if isinstance(side, known.StartedSide)]
    restartable = len(started) == len(sides)
    if arguments.requests:
        schedule = [Stage("shallow", 1, (Trial(AGENT, (load_recorded(path),)),)) for path in arguments.requests]
    else:
        schedule = make_schedule(
            _decks(arguments), arguments.depths, arguments.clients, arguments.repeats, can_restart=restartable
        )
    launcher = _launcher(started, arguments) if started else None
    setup = Setup(sides, launcher, arguments.ctx_size, arguments.at_once, _api_key(arguments), arguments.model_name)
    results = Results(
        model=launcher.model.stem if launcher else arguments.model_name,
        sides={side.name: side.definition for side in sides},
    )
    try:
        finished = asyncio.run(_measure(schedule, setup, results, arguments.output))
    except BaseException:
        # Minutes of measurements outlast a server's crash or Ctrl-C, but do not replace a whole run's chart.
        if results.trials:
            show(results, argparse.Namespace(json=arguments.json, chart=None))
        raise
    if not finished:
        return 128 + signal.SIGTERM
    show(results, arguments)
    return int(any(trial.errors for trial in results.trials))


async def _measure(schedule: Sequence[Stage], setup: Setup, results: Results, output: Path | None) -> bool:
    """False if SIGTERM cut it short. Unwinding then ends the servers that were started."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # No refresh thread: it would take time from the servers.
    progress = Progress(*columns, console=plain_console(stderr=True), auto_refresh=False, transient=True)
    task = progress.add_task("", total=len(setup.sides) * sum(len(trials_of(stage)) for stage in schedule))

    def measured(trial: TrialResult, sides: Sequence[str]) -> None:
        if not any(trial is earlier for earlier in results.trials):
            results.trials.append(trial)
        progress.console.print(trial_line(trial, sides), soft_wrap=True)
        progress.advance(task, len(sides))
        if output:
            write_whole(output, json.dumps(document(results), indent=1) + "\n")

    observer = Observer(lambda doing: progress.update(task, description=doing, refresh=True), measured)
    with progress:
        running = asyncio.create_task(run_schedule(schedule, setup, observer))
        with suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        await asyncio.wait([running])
    if not running.cancelled():
        running.result()
    return not running.cancelled()


def _sides(arguments: argparse.Namespace) -> list[known.Side]:
    started = [side for text in arguments.side or _implied_sides(arguments) for side in known.parse_sides(text)]
    if not arguments.side and _draft_model(arguments) is None:
        started = [side for side in started if known.DRAFT not in side.flags]
    shared = known.split_flags(arguments.flags)
    sides: list[known.Side] = [known.parse_url(url) for url in arguments.urls]
    sides += [replace(side, flags=(*shared, *side.flags)) for side in started]
    if not sides:
        raise UsageError("give a server's URL, or --llama-server PATH, or --side (see forerun bench http --help)")
    names = [side.name for side in sides]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two sides are named {twice[0]}; name one with NAME=...")
    return sides


def _implied_sides(arguments: argparse.Namespace) -> list[str]:
    """Beside running servers, each binary at its defaults. Without them, Forerun and each binary's usual presets."""
    if arguments.urls:
        return [known.LLAMA_SERVER] * bool(arguments.llama_server) + ["ik"] * bool(arguments.ik_server)
    ik_sides = known.DEFAULT_IK_SIDES if arguments.ik_server else ()
    return [*(known.DEFAULT_SIDES if arguments.llama_server else [known.FORERUN] * bool(ik_sides)), *ik_sides]


def _binary(program: str, given: str | None) -> Path:
    if not given:
        raise UsageError(f"these sides need --{program} PATH")
    if not (binary := shutil.which(user_path(given).absolute()) or shutil.which(given)):
        raise UsageError(f"--{program}: {given} is not a program")
    return Path(binary)


def _draft_model(arguments: argparse.Namespace) -> Path | str | None:
    """The default one shares a vocabulary with the default model only."""
    is_default_target = not arguments.model and arguments.hf_repo == DEFAULT_MODEL
    return arguments.draft_model or (str(UNIVERSAL.name) if is_default_target else None)


def _launcher(sides: Sequence[known.StartedSide], arguments: argparse.Namespace) -> Launcher:
    given = {known.LLAMA_SERVER: arguments.llama_server, known.IK_SERVER: arguments.ik_server}
    programs = {side.program: _binary(side.program, given[side.program]) for side in sides if side.program in given}
    draft = None
    if any(known.DRAFT in side.flags for side in sides):
        if (source := _draft_model(arguments)) is None:
            raise UsageError("these sides need a draft model for this model: give -md GGUF")
        draft = local_model(source) if isinstance(source, Path) else pull(source)
    model = local_model(arguments.model) if arguments.model else pull_with_drafter(arguments.hf_repo, SourceSettings())
    return Launcher(model, programs, draft)


def _decks(arguments: argparse.Namespace) -> Decks:
    folder = arguments.workloads
    categories = arguments.categories or [name for name in CATEGORIES if (folder / f"{name}.toml").exists()]
    if not categories:
        raise UsageError(f"{folder} has none of {', '.join(f'{name}.toml' for name in CATEGORIES)}")
    decks = {category: load_cases(category, folder) for category in categories}
    if not arguments.inputs:
        return decks
    names = [case.name for cases in decks.values() for case in cases]
    if unknown := [name for name in arguments.inputs if name not in names]:
        raise UsageError(f"no input is named {unknown[0]}; choose from {', '.join(names)}")
    chosen = {kind: [case for case in cases if case.name in arguments.inputs] for kind, cases in decks.items()}
    return {kind: cases for kind, cases in chosen.items() if cases}


def _api_key(arguments: argparse.Namespace) -> str:
    key: str = (arguments.api_key or os.environ.get("LLAMA_API_KEY", "").partition(",")[0]).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the API key holds a character that an HTTP header cannot")
    return key
