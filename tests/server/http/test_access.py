"""Keys, other sites' pages, and what the log may hold."""

import codecs
import logging
import re

import pytest
from starlette.datastructures import Headers

from server.errors import RequestError
from server.http.keys import Keys
from server.http.sites import Sites
from server.settings.http import HttpSettings
from speculative.errors import InputError
from tests.support.exchanges import CHAT, chat_body, keyed_client, ok, refusal, scripted_server
from tests.support.servers import wait_until

FRIEND, STRANGER = "https://friend.example", "https://stranger.example"


@pytest.fixture(scope="module")
def keyed(models):
    with scripted_server(models, api_key="key-one, key-two", cors_origins=f"{FRIEND}/") as server:
        yield server


@pytest.fixture(scope="module")
def keyless(models):
    with scripted_server(models) as server:
        yield server


def test_every_route_but_health_and_the_page_needs_a_key(keyed):
    paths = keyed.app.openapi()["paths"]
    routes = [(method, re.sub(r"\{.*?\}", "0", path)) for path, methods in paths.items() for method in methods]
    routes += [("get", "/openapi.json"), ("get", "/models"), ("post", "/chat/completions"), ("post", "/health")]
    open_routes = {(method, path) for method, path in routes if keyed.http.request(method, path).status_code != 401}
    assert len(routes) > 15
    assert open_routes - {("get", "/")} == {("get", "/health")}
    assert keyed.http.get("/").status_code == keyed.http.head("/").status_code == 200
    assert keyed.http.get("/static/%2e%2e/props").status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer key-one"}, 200),
        ({"authorization": "bearer  key-two"}, 200),
        ({"x-api-key": "key-two"}, 200),
        ({"authorization": "Bearer placeholder", "x-api-key": "key-one"}, 200),
        ({"authorization": "Bearer key-on"}, 401),
        ({"authorization": "Basic key-one"}, 401),
        ({"x-api-key": "key-one, key-two"}, 401),
        ({"x-api-key": "clé".encode()}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_a_key_is_a_bearer_token_or_x_api_key(keyed, headers, status):
    assert keyed.http.get("/v1/models", headers=headers).status_code == status


def test_a_missing_key_is_refused_in_each_protocols_shape(keyed):
    openai, anthropic = (keyed.http.post(path, json={}) for path in (CHAT, "/v1/messages/count_tokens"))
    assert (refusal(openai, 401)["code"], openai.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")
    assert (anthropic.json()["type"], refusal(anthropic, 401)["type"]) == ("error", "authentication_error")


def test_one_key_cannot_reuse_anothers_prompt(keyed):
    with keyed_client(keyed, "key-one") as one, keyed_client(keyed, "key-two") as two:
        cached = [ok(http.post(CHAT, json=chat_body("mine")))["timings"]["cache_n"] for http in (one, two, one)]
    assert cached[1] == 0 < cached[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_may_come_from_any_editor(tmp_path, encoding):
    (tmp_path / "keys").write_bytes('one \r\n# comment\r\n\r\n"two"\r\n'.encode(encoding))
    keys = Keys(HttpSettings(api_key="zero", api_key_file=tmp_path / "keys"))
    assert len({keys.key_id(Headers({"x-api-key": key})) for key in ("zero", "one", "two")}) == 3
    with pytest.raises(RequestError):
        keys.key_id(Headers({"x-api-key": "# comment"}))


def test_a_key_file_with_no_key_does_not_open_the_server(tmp_path):
    (tmp_path / "keys").write_bytes(codecs.BOM_UTF8 + b"# none yet\n")
    with pytest.raises(InputError, match="holds no key"):
        Keys(HttpSettings(api_key_file=tmp_path / "keys"))


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": STRANGER, "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_another_sites_simple_request_does_not_run(keyless, headers):
    before = len(keyless.prompts)
    response = keyless.http.post(CHAT, json=chat_body(), headers=headers)
    assert "--cors-origins" in refusal(response, 403)["message"]
    assert "access-control-allow-origin" not in response.headers
    assert len(keyless.prompts) == before


def test_the_servers_own_page_may_use_it_and_be_linked_to(keyless):
    ok(keyless.http.post(CHAT, json=chat_body(), headers={"origin": keyless.url}))
    assert keyless.http.get("/", headers={"sec-fetch-site": "cross-site"}).status_code == 200


def test_an_allowed_origin_gets_cors_headers_and_still_needs_a_key(keyed):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = keyed.http.options(CHAT, headers={"origin": FRIEND, **asking})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, FRIEND)
    assert "access-control-allow-origin" not in keyed.http.options(CHAT, headers={"origin": STRANGER, **asking}).headers
    for key, status in (("key-one", 200), ("wrong", 401)):
        response = keyed.http.post(CHAT, json=chat_body(stream=True), headers={"origin": FRIEND, "x-api-key": key})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, FRIEND)


def test_a_rebound_name_is_refused_unless_there_are_keys(keyless, keyed):
    rebound = {"host": "stranger.example:8080", "origin": "http://stranger.example:8080"}
    assert "--allowed-hosts" in refusal(keyless.http.get("/props", headers=rebound), 403)["message"]
    ok(keyed.http.get("/props", headers={**rebound, "x-api-key": "key-one"}))


@pytest.mark.parametrize(
    ("settings", "headers", "allowed"),
    [
        ({}, {"host": "localhost:8080"}, True),
        ({}, {"host": "[::1]:8080"}, True),
        ({}, {"host": "host.docker.internal:8080"}, True),
        ({}, {"host": "localhost.stranger.example"}, False),
        ({}, {"host": "127.0.0.1.stranger.example."}, False),
        ({"allowed_hosts": "LLM.example"}, {"host": "llm.example:443"}, True),
        ({"cors_origins": FRIEND}, {"host": "friend.example"}, True),
        ({"host": "0.0.0.0"}, {"host": "gpu.example", "user-agent": "curl/8"}, True),
        ({"host": "0.0.0.0"}, {"host": "gpu.example", "user-agent": "Mozilla/5.0"}, False),
        ({"host": "0.0.0.0"}, {"host": "gpu.example", "origin": "http://gpu.example"}, False),
        ({"host": "0.0.0.0"}, {"host": "192.0.2.7:8080", "user-agent": "Mozilla/5.0"}, True),
    ],
)
def test_host_names_of_a_server_with_no_key(settings, headers, allowed):
    sites = Sites.of(HttpSettings(**settings))
    if allowed:
        sites.check_host(Headers(headers))
    else:
        with pytest.raises(RequestError, match="--allowed-hosts"):
            sites.check_host(Headers(headers))


def test_even_the_debug_log_holds_no_prompt_reply_or_key(keyed, caplog):
    with caplog.at_level(logging.DEBUG, "server"), keyed_client(keyed, "key-one") as http:
        ok(http.post(f"{CHAT}?SECRET", json=chat_body("SECRET", stop="SECRET")))
        refusal(http.post(CHAT, json=chat_body(temperature="SECRET")))
        refusal(http.get("/props", headers={"authorization": "Bearer SECRET"}), 401)
        wait_until(lambda: "GET /props 401" in caplog.text)
    assert f"POST {CHAT} 200" in caplog.text
    assert not re.search("SECRET|key-one|Hello there", caplog.text)


def test_an_unexpected_error_is_a_500_that_points_to_the_log(keyless, monkeypatch, caplog):
    monkeypatch.setattr(keyless.service.chat, "prepare", lambda request: 1 / 0)
    response = keyless.http.post(CHAT, json=chat_body())
    assert response.headers["x-request-id"] in refusal(response, 500)["message"]
    assert "ZeroDivisionError" in caplog.text
