"""`forerun sweep`: speed at each depth of context, with and without drafts."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from server.args.arguments import parse
from server.args.values import at_least, list_of, user_path
from server.bench.sweep import Point, sweep
from server.bench.tables import figure, new_table, plain_console
from server.cli.prompting import LocalSettings, load_engine
from server.cli.tasks import make_task, rewrite_prompt
from server.cli.terminal import read_prompt
from server.errors import UsageError

_DEPTHS = (0, 512, 1024, 2048, 4096)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default_depths = f"default: those of {','.join(map(str, _DEPTHS))} that fit"
    add("--depths", type=list_of(at_least(0)), metavar="LIST", help=f"tokens before the prompt; {default_depths}")
    add("-n", "--predict", type=at_least(2), default=96, metavar="N", help="tokens in each reply (default: 96)")
    add("-f", "--file", type=user_path, help="the prompt (default: a function to return with one name changed)")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("--repeats", type=at_least(1), default=1, metavar="N", help="report the median of so many runs")
    add("--json", action="store_true", help="print JSON in place of a table")


def main(argv: list[str]) -> int:
    description = "Measure prompt and generation speed at each depth of context, with and without drafts."
    settings, arguments = parse(
        LocalSettings, argv, prog="forerun sweep", description=description, extend=_add_arguments
    )
    prompt = read_prompt(arguments.file) if arguments.file else rewrite_prompt()
    if not prompt.strip():
        raise UsageError(f"the prompt in {arguments.file} is empty")
    progress = plain_console(stderr=True)
    with load_engine(settings) as engine:
        task = make_task(engine.vocabulary, None if arguments.raw else settings, prompt, arguments.predict)
        depths = arguments.depths or [d for d in _DEPTHS if not d or task.room(d) <= engine.traits.n_ctx_seq]
        greedy = "temperature" not in settings.model_fields_set
        sampling = replace(engine.sampling, temperature=0.0) if greedy else engine.sampling
        points = []
        for point in sweep(engine, task, depths, arguments.repeats, sampling):
            points.append(point)
            progress.print(f"measured depth {point.depth} ({len(points)} of {len(depths)})")
        if arguments.json:
            print(json.dumps({"engine": dict(engine.description), "points": list(map(asdict, points))}, indent=1))
        else:
            _print_table(points)
    return 0


def _print_table(points: Sequence[Point]) -> None:
    title = f"Tokens a second, on a prompt of {points[0].prompt_tokens} tokens and a reply of {points[0].reply_tokens}"
    speeds = ["prompt", "prompt,\ndrafts on", "generation", "generation,\ndrafts on"]
    table = new_table(title, [], ["depth", *speeds, "speed-up", "drafts\nkept", "text"])
    for point in points:
        plain, drafts = point.plain, point.drafts
        table.add_row(
            str(point.depth),
            *(f"{each.prompt_per_second:.1f}" for each in (plain, drafts)),
            *(f"{each.generated_per_second:.1f}" for each in (plain, drafts)),
            f"{point.speedup:.2f}",
            figure(drafts.accepted / drafts.drafted if drafts.drafted else None, ".0%"),
            "same" if point.same_text else "differs",
        )
    plain_console().print(table)
