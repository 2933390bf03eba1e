"""Generation speed of the image against a local build with the same instruction sets, in turns, with drafts off."""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack

from server.models import DEFAULT_MODEL, pull
from tests.slow.image import buildah
from tests.support.cache import CACHE
from tests.support.installed import serving

LEAST_RATIO = 0.9
FLAGS = ["--host", "127.0.0.1", "--port", "0", "--spec-type", "none", "--ctx-size", "2048", "--no-cache-prompt"]


def local_build():
    venv = CACHE / "image" / "local-venv"
    choices = {"BACKEND": "cpu", "CPU_TARGET": "portable", "CMAKE_ARGS": ""}
    subprocess.run(
        [sys.executable, buildah.CHECKOUT / "scripts" / "install.py", venv], env=os.environ | choices, check=True
    )
    return venv / "bin" / "forerun"


def speed(server, tokens):
    request = {"prompt": "Once upon a time", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return (
        server.http.post("/v1/completions", json=request).raise_for_status().json()["timings"]["predicted_per_second"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to both servers.")
    parser.add_argument("--name", default=DEFAULT_MODEL, help="the model to pull")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    model, flags = pull(arguments.name).resolve(), FLAGS + flags

    with ExitStack() as stack:
        container = stack.enter_context(buildah.container())
        inside = ["entrypoint", "--model", "/model.gguf", *flags]
        commands = {
            "image": buildah.command_in(container, inside, volumes={model: "/model.gguf:ro"}),
            "local": [local_build(), "serve", "--model", model, *flags],
        }
        servers = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        # The first round warms both up.
        rounds = [
            {name: speed(servers[name], arguments.tokens) for name in servers} for _ in range(arguments.rounds + 1)
        ]

    for name in servers:
        print(f"{name}: {', '.join(f'{speeds[name]:.1f}' for speeds in rounds[1:])} tokens/s")
    ratio = statistics.median(speeds["image"] / speeds["local"] for speeds in rounds[1:])
    print(f"image / local: {ratio:.2f} (median of {arguments.rounds}; at least {LEAST_RATIO} is expected)")
    return int(ratio < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
