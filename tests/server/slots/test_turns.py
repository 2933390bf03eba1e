"""API keys take turns in the queue."""

import random

import pytest

from server.cache.budget import choose_budget
from server.cache.origin import Origin
from server.cache.store import PromptCache
from server.errors import QueueFullError
from server.settings.server import ServerSettings
from server.slots.manager import SlotManager
from server.slots.pool import Pool
from server.slots.worker import Worker
from tests.support.engines import load, random_prompt
from tests.support.slots import Client


@pytest.fixture
def engine(models):
    with load(models / "llama.gguf", ctx_size=256, parallel=1, spec_type="none") as engine:
        yield engine


def job_of(engine, key, number=0):
    job = Client(engine.vocabulary, random_prompt(3, number), 2, owner=key, cache_salt=f"salt {number}").job
    job.number = number
    return job


class Queue:
    """A worker with one slot, turned by hand."""

    def __init__(self, engine):
        settings = ServerSettings()
        budget = choose_budget(settings, 1 << 30)
        cache = PromptCache(settings, budget, Origin({}, engine.vocabulary.size), engine.traits, lambda: None)
        self.ended, self.engine, self.jobs = [], engine, []
        self.worker = Worker(engine, Pool(engine, cache, settings, budget), cache, self.ended.append)

    def ask(self, key, count=1):
        jobs = [job_of(self.engine, key, len(self.jobs) + n) for n in range(count)]
        self.jobs += jobs
        self.worker.add(jobs)
        self.worker.changed = True
        return jobs

    def serve(self, count):
        before = len(self.ended)
        while len(self.ended) < before + count:
            assert self.worker.turn()
        return self.ended[before:]


def test_behind_24_queued_requests_of_one_key_another_keys_is_the_next_to_start(engine):
    queue = Queue(engine)
    batch = queue.ask("batch", 27)
    queue.serve(2)
    queue.worker.turn()
    assert len(queue.worker.waiting) == 24
    [question] = queue.ask("question")
    assert queue.serve(4) == [batch[2], question, batch[3], batch[4]]


def test_cancelled_requests_cost_their_key_no_turn(engine):
    queue = Queue(engine)
    for job in queue.ask("one", 10):
        queue.worker.cancel(job)
    queue.ask("other", 10)
    [again] = queue.ask("one")
    assert again in queue.serve(2)


@pytest.mark.parametrize("seed", range(3))
def test_while_a_key_waits_no_other_starts_more_than_twice_and_each_keeps_its_own_order(engine, seed):
    queue, dice = Queue(engine), random.Random(seed)
    passed = {}
    for _ in range(100):
        if not queue.worker.waiting or dice.random() < 0.5:
            queue.ask(dice.choice("aabc"), dice.choice([1, 1, 4]))
        [job] = queue.serve(1)
        assert not [
            other
            for other in queue.worker.waiting
            if other.scope.owner == job.scope.owner and other.number < job.number
        ]
        for owner in {other.scope.owner for other in queue.worker.waiting}:
            passed.setdefault(owner, []).append(job.scope.owner)
        passed.pop(job.scope.owner, None)
        assert all(starts.count(job.scope.owner) <= 2 for starts in passed.values())


def test_a_queue_that_one_key_has_filled_still_takes_one_request_of_another(engine):
    manager = SlotManager(engine, ServerSettings(max_queue=2), lambda _: None)
    manager.submit([job_of(engine, "batch") for _ in range(3)])
    manager.submit([job_of(engine, "question")])
    for key in ("batch", "question"):
        with pytest.raises(QueueFullError):
            manager.submit([job_of(engine, key)])
