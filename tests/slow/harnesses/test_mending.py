"""pi and aider mend a bug with a real model, configured by `forerun connect` alone."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from server.api import exchange
from tests.slow.harnesses.harnesses import Workspace
from tests.support.isolation import assert_isolated
from tests.support.real_models import CORES
from tests.support.servers import running

pytestmark = pytest.mark.timeout(3600)

SOURCE = '''\
"""Totals for a shopping cart."""


def subtotal(items):
    """Each item is a price and a quantity."""
    total = 0
    for price, quantity in items:
        total += price + quantity
    return total


def with_discount(amount, percent):
    return amount * (100 - percent) / 100


def shipping(amount):
    return 0 if amount >= 50 else 5


def checkout(items, percent=0):
    amount = with_discount(subtotal(items), percent)
    return amount + shipping(amount)
'''
TEST = "from cart import checkout; assert (checkout([(10, 3), (5, 2)]), checkout([(40, 2)], 25)) == (45, 60)"
TASKS = {
    # Told only what is wrong, this small model edits before it has read, or writes its call as an example.
    "pi": "Use the edit tool on ./cart.py to replace `price + quantity` with `price * quantity`.",
    "aider": "Fix this bug in cart.py: subtotal adds the quantity to the price, but it should multiply them.",
}
FLAGS = {"pi": "--thinking off", "aider": "--reasoning-effort none cart.py"}
MOST_TURNS = 6


@pytest.fixture
def requests(monkeypatch):
    """The bodies that the server has been sent."""
    bodies, parse_body = [], exchange.parse_body

    def recording(data, *rest):
        bodies.append(json.loads(data))
        return parse_body(data, *rest)

    monkeypatch.setattr(exchange, "parse_body", recording)
    return bodies


def passes(project):
    return subprocess.run([sys.executable, "-B", "-c", TEST], cwd=project, capture_output=True).returncode == 0


@pytest.mark.parametrize("harness", TASKS)
def test_a_harness_mends_a_bug_in_two_of_three_tries(harness, thinker, requests, tmp_path, caplog):
    assert_isolated()
    caplog.set_level(logging.INFO, "server.slots")
    mended = []
    for seed in (1, 2, 3):
        (folder := tmp_path / str(seed)).mkdir()
        workspace = Workspace(folder)
        (workspace.project / "cart.py").write_text(SOURCE)
        assert not passes(workspace.project)
        requests.clear()
        with running(model=thinker, threads=CORES, seed=seed, ctx_size=16384) as server:
            workspace.connect(harness, server)
            workspace.run(TASKS[harness], lambda: len(requests) > MOST_TURNS, timeout=1100, flags=FLAGS[harness])
        assert {body["reasoning_effort"] for body in requests} == {"none"}
        mended.append(passes(workspace.project) and len(requests) <= MOST_TURNS)
        # For `forerun bench http --requests`. They hold the harness's own prompt, so they stay out of the project.
        (kept := Path(os.environ["FORERUN_TEST_RECORDINGS"])).mkdir(parents=True, exist_ok=True)
        (kept / f"{harness}-{seed}.jsonl").write_text("".join(f"{json.dumps(body)}\n" for body in requests))
    print(f"{harness} mended it: {mended}")
    assert sum(mended) >= 2
