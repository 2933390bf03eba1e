"""The `forerun` command."""

import argparse
import io
import os
import sys

from server.cli.dispatch import dispatch
from server.errors import CommandError, UsageError

COMMANDS = {
    "serve": ("server.cli.serve:main", "Run the server"),
    "run": ("server.cli.run:main", "Chat with a model in the terminal"),
    "ps": ("server.cli.loaded:ps_main", "Show the models that the running server has in memory"),
    "stop": ("server.cli.loaded:stop_main", "Unload a model from the running server"),
    "pull": ("server.cli.pull:main", "Download or import a model, and print its path"),
    "list": ("server.cli.pulled:list_main", "Show the pulled models, with their sizes"),
    "rm": ("server.cli.pulled:remove_main", "Remove pulled models"),
    "generate": ("server.cli.generate:main", "Stream the answer to one prompt, with no server"),
    "connect": ("server.cli.connect:main", "Point a coding agent at the server"),
    "check": ("server.cli.check:main", "Check a model on this hardware, and time it"),
    "sweep": ("server.cli.sweep:main", "Measure speed at each depth of context"),
    "bench": ("server.cli.bench:main", "Compare servers, or replay recorded conversations"),
    "cluster": ("server.cli.cluster:main", "Serve from several machines with Ray"),
}


def version_line() -> str:
    from importlib.metadata import version

    return f"forerun {version('forerun')} (llama-cpp-python {version('llama-cpp-python')})"


def _run(argv: list[str]) -> int:
    if sys.platform == "win32":
        raise UsageError("Forerun does not run on Windows itself. Use WSL2.")
    if argv[:1] == ["--version"]:
        print(version_line())
        return 0
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help"):
        raise UsageError(f"a command comes before its flags: try `forerun serve {argv[0]} ...`")
    parser = argparse.ArgumentParser(
        "forerun",
        description="An OpenAI-compatible inference server for GGUF models, built for agents.",
        epilog="`forerun COMMAND --help` lists a command's options, and `forerun --version` prints the version.",
    )
    return dispatch(parser, "command", COMMANDS, argv)


def _expected_errors() -> tuple[type[Exception], ...]:
    from server.models import ModelError
    from speculative import SpeculativeError

    return CommandError, ModelError, SpeculativeError


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names and replies can hold any character, which an ASCII locale would make an error.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except UsageError as error:
        print(f"forerun: {error}", file=sys.stderr)
        return 2
    except _expected_errors() as error:
        print(f"forerun: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
