"""The default limits, just below and far above, in a process whose memory is capped. Linux only."""

import json
import platform
import re
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from server.http.heap import TRIM_SECONDS
from server.settings.server import ServerSettings
from tests.support.exchanges import CHAT, chat, chat_body, ok, user
from tests.support.oversized import BODIES, largest_allowed
from tests.support.scripted import scripted_engine
from tests.support.servers import process, running, wait_until

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="caps and measures memory through /proc")

DEFAULTS = ServerSettings()
MIB = 1 << 20
# What one request may cost the server, in CPU seconds and in bytes above what it held before. The most text that
# is allowed, all spaces, takes llama.cpp 6 s to tokenise on a busy machine. The dearest samplers take 470 MiB.
MOST_SECONDS, MOST_BYTES = 15, 512 * MIB
# Far above, yet but for the body's own limit still a body that the server will read.
FAR = 7
FILL = DEFAULTS.max_body_bytes - 1000


@pytest.fixture(scope="module")
def server(smollm):
    with process("-m", smollm, "-c", 2048) as server:
        chat(server, max_tokens=1, response_format={"type": "json_object"})
        child = psutil.Process(server.process.pid)
        child.rlimit(psutil.RLIMIT_AS, (child.memory_info().vms + 2048 * MIB,) * 2)
        yield server


@contextmanager
def bounded(server, label):
    child, folder = psutil.Process(server.process.pid), Path(f"/proc/{server.process.pid}")
    # This resets the peak.
    (folder / "clear_refs").write_text("5")
    resident, spent = child.memory_info().rss, sum(child.cpu_times()[:2])
    yield
    seconds = sum(child.cpu_times()[:2]) - spent
    grown = 1024 * int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1]) - resident
    print(f"\n{label}: {seconds:.2f} s of CPU, {grown / MIB:.0f} MiB", end="")
    assert seconds < MOST_SECONDS
    assert grown < MOST_BYTES
    ok(server.http.get("/health"))


@pytest.mark.parametrize("name", BODIES)
def test_a_request_at_a_limit_is_served_or_merely_overflows(server, name):
    with bounded(server, f"{name} at the limit"):
        response = server.http.post(CHAT, content=largest_allowed(name, getattr(DEFAULTS, name)))
    assert response.status_code == 200 or response.json()["error"]["code"] == "context_length_exceeded", response.text


@pytest.mark.parametrize("name", BODIES)
def test_a_request_far_above_a_limit_is_refused_by_name(server, name):
    with bounded(server, f"{name} far above"):
        response = server.http.post(CHAT, content=BODIES[name](FAR * getattr(DEFAULTS, name)))
    # A schema that deep is also too deep as JSON.
    flag = "--max-json-depth" if name == "max_schema_depth" else f"--{name.replace('_', '-')}"
    assert response.status_code in (400, 413)
    assert flag in response.json()["error"]["message"]


