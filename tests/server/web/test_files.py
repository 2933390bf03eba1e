"""How the page's files are served. tests/slow/page runs them in a browser."""

import re

import pytest

from tests.support.scripted import scripted_engine
from tests.support.servers import running


@pytest.fixture(scope="module")
def http(models):
    with running(scripted_engine(models / "llama.gguf", lambda _: ""), api_key="secret") as server:
        yield server.http


def test_everything_that_the_page_loads_is_served_here_with_no_key(http):
    types, waiting = {}, ["/"]
    while waiting:
        response = http.get(path := waiting.pop())
        assert response.status_code == 200, path
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert "unsafe" not in response.headers["content-security-policy"]
        types[path] = response.headers["content-type"].partition(";")[0]
        links = re.findall(r'(?:src=|href=|from )"([^"]+)"', response.text)
        waiting += {f"/{link.replace('./', 'static/')}" for link in links} - types.keys()
    assert (types["/"], types["/static/base.css"]) == ("text/html", "text/css")
    assert types["/static/curve.js"] == "text/javascript"


def test_a_probe_of_the_root_succeeds(http):
    assert http.head("/").status_code == 200


@pytest.mark.parametrize("name", ["missing.js", "..%2F__init__.py", "%2e%2e", "%00"])
def test_nothing_else_is_served(http, name):
    assert http.get(f"/static/{name}").status_code == 404
