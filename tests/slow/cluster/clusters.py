"""What the cluster's tests do to a running cluster."""

import re
from contextlib import suppress

import httpx

from tests.support.servers import wait_until

KEYS = ("first-key", "second-key")
AUTH = {"authorization": f"Bearer {KEYS[0]}"}
REPLICA = "x-forerun-replica"
COMMAND = ("-m", "server.cli.main", "cluster")


def health(http):
    with suppress(httpx.TransportError):
        return http.get("/health").status_code


def wait_for_health(http, server):
    def healthy():
        assert server.process.poll() is None, server.log
        return health(http) == 200

    wait_until(healthy, "the cluster", timeout=240)


def ready_replicas(log):
    """Each replica that has loaded, with its process id."""
    return {name: int(pid) for name, pid in re.findall(r"Replica (\w+) is ready: process (\d+)", log)}


def sessions_by_replica(http):
    """For each replica that is up, headers that lead to it."""
    sessions = [{**AUTH, "x-session-id": f"probe-{i}"} for i in range(32)]
    return {http.get("/v1/models", headers=headers).headers.get(REPLICA): headers for headers in sessions}


def converse(http, topic, clue):
    """Three turns of eight interleaved conversations. Returns each one's replica and its later turns' cached shares.

    `clue(name)` gives the headers and the body fields by which a conversation is known.
    """
    names = [f"{topic} {i}" for i in range(8)]
    histories = {name: [{"role": "user", "content": f"{name}: " + f"some facts about {name}. " * 60}] for name in names}
    replicas, shares = {name: set() for name in names}, []
    for turn in range(3):
        for name, history in histories.items():
            headers, fields = clue(name)
            body = {"messages": history, "max_tokens": 4, "temperature": 0, **fields}
            reply = http.post("/v1/chat/completions", json=body, headers=AUTH | headers).raise_for_status()
            usage = reply.json()["usage"]
            replicas[name].add(reply.headers[REPLICA])
            shares += [usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]] if turn else []
            history += [reply.json()["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    assert all(len(seen) == 1 for seen in replicas.values()), replicas
    return set().union(*replicas.values()), shares


def assert_conversations_spread_and_stay(http, topic, clue=lambda name: ({}, {})):
    used, shares = converse(http, topic, clue)
    if len(used) == 1:
        # Ray names replicas at random, so a fair hash puts all eight on one of them once in 128 runs.
        used, shares = converse(http, f"more {topic}", clue)
    print(f"{topic}: {len(used)} replicas, and at least {min(shares):.1%} of each later prompt was cached")
    assert len(used) == 2
    assert min(shares) >= 0.9