def repeated(opening, unit, closing="", count=None):
    return lambda: (opening + unit * (count or FILL // len(unit.encode())) + closing).encode()


MANY = DEFAULTS.max_json_values - 100
SAID = '{"max_tokens": 1, "messages": [{"role": "user", "content": '
TEXT = DEFAULTS.max_text_length - 100


def constrained(**fields):
    return lambda: json.dumps(chat_body(max_tokens=1, **fields)).encode()


def doubling(keyword, levels=40):
    """A short schema that is 2 ** levels long if its references are expanded."""
    names = {f"d{i}": {keyword: [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": names | {f"d{levels}": {"type": "object"}}}


HOSTILE = {
    "tokenize one word": ("/tokenize", repeated('{"content": "', "a", '"}', TEXT)),
    "tokenize spaces": ("/tokenize", repeated('{"content": "', " ", '"}', TEXT)),
    "tokenize digits": ("/tokenize", repeated('{"content": "', "1", '"}', TEXT)),
    "tokenize emoji": ("/tokenize", repeated('{"content": "', "🦊", '"}', TEXT // 4)),
    "tokenize special tokens": ("/tokenize", repeated('{"content": "', "<|im_end|>", '"}', TEXT // 10)),
    "tokenize fewer special tokens": (
        "/tokenize",
        repeated('{"content": "', "<|im_end|>a", '"}', DEFAULTS.max_control_tokens),
    ),
    "count special tokens": ("/v1/messages/count_tokens", repeated(SAID + '"', "<|im_end|>", '"}]}', TEXT // 10)),
    "compile repeats": (CHAT, constrained(grammar='root ::= (("a"{1,9999} "b"?){1,9999} "c"?){1,9999}')),
    "compile brackets": (CHAT, constrained(grammar="root ::= " + "(" * 200_000 + '"a"' + ")" * 200_000)),
    "compile a pattern": (CHAT, constrained(json_schema={"type": "string", "pattern": "((a{99}){99}){99}.{999}"})),
    "compile an enum": (CHAT, constrained(json_schema={"enum": list(map(str, range(100_000)))})),
    "compile allOf": (CHAT, constrained(json_schema=doubling("allOf"))),
    "compile anyOf": (CHAT, constrained(tools=[{"function": {"name": "f", "parameters": doubling("anyOf")}}])),
    "open brackets": (CHAT, repeated("", "[")),
    "close brackets": (CHAT, repeated("", "]")),
    "quotes": (CHAT, repeated("", '"')),
    "empty lists": (CHAT, repeated('{"a": [', "[],", "0]}")),
    "one huge number": (CHAT, repeated('{"seed": ', "9", "}")),
    "one huge word": (CHAT, repeated(SAID + '"', "a", '"}]}')),
    "backslashes": (CHAT, repeated(SAID + '"', "\\\\", '"}]}')),
    "lone surrogates": (CHAT, repeated(SAID + '"', "\\ud83d", '"}]}')),
    "wrong parts": (CHAT, repeated(SAID + "[", "1,", "1]}]}", MANY)),
    "images": (CHAT, repeated(SAID + "[", '{"type": "image"},', '""]}]}', MANY // 2)),
    "wrong biases": (CHAT, lambda: json.dumps(chat_body(logit_bias=dict.fromkeys(range(MANY), "x"))).encode()),
    "a huge prediction": (CHAT, repeated(SAID + '"a"}], "prediction": {"content": "', "a", '"}}')),
    "huge reasoning": (CHAT, repeated(SAID + '"a"}, {"role": "assistant", "reasoning": "', "a", '"}]}')),
    "a huge description": (
        CHAT,
        repeated(SAID + '"a"}], "tools": [{"function": {"name": "f", "description": "', "a", '"}}]}'),
    ),
    "breakers in a string": (
        CHAT,
        lambda: json.dumps(chat_body(dry_sequence_breakers=json.dumps([[]] * (FILL // 5)))).encode(),
    ),
    "the dearest samplers": (
        CHAT,
        constrained(
            n=16,
            samplers=["dry", "penalties"],
            dry_multiplier=1,
            dry_penalty_last_n=-1,
            dry_sequence_breakers=[f"e{number}" for number in range(64)],
            repeat_penalty=2,
            repeat_last_n=-1,
        ),
    ),
    "many prompts": ("/v1/completions", repeated('{"prompt": [', '"a",', '"a"]}', MANY)),
    "many token ids": ("/v1/completions", repeated('{"prompt": [', "1,", "1]}", MANY)),
    "text to tokenize": ("/tokenize", repeated('{"content": "', "a", '"}')),
    "text to count": ("/v1/messages/count_tokens", repeated(SAID + '"', "a", '"}]}')),
    "wrong blocks": ("/v1/messages", repeated(SAID + "[", "1,", "1]}]}", MANY)),
    "results with no ids": (
        "/api/chat",
        repeated(
            '{"messages": [{"role": "assistant", "tool_calls": [',
            '{"function": {}},',
            '{"function": {}}]}' + ', {"role": "tool", "tool_name": "f"}' * 8000 + "]}",
            100_000,
        ),
    ),
    "wrong items": ("/v1/responses", repeated('{"input": [{"role": "user", "content": [', "1,", "1]}]}", MANY)),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_the_worst_body_within_the_size_limit_is_cheap(server, name):
    path, body = HOSTILE[name]
    logged = len(server.log)
    with bounded(server, name):
        assert server.http.post(path, content=body()).status_code < 500
    # Each choice of a request logs a line, and that body asks for the most choices that its breakers allow.
    assert len(server.log) - logged < (4000 if name == "the dearest samplers" else 2000)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_what_large_requests_took_is_given_back(smollm):
    with process("-m", smollm, "-c", 2048) as server:
        chat(server, max_tokens=1)
        child = psutil.Process(server.process.pid)
        before = child.memory_info().rss
        for name in ("tokenize one word", "tokenize spaces", "one huge word", "wrong biases", "compile an enum"):
            path, body = HOSTILE[name]
            server.http.post(path, content=body())
            chat(server, name, max_tokens=1)
        wait_until(lambda: child.memory_info().rss - before < 16 * MIB, "memory to fall", timeout=3 * TRIM_SECONDS)
        print(f"\nKept after five large requests: {(child.memory_info().rss - before) / MIB:.0f} MiB", end="")


def agent_request(scale):
    """At scale 1, a usual one: 20 tools and 100 messages."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
    functions = [{"name": f"t{i}", "description": f"Tool {i}. " * 20, "parameters": schema} for i in range(20 * scale)]
    messages = []
    for turn in range(50 * scale):
        messages += [user(f"Line {turn} of file {scale}.\n" * 10), {"role": "assistant", "content": f"Read {turn}."}]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": [*messages, user("Go on.")], "tools": tools, "max_tokens": 8}


def test_ten_times_the_request_costs_about_ten_times(smollm):
    def cost(scale):
        """Outside the model, which is scripted. A server of its own, so that nothing is cached."""
        data = json.dumps(agent_request(scale)).encode()
        figures = []
        for traced in (False, True):
            with running(scripted_engine(smollm, lambda prompt: "Done.", ctx_size=200_000)) as server:
                chat(server, tools=[{"function": {"name": "warm"}}])
                if traced:
                    tracemalloc.start()
                began = time.process_time()
                ok(server.http.post(CHAT, content=data))
                figures.append(tracemalloc.get_traced_memory()[1] if traced else time.process_time() - began)
                tracemalloc.stop()
        return figures

    (seconds, peak), (more_seconds, more_peak) = cost(1), cost(10)
    print(f"\nCPU {seconds:.3f} s to {more_seconds:.3f} s; Python's peak {peak / MIB:.1f} to {more_peak / MIB:.1f} MiB")
    assert more_seconds < 15 * seconds
    assert more_peak < 15 * peak
