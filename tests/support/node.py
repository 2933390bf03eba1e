"""Pinned npm packages for the slow suites."""

import json
import shutil
import subprocess

import pytest

from tests.support.cache import CACHE


def node_modules(suite):
    """Installs the `package.json` of a suite's folder into the cache, and returns the packages' folder."""
    home = CACHE / suite.name

    def installed(name):
        manifest = home / "node_modules" / name / "package.json"
        return manifest.exists() and json.loads(manifest.read_text())["version"]

    pins = json.loads((suite / "package.json").read_text())["dependencies"]
    if any(installed(name) != version for name, version in pins.items()):
        if not shutil.which("npm"):
            pytest.exit("This suite needs Node.js 20 or later, with npm", returncode=1)
        home.mkdir(parents=True, exist_ok=True)
        shutil.copy(suite / "package.json", home)
        subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--no-package-lock"], cwd=home, check=True)
    return home / "node_modules"
