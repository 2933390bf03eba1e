import signal
import subprocess
import sys

import pytest

from server.models import pull
from tests.server.models.checkpoints import checkpoint

COMMAND = [sys.executable, "-m", "server.cli.main", "pull"]


def test_the_path_is_all_that_goes_to_stdout(hub, tmp_path):
    hub.repos["a/m"] = checkpoint()
    done = subprocess.run([*COMMAND, "a/m:Q8_0"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/forerun/models/v1/a/m/m-Q8_0.gguf\n")
    assert "Converting a/m to Q8_0" in done.stderr
    assert [path for path in hub.requests if "/a/m" not in path] == []


def test_a_failure_is_one_line_on_stderr(hub):
    done = subprocess.run([*COMMAND, "a/m", "--offline"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_download_leaves_no_half_file(hub, tmp_path, stop):
    content = b"GGUF" * 100_000
    hub.repos["a/m"] = {"m-Q8_0.gguf": content}
    hub.stall_on = "m-Q8_0.gguf"
    with subprocess.Popen([*COMMAND, "a/m"], stdout=subprocess.PIPE) as child:
        stalled = hub.stalled.wait(120)
        child.send_signal(stop)
        assert (stalled, child.stdout.read()) == (True, b"")
    assert not list(tmp_path.rglob("*.gguf"))
    # A killed process cannot clear up, so the next pull does.
    assert bool(list(tmp_path.rglob("*.incomplete"))) == (stop == signal.SIGKILL)
    hub.resume.set()
    assert pull("a/m").read_bytes() == content
    assert not list(tmp_path.rglob("*.incomplete"))
