"""`forerun pull`: brings a model to this machine, and prints its path alone on stdout."""

import argparse
import logging
import signal

from server.args.arguments import parse
from server.models import DEFAULT_MODEL, SourceSettings
from server.models.resolve import pull_with_drafter


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="OWNER/REPO[:QUANT]", help=f"default: {DEFAULT_MODEL}")
    parser.add_argument("--update", action="store_true", help="get the repository's current version of a pulled model")


def main(argv: list[str]) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("server.models").setLevel(logging.INFO)
    settings, arguments = parse(
        SourceSettings,
        argv,
        prog="forerun pull",
        description="Download a GGUF, or import safetensors, and print the file's path.",
        extend=_add_arguments,
    )
    # Being told to stop then clears up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(pull_with_drafter(arguments.name or settings.hf_repo or DEFAULT_MODEL, settings, update=arguments.update))
    return 0
