"""What a shared server needs: keys that change while it runs, a path prefix, and TLS."""

import hashlib
import logging
import os
import ssl

import httpx
import pytest
from pydantic import ValidationError
from starlette.datastructures import Headers

from server.cli.main import main
from server.http.keys import Keys
from server.http.tls import tls_context
from server.settings.http import HttpSettings
from speculative import InputError
from tests.support.certificates import certificate
from tests.support.exchanges import CHAT, chat_body, data_of, finish_reasons, ok, refusal, scripted_server
from tests.support.servers import wait_until


def test_a_change_to_the_key_file_counts_at_once_and_never_opens_the_server(models, tmp_path, caplog):
    file = tmp_path / "keys"
    file.write_text("ann\n")
    with scripted_server(models, api_key_file=file) as server:

        def admitted():
            keys = ("ann", "bob", "")
            return [key for key in keys if server.http.get("/props", headers={"x-api-key": key}).status_code == 200]

        assert admitted() == ["ann"]
        file.write_text("ann\nbob\n")
        assert admitted() == ["ann", "bob"]
        (tmp_path / "new").write_text("bob\n")
        (tmp_path / "new").replace(file)
        assert admitted() == ["bob"]
        file.write_text("bob\nann: her key\n")
        assert admitted() == ["bob"]
        assert caplog.text.count("line 2: expected one key") == 1
        file.unlink()
        assert admitted() == ["bob"]
        file.write_text("# nobody\n")
        assert admitted() == []


def test_keys_from_a_pipe_are_kept():
    reader, writer = os.pipe()
    os.write(writer, b"ann\n")
    os.close(writer)
    keys = Keys(HttpSettings(api_key_file=f"/dev/fd/{reader}"))
    assert keys.key_id(Headers({"x-api-key": "ann"}))
    os.close(reader)


def test_a_log_line_names_its_key_by_the_digest_that_the_manual_gives(models, caplog):
    caplog.set_level(logging.INFO, "server")
    with scripted_server(models, api_key="secret-one,secret-two") as server:
        ok(server.http.get("/props", headers={"x-api-key": "secret-two"}))
        wait_until(lambda: "GET /props" in caplog.text)
    assert "for key " + hashlib.sha256(b"forerun key\0secret-two").hexdigest()[:8] + "\n" in caplog.text
    assert "secret" not in caplog.text


def test_with_a_prefix_the_routes_and_the_page_lie_below_it_and_keys_still_count(models):
    with scripted_server(models, api_prefix="/v1", api_key="key") as server:
        http, key = server.http, {"x-api-key": "key"}
        assert ok(http.post(f"/v1{CHAT}", json=chat_body(), headers=key))["choices"]
        assert http.post("/v1/v1/messages", json=chat_body()).json()["type"] == "error"
        refusal(http.post(f"/v1{CHAT}", json=chat_body()), 401)
        for outside in ("/props", "/", "/v1props"):
            assert "--api-prefix" in refusal(http.get(outside, headers=key), 404)["message"]
        assert http.get("/v1").headers["location"] == "/v1/"
        for public in ("/v1/", "/v1/static/main.js", "/v1/health", "/health"):
            assert http.get(public).status_code == 200


def test_connect_finds_a_server_by_the_variable_that_gave_it_its_prefix(models, monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "llm/")
    with scripted_server(models) as server:
        assert main(["connect", "aider", "--port", server.url.rpartition(":")[2]]) == 0
    assert f"{server.url}/llm/v1" in capsys.readouterr().out


def test_a_prefix_is_read_as_people_type_it():
    assert {HttpSettings(api_prefix=typed).api_prefix for typed in ("a/b", "/a/b/", " /a//b")} == {"/a/b"}
    assert HttpSettings(api_prefix="/").api_prefix == ""
    for wrong in ("http://host/a", "/a?b", "/../a"):
        with pytest.raises(ValidationError, match="plain path"):
            HttpSettings(api_prefix=wrong)


def test_with_a_certificate_it_streams_over_https_only(models, tmp_path):
    files = certificate(tmp_path, "own")
    trust = ssl.create_default_context(cafile=files["ssl_cert_file"])
    with scripted_server(models, "word " * 40, **files) as server:
        with httpx.Client(base_url=server.url.replace("http", "https"), verify=trust, trust_env=False) as http:
            for _ in range(2):
                reply = http.post(CHAT, json=chat_body(stream=True))
                assert finish_reasons(data_of(reply.iter_lines())) == ["stop"]
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


def test_connect_says_how_to_trust_a_self_signed_certificate(models, tmp_path, monkeypatch, capsys):
    files = certificate(tmp_path, "own")
    with scripted_server(models, **files) as server:
        command = ["connect", "pi", "--url", server.url.replace("http", "https")]
        assert main(command) == 1
        assert "SSL_CERT_FILE" in capsys.readouterr().err
        monkeypatch.setenv("SSL_CERT_FILE", str(files["ssl_cert_file"]))
        assert main(command) == 0


def test_a_certificate_that_cannot_be_used_is_named_with_the_cause(tmp_path):
    own, other = certificate(tmp_path, "own"), certificate(tmp_path, "other")
    faults = {
        "needs --ssl-cert-file": {"ssl_key_file": own["ssl_key_file"]},
        "no --ssl-key-file": {"ssl_cert_file": own["ssl_cert_file"]},
        "its own key": own | {"ssl_key_file": other["ssl_key_file"]},
        "No such file": own | {"ssl_key_file": tmp_path / "missing"},
        "password": certificate(tmp_path, "locked", "-passout", "pass:secret"),
    }
    for cause, files in faults.items():
        with pytest.raises(InputError, match=cause):
            tls_context(HttpSettings(**files))
