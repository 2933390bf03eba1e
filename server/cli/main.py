"""The `forerun` command. It imports a subcommand only to run it, so help and the version come at once."""

import os
import sys
from difflib import get_close_matches
from importlib import import_module

from server.cli.errors import CommandError, UsageError

COMMANDS = {
    "serve": "Run the server",
    "pull": "Download or import a model, and print its path",
    "generate": "Stream the answer to one prompt, with no server",
    "connect": "Point a coding agent at the server",
    "sweep": "Measure speed at each depth of context",
    "bench": "Compare servers, or replay recorded conversations",
    "cluster": "Serve from several machines with Ray",
}


def usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: forerun COMMAND [options]\n\n"
        "An OpenAI-compatible inference server for GGUF models, built for agents.\n\n"
        f"commands:\n{commands}\n\n"
        "`forerun COMMAND --help` lists a command's options, and `forerun --version` prints the version."
    )


def version_line() -> str:
    from importlib.metadata import version

    return f"forerun {version('forerun')} (llama-cpp-python {version('llama-cpp-python')})"


def _run(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(usage())
        return 0
    command, *rest = argv
    if command == "--version":
        print(version_line())
        return 0
    if command.startswith("-"):
        raise UsageError(f"a command comes before its flags: try `forerun serve {command} ...`")
    if command not in COMMANDS:
        nearest = get_close_matches(command, COMMANDS, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the commands are {', '.join(COMMANDS)}"
        raise UsageError(f"unknown command {command}; {hint}")
    status: int = import_module(f"server.cli.{command}").main(rest)
    return status


def _expected_errors() -> tuple[type[Exception], ...]:
    from server.models import ModelError
    from speculative.errors import SpeculativeError

    return CommandError, ModelError, SpeculativeError


def main(argv: list[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _expected_errors() as error:
        print(f"forerun: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


if __name__ == "__main__":
    sys.exit(main())
