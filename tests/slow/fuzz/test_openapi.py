"""schemathesis on the server's own OpenAPI description, against a real process on loopback."""

import json
import os
from collections import Counter
from contextlib import contextmanager

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from server.http.app import create_app
from server.settings.server import ServerSettings
from tests.support.exchanges import chat, ok, text_of, user, wait_for_load
from tests.support.models.variants import INFILL_TOKENS, adapter, reranker, variant
from tests.support.servers import PATIENCE, process

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "100"))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
DOCUMENT = create_app(ServerSettings()).openapi()
OPERATIONS = [result.ok() for result in schemathesis.openapi.from_dict(DOCUMENT).get_all_operations()]


def plain_request(path, fields):
    """One that the route accepts, with these fields put in."""
    if "slots" in path:
        return {"body": {"filename": "a"} | fields, "path_parameters": {"slot_id": 0}, "query": {"action": "save"}}
    if "rerank" in path:
        plain = {"query": "hi", "documents": ["a", "b"]}
    elif "infill" in path:
        plain = {"input_prefix": "a", "input_suffix": "b"}
    elif path.startswith("/api/"):
        plain = {"messages": [user("hi")], "prompt": "hi", "input": "hi", "options": {"num_predict": 8}}
    elif "responses" in path or "embeddings" in path:
        plain = {"input": "hi"}
    else:
        plain = {"messages": [user("hi")], "prompt": "hi", "max_tokens": 8}
    return {"body": plain | fields}


def in_order(document):
    """The order of a union's members depends on what a process has imported before."""

    def sort_members(schema):
        return schema | {"anyOf": sorted(schema["anyOf"], key=str)} if isinstance(schema.get("anyOf"), list) else schema

    return json.loads(json.dumps(document), object_hook=sort_members)


@contextmanager
def checked(*flags):
    with process(*flags, "-c", 1024, "-n", 8) as server:
        assert in_order(ok(server.http.get("/openapi.json"))) == in_order(DOCUMENT)
        yield server
        assert "Traceback" not in server.log, server.log[server.log.find("Traceback") :][:3000]


@pytest.fixture(scope="module")
def writer(models, tmp_path_factory):
    with checked("-m", models / "qwen35.gguf", "--slot-save-path", tmp_path_factory.mktemp("slots")) as server:
        before = text_of(chat(server, temperature=0))
        yield server
        wait_for_load(server, 0)
        assert text_of(chat(server, temperature=0)) == before


@pytest.fixture(scope="module")
def editor(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("editor")
    model = variant(models / "llama.gguf", folder / "infill.gguf", control_tokens=INFILL_TOKENS)
    lora = adapter(folder / "lora.gguf", "qwen3", 1, 3)
    with checked("-m", model, "--lora", lora, "--embeddings", "--pooling", "mean") as server:
        yield server


@pytest.fixture(scope="module")
def ranker(models, tmp_path_factory):
    with checked("-m", reranker(models / "llama.gguf", tmp_path_factory.mktemp("ranker") / "ranks.gguf")) as server:
        yield server


@pytest.fixture
def server(request, operation):
    """One whose model can serve the route."""
    special = dict.fromkeys(("embed", "embeddings", "infill", "lora-adapters"), "editor") | {"rerank": "ranker"}
    return request.getfixturevalue(special.get(operation.path.rpartition("/")[2], "writer"))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.label)
def test_no_request_gets_a_5xx_or_a_reply_outside_the_description(server, operation):
    statuses = Counter()
    takes_input = operation.method.lower() == "post"
    modes = list(schemathesis.GenerationMode) if takes_input else [schemathesis.GenerationMode.POSITIVE]

    def call(case):
        response = case.call_and_validate(base_url=server.url, checks=CHECKS, timeout=PATIENCE)
        statuses[response.status_code] += 1

    # Shrinking a body this large takes many minutes.
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
    def fuzz(case):
        call(case)
        # A random body nearly always has some value out of range, which would hide its other fields from the model.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            call(operation.Case(media_type="application/json", **plain_request(operation.path, {name: value})))

    fuzz()
    print(f"\n{operation.label}: {dict(sorted(statuses.items()))}", end="")
    assert statuses[200] or "{response_id}" in operation.path
