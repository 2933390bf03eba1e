"""A router as a process of its own, and what tests ask of it."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.exchanges import ok
from tests.support.servers import process, wait_until

SMALL = ("-c", 4096, "--spec-type", "none", "--temp", 0)


def folder_of(models, target, *names):
    target.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(models / f"{name}.gguf", target)
    return target


@contextmanager
def router(home, *flags, **options):
    """It sees only the models that were pulled into `home`."""
    env = {"LLAMA_CACHE": str(home / "hub"), "XDG_CACHE_HOME": str(home / "xdg"), "LLAMA_ARG_MODELS_FROM": "none"}
    with process(*SMALL, *flags, env=env, **options) as server:
        yield server


def statuses(server):
    return {card["id"]: card["status"]["value"] for card in ok(server.http.get("/v1/models"))["data"]}


def wait_for_status(server, name, status):
    wait_until(lambda: statuses(server)[name] == status, f"{name} to be {status}")


def child_of(server, name):
    return psutil.Process(int(re.findall(rf"Loading {name} in process (\d+)", server.log)[-1]))


def socket_folder(child):
    return Path(child.cmdline()[-1])


def has_ended(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
