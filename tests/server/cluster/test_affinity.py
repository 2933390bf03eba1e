"""The routing key stays the same through a conversation, and differs between conversations."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.api.responses.store import new_response_id
from server.cluster.affinity import SESSION_HEADERS, routing_key
from tests.support.exchanges import user

LATER = [{"role": "assistant", "content": "Done."}, user("More"), {"role": "system", "content": "A reminder"}]
FIXED = [{"role": "developer", "content": "Rules"}, user("The same environment for every task")]


def key(body, headers=None, path="/v1/anything"):
    return routing_key(path, headers or {}, json.dumps(body).encode())


def claude_code(task, nonce, later=()):
    part = {"type": "text", "text": task} | ({} if later else {"cache_control": {"type": "ephemeral"}})
    system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}, {"type": "text", "text": "Rules"}]
    return {"system": system, "messages": [user([part]), *later]}


@pytest.mark.parametrize(
    "first, later",
    [
        (lambda task: {"messages": [*FIXED, user(task)]}, lambda task: {"messages": [*FIXED, user(task), *LATER]}),
        (lambda task: {"input": task}, lambda task: {"input": [user(task), {"type": "function_call"}, user("More")]}),
        (lambda task: claude_code(task, "aaaaa"), lambda task: claude_code(task, "bbbbb", LATER)),
        (lambda task: {"prompt": task * 2000}, lambda task: {"prompt": task * 2000 + "more"}),
        (lambda task: {"prompt": [ord(task)] * 2000}, lambda task: {"prompt": [ord(task)] * 2000 + [1]}),
    ],
)
def test_a_conversation_is_known_by_its_opening(first, later):
    assert key(first("a")) == key(later("a")) != key(first("b"))


@pytest.mark.parametrize("header", SESSION_HEADERS)
def test_a_session_header_beats_the_cache_key_which_beats_the_opening(header):
    one, other = ({"messages": [user(text)], "prompt_cache_key": text} for text in "ab")
    assert key(one, {header: "s"}) == key(other, {header: "s"}) != key(one, {header: "t"})
    assert key(one) == key(other | {"prompt_cache_key": "a"}) != key(one | {"prompt_cache_key": "b"})


def test_a_response_id_leads_back_to_its_replica_whatever_the_session():
    first = key({"input": "hi"})
    response_id = new_response_id(first)
    assert key({"input": "more", "previous_response_id": response_id}, {"session_id": "new"}) == first
    assert routing_key(f"/v1/responses/{response_id}", {}, b"") == first


NAMES = st.sampled_from(["messages", "input", "prompt", "system", "role", "content", "text", "previous_response_id"])
LEAVES = st.none() | st.integers() | st.sampled_from(["", "user", "system", "\ud800"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3))


@given(st.dictionaries(NAMES, VALUES, max_size=3).map(json.dumps).map(str.encode) | st.binary())
def test_any_body_has_a_key(body):
    assert len(routing_key("/v1/responses", {}, body)) == 16
