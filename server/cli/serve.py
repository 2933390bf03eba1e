"""`forerun serve`"""

import argparse
import logging
from collections.abc import Mapping

from server.cli.arguments import read
from server.cli.reference import sections, show
from server.settings import ServerSettings

logger = logging.getLogger(__name__)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="print the memory plan and the settings with their sources; load nothing"
    )
    parser.add_argument("--list-devices", action="store_true", help="print the devices that this build can use")
    parser.add_argument("--version", action="store_true", help="print the version")


def main(argv: list[str]) -> int:
    invocation = read(
        ServerSettings,
        argv,
        prog="forerun serve",
        description="Serve a GGUF model. A flag beats an env var, which beats the --config file.",
        extend=_add_arguments,
    )
    settings, arguments = invocation.settings, invocation.arguments
    # The rest is imported late: after the config file's variables are set, and only if it is needed.
    if arguments.version:
        from server.cli.main import version_line

        print(version_line())
    elif arguments.list_devices:
        _list_devices(settings)
    elif arguments.dry_run:
        _dry_run(settings, invocation.sources, invocation.notes)
    else:
        from server.logs import configure
        from server.serving import serve

        configure(settings)
        for note in invocation.notes:
            logger.warning("%s", note)
        return serve(settings)
    return 0


def _list_devices(settings: ServerSettings) -> None:
    from speculative.llama.devices import survey

    machine = survey(settings.rpc)
    for device in machine.devices:
        print(f"{device.name}: {device.description}, {device.free >> 20} of {device.total >> 20} MiB free")
    print(f"CPU: {machine.cores} cores, {machine.free >> 20} MiB free")


def _dry_run(settings: ServerSettings, sources: Mapping[str, str], notes: list[str]) -> None:
    from server.models import resolve_models
    from speculative.fit.report import plan_lines, plan_warnings
    from speculative.loading import plan_load

    for title, options in sections(ServerSettings).items():
        print(title.partition(". ")[0])
        for option in options:
            value = show(getattr(settings, option.name))
            value = "(hidden)" if option.secret and value else value or "(unset)"
            print(f"  {option.flags[0]:<30} {value:<24} {sources.get(option.name, 'default')}")
    plan = plan_load(resolve_models(settings.model_copy(update={"offline": True})))
    print(f"\nPlan for {plan.settings.model}")
    for line in [*plan_lines(plan), *(f"Warning: {line}" for line in plan_warnings(plan)), *notes]:
        print(f"  {line}")
