"""`forerun check`: proves the plan, the rollbacks and the speed on the user's own model and hardware."""

import argparse
import json
import logging
import platform
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from server.args.arguments import parse
from server.cli.main import version_line
from server.settings.server import ServerSettings

if TYPE_CHECKING:
    from speculative import Engine

_REPLY_TOKENS = 96


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the report")


def main(argv: list[str]) -> int:
    description = "Load a model as `serve` would. Check its memory and its logits, time it, and try a tool call."
    settings, arguments = parse(
        ServerSettings, argv, prog="forerun check", description=description, extend=_add_arguments
    )
    # llama.cpp's whole log is read for its allocations, and only its warnings are for the user.
    warnings = logging.StreamHandler()
    warnings.setLevel(logging.WARNING)
    logging.basicConfig(format="%(message)s", handlers=[warnings])
    report = _run(settings)
    print(json.dumps(report, indent=1) if arguments.json else "\n".join(_lines(report)))
    return 0 if report["passed"] else 1


def _run(settings: ServerSettings) -> dict[str, Any]:
    """It names no folder and no key, so that it can be pasted anywhere."""
    # After the config file's variables are set, which llama.cpp reads as it loads.
    from server.bench.machine import describe_machine
    from server.bench.workloads import background
    from server.cli.trial_calls import trial_calls
    from server.models import resolve_models
    from speculative.internal import CheckedEngine

    settings = resolve_models(settings)
    checked = CheckedEngine(settings)
    with checked.engine as engine:
        text = engine.vocabulary.tokenize(background(), add_special=True)
        findings = list(checked.findings(text))
        return {
            "passed": all(finding.passed for finding in findings),
            "version": version_line(),
            "machine": f"{platform.system()}, {describe_machine()}",
            "model": settings.model and settings.model.name,
            "plan": engine.description["plan"],
            "drafters": engine.description["speculation"]["drafters"],
            "checks": [asdict(finding) for finding in findings],
            "pass_ms": {rows: round(1000 * seconds, 2) for rows, seconds in checked.pass_seconds(text).items()},
            "speed": _speeds(engine, settings),
            "tool_calls": [asdict(trial) for trial in trial_calls(engine, settings)],
        }


def _speeds(engine: "Engine", settings: ServerSettings) -> dict[str, Any]:
    """The work that fits the context."""
    from server.bench.sweep import sweep
    from server.cli.tasks import make_task, rewrite_prompt, story_prompt

    speeds = {}
    for name, prompt in {"rewrite": rewrite_prompt(), "story": story_prompt()}.items():
        task = make_task(engine.vocabulary, settings, prompt, _REPLY_TOKENS)
        if task.room(0) <= engine.traits.n_ctx_seq:
            (point,) = sweep(engine, task, [0], 1, replace(engine.sampling, temperature=0.0))
            speeds[name] = asdict(point)
    return speeds


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [report["version"], report["machine"], f"File: {report['model']}", *report["plan"]]
    lines += [f"Drafters: {', '.join(report['drafters']) or 'none'}", ""]
    lines += [f"{'ok' if each['passed'] else 'FAILED':<7}{each['name']}: {each['detail']}" for each in report["checks"]]
    lines += ["", "ms for a pass, by rows: " + ", ".join(f"{rows}: {ms:.3g}" for rows, ms in report["pass_ms"].items())]
    for name, point in report["speed"].items():
        plain, drafts = point["plain"], point["drafts"]
        lines.append(
            f"Tokens a second, {name}: {plain['generated_per_second']:.1f} plain, {drafts['generated_per_second']:.1f} "
            f"with drafts ({drafts['accepted']} of {drafts['drafted']} kept); prompt {plain['prompt_per_second']:.0f}"
        )
    for trial in report["tool_calls"]:
        outcome = "clean" if trial["clean"] else "not clean"
        lines.append(f"A tool call, thinking {'on' if trial['thinking'] else 'off'}: {outcome}: {trial['detail']}")
    return [*lines, "", "All checks passed." if report["passed"] else "A check failed. Please report this output."]
