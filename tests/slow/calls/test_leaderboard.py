"""Forerun and llama-server on the same file, scored on cases that we did not write. LLAMA_SERVER is its path."""

import json
import os
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pytest

from server.http.sockets import listen
from tests.slow.calls.leaderboard import CATEGORIES, sample
from tests.support.real_models import CORES
from tests.support.servers import wait_until

pytestmark = pytest.mark.timeout(7200)

_AT_ONCE = 4
_WRITTEN_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


@pytest.fixture(scope="module")
def peer(thinker, template):
    if not (binary := os.environ.get("LLAMA_SERVER")):
        pytest.skip("Set LLAMA_SERVER to a llama-server that was built from the pinned llama.cpp")
    with listen(["127.0.0.1"], 0) as (socket,):
        port = socket.getsockname()[1]
    line = [Path(binary).expanduser(), "-m", thinker, "--chat-template-file", template, "--port", port]
    line += ["-t", CORES, "-c", 3072 * _AT_ONCE, "-np", _AT_ONCE]
    child = subprocess.Popen(list(map(str, line)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def ready():
        assert child.poll() is None, "llama-server has exited"
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    try:
        wait_until(ready, "llama-server")
        yield f"http://127.0.0.1:{port}"
    finally:
        child.kill()
        child.wait()


def replies(url, cases, thinking):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=900, max_retries=0)

    def reply(case):
        return client.chat.completions.create(
            model="m",
            messages=case.messages,
            tools=case.tools,
            temperature=0,
            max_tokens=1024 if thinking else 256,
            extra_body={"chat_template_kwargs": {"enable_thinking": thinking}},
        ).choices[0]

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(reply, cases))


def calls_of(choice):
    return [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or ()]


def meant_calls_of(choice):
    """Also those that a server has left in the text, so that its score is the model's own, with no grammar."""
    with suppress(ValueError, LookupError, TypeError):
        written = map(json.loads, _WRITTEN_CALL.findall(choice.message.content or ""))
        return calls_of(choice) + [(each["name"], dict(each["arguments"])) for each in written]
    return [("unreadable", {})]


def score(title, cases, choices, read):
    right = [case for case, choice in zip(cases, choices, strict=True) if case.accepts(read(choice))]
    counts = Counter(case.category for case in right)
    print(f"{title}: {len(right)} of {len(cases)}", {category: counts[category] for category in CATEGORIES})
    return len(right)


@pytest.mark.parametrize(("thinking", "count"), [(False, 100), (True, 20)], ids=["plain", "thinking"])
def test_forerun_scores_no_lower_and_never_repeats_a_call_to_its_limit(server, peer, capsys, thinking, count):
    cases = sample(count)

    ours, theirs = (replies(url, cases, thinking) for url in (server.url, peer))

    with capsys.disabled():
        print()
        scores = score("Forerun", cases, ours, calls_of), score("llama-server", cases, theirs, calls_of)
        score("llama-server, with calls read from its text", cases, theirs, meant_calls_of)
    assert scores[0] >= scores[1]
    cut = [list(map(str, calls_of(choice))) for choice in ours if choice.finish_reason == "length"]
    assert [calls for calls in cut if len(set(calls)) < len(calls)] == []
