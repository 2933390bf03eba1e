"""What holds with no Ray running. tests/slow/cluster has the rest."""

import pytest

from server.cli.main import main
from tests.support.exchanges import chat
from tests.support.servers import process


def test_a_single_server_imports_nothing_of_ray(models):
    with process("-m", models / "llama.gguf", "-c", 512, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        chat(server, max_tokens=1)
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "server.api.responses.routes" in imported
    assert not {"ray", "server.cluster"} & imported


@pytest.mark.parametrize(
    "flags, advice", [([], ".[cluster]"), (["--replicas", "0"], "at least 1"), (["--host", "a.sock"], "TCP address")]
)
def test_the_command_says_what_is_missing_or_wrong(monkeypatch, capsys, flags, advice):
    monkeypatch.setattr("server.cli.cluster.find_spec", lambda name: None)
    assert main(["cluster", *flags]) != 0
    assert advice in capsys.readouterr().err
