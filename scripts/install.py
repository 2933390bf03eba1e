"""Brings a virtual environment up to date with this checkout. With nothing to do, it returns at once.

BACKEND, CPU_TARGET and CMAKE_ARGS come from the environment. One that is unset keeps its last value, so that a plain
`make serve` does not undo `make install BACKEND=cuda`.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from llama_wheel import BuildError, Machine, choose_backend, make_recipe, pinned_requirement, wheel_for

CHECKOUT = Path(__file__).resolve().parents[1]
CONSTRAINTS = CHECKOUT / "constraints.txt"
# What an editable install does not follow by itself.
_BUILT_FROM = (
    "pyproject.toml",
    "constraints.txt",
    "setup.py",
    "speculative/kernel_builds.py",
    "speculative/kernels/src/**/*",
)
_DEFAULT_CHOICES = {"BACKEND": "auto", "CPU_TARGET": "native", "CMAKE_ARGS": ""}


@dataclass
class Installed:
    """What the environment holds. It is saved after each step that succeeds."""

    location: str = ""
    choices: dict[str, str] = field(default_factory=dict)
    wheel_key: str = ""
    project_digest: str = ""
    extras: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, venv: Path) -> "Installed":
        try:
            return cls(**json.loads((venv / "forerun-install.json").read_text()))
        except (OSError, ValueError, TypeError):
            return cls()

    def save(self, venv: Path) -> None:
        (venv / "forerun-install.json").write_text(json.dumps(asdict(self), indent=2) + "\n")


def install(venv: Path, extras: list[str]) -> None:
    if sys.platform == "win32":
        raise BuildError("Forerun does not run on Windows itself. Use WSL2.")
    installed = Installed.read(venv)
    choices = {
        name: os.environ.get(name, installed.choices.get(name, default)).strip() or default
        for name, default in _DEFAULT_CHOICES.items()
    }
    machine = Machine.this()
    backend, reason = choose_backend(choices["BACKEND"].lower(), choices["CMAKE_ARGS"], machine)
    requirement = pinned_requirement(CONSTRAINTS)
    recipe = make_recipe(requirement, backend, choices["CPU_TARGET"].lower(), choices["CMAKE_ARGS"], machine)

    python = venv / "bin" / "python"
    if installed.location not in ("", str(venv)) or (python.is_symlink() and not python.exists()):
        raise BuildError(f"{venv} was moved, or its Python was removed. Delete that folder and run this again.")
    if not (venv / "bin" / "pip").exists():
        _create(venv)
    if installed.wheel_key != recipe.key:
        print(f"Installing llama.cpp for {backend} ({reason}).", file=sys.stderr, flush=True)
        _pip_install(python, "--force-reinstall", "--no-deps", str(wheel_for(recipe, str(python))))
    installed.location, installed.choices, installed.wheel_key = str(venv), choices, recipe.key
    installed.save(venv)

    # The path counts, because the install is a pointer to this checkout.
    sources = sorted(path for pattern in _BUILT_FROM for path in CHECKOUT.glob(pattern) if path.is_file())
    digest = hashlib.sha256(b"".join([bytes(CHECKOUT), *map(Path.read_bytes, sources)])).hexdigest()
    extras = sorted({*installed.extras, *extras})
    if (installed.project_digest, installed.extras) != (digest, extras):
        print("Installing Forerun and its Python packages, and compiling its kernels.", file=sys.stderr, flush=True)
        target = f".[{','.join(extras)}]" if extras else "."
        _pip_install(python, "--constraint", CONSTRAINTS.name, "--editable", target)
        installed.project_digest, installed.extras = digest, extras
        installed.save(venv)


def _create(venv: Path) -> None:
    command = [sys.executable, "-m", "venv", str(venv)]
    if (python := venv / "bin" / "python").exists():
        # One that another tool made, or whose making was cut short, lacks only pip.
        command = [str(python), "-m", "ensurepip", "--default-pip"]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode != 0:
        raise BuildError(f"Could not create {venv}. On Debian and Ubuntu, run: sudo apt install python3-venv")


def _pip_install(python: Path, *arguments: str) -> None:
    command = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, cwd=CHECKOUT, stdout=sys.stderr).returncode != 0:
        raise BuildError("pip failed. The cause is in the output above.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Install this checkout into a virtual environment.")
    parser.add_argument("venv", type=Path)
    parser.add_argument("extras", nargs="*")
    arguments = parser.parse_args()
    try:
        install(arguments.venv.resolve(), arguments.extras)
    except BuildError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
