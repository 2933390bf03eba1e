"""schemathesis on the server's own OpenAPI description, against a real process on loopback."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.exchanges import chat, ok, text_of, wait_for_load
from tests.support.servers import PATIENCE, process

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "100"))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    saves = tmp_path_factory.mktemp("slots")
    with process("-m", models / "qwen35.gguf", "-c", 2048, "-n", 8, "--slot-save-path", saves) as server:
        before = text_of(chat(server, temperature=0))
        yield server
        wait_for_load(server, 0)
        assert text_of(chat(server, temperature=0)) == before
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def description(server):
    return schemathesis.openapi.from_dict(ok(server.http.get("/openapi.json")))


schema = schemathesis.pytest.from_fixture("description")


@pytest.mark.timeout(3600)
@schema.parametrize()
@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
def test_no_request_gets_a_5xx_or_a_reply_outside_the_description(case, server):
    case.call_and_validate(base_url=server.url, checks=CHECKS, timeout=PATIENCE)
