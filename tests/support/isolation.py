"""Runs a suite in a network namespace that holds only loopback, with a clean environment. Linux only.

Harnesses and Ray are large programs of other people's. In here they can reach nothing but the server under test,
they see none of the developer's keys or files of settings, and none of their processes outlives the run.
"""

import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest

_INSIDE = "FORERUN_TEST_ISOLATED"
# The shell stays as the first process, to reap orphans and to remove the home folder.
_SCRIPT = 'ip link set lo up && "$@"; status=$?; rm -rf "$HOME"; exit $status'


def restart_inside(session, suite, prepare=lambda fixtures: {}):
    """For `pytest_runtestloop`. If any test of the folder `suite` is to run, pytest starts again inside.

    `prepare(fixture_names)` runs first, while there is still a network, and returns variables to pass in.
    """
    items = [item for item in session.items if item.path.is_relative_to(suite)]
    if not items or _INSIDE in os.environ or session.config.option.collectonly:
        return
    if missing := [tool for tool in ("unshare", "ip") if not shutil.which(tool)]:
        pytest.exit(f"This suite needs Linux with util-linux and iproute2: {missing[0]} was not found", returncode=1)
    session.config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
    variables = prepare({name for item in items for name in item.fixturenames})
    home = Path(tempfile.mkdtemp(prefix="forerun-"))
    # Without this file, a Ray head asks the clouds' metadata services where it is, even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    clean = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "RAY_USAGE_STATS_ENABLED": "0"}
    user = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", _SCRIPT, "sh"]
    command = [*unshare, sys.executable, "-m", "pytest", *session.config.invocation_params.args]
    sys.stdout.flush()
    os.execvpe("unshare", command, {**clean, **variables, _INSIDE: "1"})


def assert_isolated():
    assert _INSIDE in os.environ
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
