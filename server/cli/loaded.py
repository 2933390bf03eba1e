"""`forerun ps` and `forerun stop`: the models that the running server has in memory."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from server.args.arguments import parse
from server.cli.address import ConnectSettings, checked, client_for, own_url, running_at, serves
from server.errors import CommandError


@contextmanager
def _asking(
    argv: list[str], name: str, description: str, *wanted: str
) -> Iterator[tuple[httpx.Client, argparse.Namespace]]:
    def extend(parser: argparse.ArgumentParser) -> None:
        for argument in wanted:
            parser.add_argument(argument)
        parser.add_argument("--url", help="the server's address, in place of --host and --port")

    settings, arguments = parse(ConnectSettings, argv, prog=f"forerun {name}", description=description, extend=extend)
    if not (url := running_at(settings, arguments.url)):
        raise CommandError(f"no server answers at {own_url(settings)}: start `forerun serve`, or give --url")
    with client_for(url, settings) as client:
        yield client, arguments


def ps_main(argv: list[str]) -> int:
    table = Table("NAME", "SIZE", "ON A GPU", "CONTEXT", "LEAVES", box=None, pad_edge=False)
    with _asking(argv, "ps", "Show the models that are in memory.") as (client, _):
        for model in checked(client.get("/api/ps")).json()["models"]:
            left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
            leaves = "never" if left.days > 36500 else f"in {timedelta(seconds=max(0, round(left.total_seconds())))}"
            share = f"{model['size_vram'] / max(1, model['size']):.0%}"
            table.add_row(Text(model["name"]), decimal(model["size"]), share, str(model["context_length"]), leaves)
    Console(width=1000).print(table)
    return 0


def stop_main(argv: list[str]) -> int:
    with _asking(argv, "stop", "Unload a model, once its open requests have ended.", "model") as (client, arguments):
        if not serves(client, arguments.model):
            raise CommandError(f"the server has no model {arguments.model}: `forerun ps` shows those in memory")
        checked(client.post("/api/generate", json={"model": arguments.model, "keep_alive": 0}))
    return 0
