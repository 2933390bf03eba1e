"""Builds and runs the Dockerfile with buildah, which needs neither a container engine nor a registry."""

import ast
import json
import os
import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.cache import CACHE

CHECKOUT = Path(__file__).resolve().parents[3]
HOME = CACHE / "image"
BASE, IMAGE = "localhost/forerun-base", "localhost/forerun"
# A store of our own leaves the user's images alone.
BUILDAH = ["buildah", "--root", str(HOME / "store"), "--runroot", str(HOME / "run"), "--storage-driver", "vfs"]
SETTINGS_MOUNTS = _PIP_SETTINGS, _APT_SETTINGS, _CERTIFICATES = (
    "/etc/pip.conf",
    "/etc/apt/apt.conf.d/99mirror",
    "/etc/mirror.crt",
)


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def buildah(*arguments):
    return output(*BUILDAH, *arguments)


def build():
    if os.geteuid() != 0 or not (shutil.which("buildah") and shutil.which("debootstrap")):
        raise RuntimeError("Building the image needs root, and: apt-get install buildah debootstrap")
    HOME.mkdir(parents=True, exist_ok=True)
    if BASE not in buildah("images", "--format", "{{.Name}}").split():
        _make_base()
    # No --layers: vfs copies the whole tree for each. The compiled llama.cpp is in a cache mount.
    options = ["--pull-never", "--format", "docker", "--isolation", "chroot", "--tag", IMAGE]
    options += ["--build-arg", f"BASE_IMAGE={BASE}", *_machine_settings()]
    subprocess.run([*BUILDAH, "bud", *options, CHECKOUT], check=True)
    buildah("rmi", "--prune")


def _make_base():
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    sites = output("apt-get", "indextargets", "--format", "$(SITE)", f"Release: {release}", "Component: main").split()
    mirror = next(site for site in sites if site.rstrip("/").endswith(("/debian", "/ubuntu")))
    container = buildah("from", "scratch")
    try:
        root = Path(buildah("mount", container))
        output("debootstrap", "--variant=minbase", release, root, mirror)
        # The published slim images leave these out too.
        for folder in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man"):
            for file in (root / folder).rglob("*"):
                if file.is_file():
                    file.unlink()
        buildah("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        buildah("commit", "--format", "docker", container, BASE)
    finally:
        buildah("rm", container)


def _machine_settings():
    """Mounts that let pip and apt reach their mirrors as they do on this machine. None of it stays in the image."""
    listed = (line.partition("=") for line in output(sys.executable, "-m", "pip", "config", "list").splitlines())
    pip = {key.rpartition(".")[2]: ast.literal_eval(value) for key, _, value in listed}
    kept = {key: pip[key] for key in ("index-url", "proxy", "trusted-host") if key in pip}
    mounts = {HOME / "pip.conf": _PIP_SETTINGS, HOME / "apt.conf": _APT_SETTINGS}
    if "cert" in pip:
        kept["cert"] = mounts[pip["cert"]] = _CERTIFICATES
    (HOME / "pip.conf").write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in kept.items()))
    (HOME / "apt.conf").write_text(output("apt-config", "dump", "--no-empty", "Acquire::http") + "\n")
    return [f"--volume={source}:{target}:ro" for source, target in mounts.items()]


def configuration():
    return json.loads(buildah("inspect", "--type", "image", IMAGE))["Docker"]["config"]


@contextmanager
def container():
    name = buildah("from", "--pull-never", IMAGE)
    try:
        yield name
    finally:
        buildah("rm", name)


def command_in(name, command, *, env=None, volumes=None):
    """A command line that runs `command` in a container, as the image's user and on this machine's network."""
    options = [f"--env={key}={value}" for key, value in (env or {}).items()]
    options += [f"--volume={source}:{target}" for source, target in (volumes or {}).items()]
    return [*BUILDAH, "run", "--isolation", "chroot", *options, name, "--", *command]
