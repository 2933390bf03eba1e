"""Thousands of mixed requests against one server process, on a hybrid model whose shared context is too small."""

import os
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from tests.slow.soak.traffic import PROTOCOLS, STAGES, bad_body, leave, talks
from tests.support.exchanges import CHAT, ok, text_of, wait_for_load
from tests.support.servers import PATIENCE, process, wait_until

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "6000"))
CLIENTS, ROUNDS, WARM_ROUNDS = 8, 12, 4
KEYS = ("one", "two")
MIB = 1 << 20
MOST_GROWTH = 8 * MIB
# Each store is small enough to fill during the warm-up. After that, growth is a leak.
ARGUMENTS = (
    *("-c", 512, "-np", 4, "-kvu", "-ub", 128, "--api-key", ",".join(KEYS)),
    # So small a model gains nothing from drafts, and the priced policy would send few.
    *("--spec-policy", "fixed", "--cache-disk", 32),
    *("--cache-ram", 8, "--responses-store", 1, "--spec-lookup-ram", 4, "--tokenizer-cache", 2**18),
)


def solo_text(server, talk):
    body = PROTOCOLS[0].body(talk, speculative=False, cache_prompt=False)
    return text_of(ok(server.http.post(CHAT, json=body)))


def one_request(server, answers, number):
    """Returns what kind it was."""
    rng = random.Random(number)
    (talk, expected), protocol, key = rng.choice(answers), rng.choice(PROTOCOLS), rng.choice(KEYS)
    stream, headers, dice = rng.random() < 0.5, {"x-api-key": key}, rng.random()
    # A new salt is a new conversation to every cache.
    salt = str(number) if rng.random() < 0.3 else ""
    body = protocol.body(talk, stream=stream, cache_salt=salt)
    if dice < 0.25:
        stage = rng.choice(STAGES)
        body = protocol.body(replace(talk, max_tokens=200), stream=stream or stage in STAGES[-2:], cache_salt=salt)
        assert leave(rng, server, protocol.path, body, key, stage)[:12] in (b"", b"HTTP/1.1 200")
        return f"left {stage}"
    if dice < 0.27:
        assert server.http.post(protocol.path, json=body, headers={"x-api-key": "wrong"}).status_code == 401
        return "wrong key"
    if dice < 0.40:
        response = server.http.post(protocol.path, content=bad_body(rng, body), headers=headers)
        assert response.status_code == 400, (number, response.text)
        return "bad input"
    response = server.http.post(protocol.path, json=body, headers=headers)
    assert response.status_code == 200, (number, response.text)
    assert protocol.text(response) == expected, number
    return f"answered on {protocol.path}"


@pytest.mark.timeout(3600)
def test_no_5xx_no_wrong_text_no_stuck_slot_and_flat_memory(models, tmp_path):
    with process("-m", models / "qwen35.gguf", *ARGUMENTS, "--cache-dir", tmp_path) as server:
        server.http.headers["x-api-key"] = KEYS[0]
        child = psutil.Process(server.process.pid)
        answers = [(talk, solo_text(server, talk)) for talk in talks(random.Random(0), 150)]
        assert len({text for _, text in answers}) > 50
        files, kinds, resident = child.num_fds(), Counter(), []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for first in range(ROUNDS):
                kinds.update(pool.map(lambda n: one_request(server, answers, n), range(first, REQUESTS, ROUNDS)))
                wait_for_load(server, 0)
                resident.append(child.memory_info().rss)
        wait_until(lambda: child.num_fds() <= files + CLIENTS + 2, "connections to close", timeout=30)
        metrics = server.http.get("/metrics").text
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        log = server.log

    print(f"\n{kinds.total()} requests, {CLIENTS} at a time")
    print(*(f"{count:6} {kind}" for kind, count in sorted(kinds.items())), sep="\n")
    print(
        *re.findall(r"^\w[\w:]*(?:parkings|cache_hits|rollbacks|requests|accepted_tokens)_total\b.*", metrics, re.M),
        sep="\n",
    )
    print("Resident MiB after each round:", *(f"{size / MIB:.1f}" for size in resident))
    assert not re.findall(r".*(?:Traceback|ERROR|CRITICAL| 5\d\d in \d+ ms).*", log)
    assert max(resident[WARM_ROUNDS:]) - max(resident[:WARM_ROUNDS]) < MOST_GROWTH
