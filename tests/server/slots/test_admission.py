"""No request waits while there is room for it, and none waits for ever."""

import os
import random

import pytest

from server.cache.budget import choose_budget
from server.cache.origin import Origin
from server.cache.store import PromptCache
from server.settings.server import ServerSettings
from server.slots.admission import Offer, Tier, choose
from server.slots.pool import Pool
from server.slots.worker import Worker
from speculative.engine.ledger import Ledger
from speculative.prefix import common_prefix
from speculative.target import Traits
from tests.support.engines import load, random_prompt
from tests.support.slots import Client, assert_as_cold

COLD = Offer()


def ledger(*lengths, forks_share=False, shares=None):
    held = dict(enumerate(lengths))
    return Ledger(Traits(100, 4096, 4096, 4), forks_share, held, held, shares or {})


def test_a_request_alone_always_starts_and_others_need_room_to_grow():
    assert choose([COLD], 4095, ledger(4000), set()) is COLD
    assert choose([COLD], 2000, ledger(1000), {0}) is COLD
    assert choose([COLD], 2000, ledger(2000), {0}) is None


def test_a_state_for_which_there_is_no_room_is_passed_over_for_the_next_best():
    short, long = Offer(Tier.RAM, 100, 200), Offer(Tier.DISK, 300, 3000)
    assert choose([COLD, short, long], 400, ledger(1000), {0}) is long
    assert choose([COLD, short, long], 400, ledger(2000), {0}) is short


def test_a_fork_saves_cells_only_where_it_shares_them():
    fork = Offer(Tier.FORK, 2900, 3000, holder=0)
    assert choose([COLD, fork], 3000, ledger(3000, forks_share=True), {0}) is fork
    assert choose([COLD, fork], 3000, ledger(3000), {0}) is None


def test_an_idle_slot_brings_the_cells_that_it_shares_with_a_running_one():
    idle, shares = Offer(Tier.SLOT, 2900, 3000, holder=1), {0: {1: 2800}, 1: {0: 2800}}
    assert choose([COLD, idle], 3000, ledger(3000, 3000, forks_share=True, shares=shares), {0}) is idle
    assert choose([COLD, idle], 3000, ledger(3000, 1000), {0}) is None


class Traffic:
    """A worker with no thread, turned by hand, so that a seed decides all that happens."""

    def __init__(self, engine, dice, keys=1, **settings):
        settings = ServerSettings(**settings)
        budget = choose_budget(settings, 1 << 30)
        cache = PromptCache(settings, budget, Origin({}, engine.vocabulary.size), engine.traits, lambda: None)
        self.pool = Pool(engine, cache, settings, budget)
        self.worker = Worker(engine, self.pool, cache, lambda _: None)
        self.engine, self.dice, self.jobs, self.doomed = engine, dice, [], set()
        self.stems = [random_prompt(220, seed) for seed in range(3)]
        self.starved, self.waits, self.keys = False, 0, keys
        self.preempt, self.pool.preempt = self.pool.preempt, self.checked_preempt
        self.step, engine.step = engine.step, self.checked_step
        for name in ("save", "restore", "fork", "checkpoint"):
            setattr(engine, name, self.unreliable(getattr(engine, name)))

    def unreliable(self, copy):
        def call(*arguments):
            if self.dice.random() < 0.1:
                raise MemoryError
            return copy(*arguments)

        return call

    def arrive(self):
        dice = self.dice
        prompt = dice.choice(self.stems)[: dice.choice([5, 20, 40, 40, 90, 150, 220])]
        prompt += random_prompt(dice.randrange(1, 9), len(self.jobs))
        fields = {"slot": dice.choice([None] * 5 + [0, 1]), "cache_prompt": dice.random() < 0.9}
        if self.keys > 1:
            fields["owner"] = str(min(dice.randrange(self.keys), dice.randrange(self.keys)))
        client = Client(self.engine.vocabulary, prompt, dice.choice([1, 5, 20, 70]), **fields)
        job = client.job
        job.number = len(self.jobs)
        if dice.random() < 0.1:
            setattr(client, dice.choice(["pick", "progress", "emitted"]), lambda *_: 1 / 0)
            self.doomed.add(job)
        self.jobs.append(job)
        self.worker.add([job])
        self.worker.changed = True

    def cancel(self):
        if candidates := [*self.worker.waiting[:1], *(job for job in self.jobs if not job.ended)]:
            job = self.dice.choice(candidates)
            job.cancelled = True
            self.worker.cancel(job)

    def checked_step(self, work):
        """Admission has just had its turn, unless the last step lacked room."""
        free_to_go = (job for job in self.worker.waiting if job.slot not in self.pool.busy)
        if (first := next(free_to_go, None)) and self.pool.idle and not self.starved:
            self.waits += 1
            assert self.has_no_room(first) or self.shares_text_being_read(first)
        outcomes = self.step(work)
        self.starved = any(outcome.starved for outcome in outcomes)
        return outcomes

    def checked_preempt(self, slot, job):
        assert job.number > min(other.number for other, _ in self.worker.running)
        self.preempt(slot, job)

    def has_no_room(self, job):
        """Counted without the ledger, as if nothing were shared."""
        lengths = [len(job.tokens), *(len(slot.sequence.tokens) for _, slot in self.worker.running)]
        n_ctx = self.engine.traits.n_ctx
        return self.engine.traits.unified and sum(lengths) + len(lengths) * n_ctx // 32 > n_ctx

    def shares_text_being_read(self, job):
        readers = (slot.sequence for _, slot in self.worker.running if not slot.sequence.generating)
        return any(common_prefix(each.tokens, job.tokens) > each.evaluated for each in readers)

    def turn(self):
        assert self.worker.turn() or not self.worker.has_jobs, "The worker would sleep while requests wait"


KINDS = [
    ("llama", {}, {}),
    ("qwen35", {"spec_type": "draft-mtp", "spec_policy": "fixed"}, {}),
    ("gemma3", {}, {"cache_idle_slots": False}),
    ("qwen35", {}, {"cache_ram": 0}),
    ("llama", {"kv_unified": False, "parallel": 2, "ctx_size": 512}, {}),
    ("llama", {}, {"keys": 3}),
    ("qwen35", {}, {"keys": 2}),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TRAFFIC_SEEDS", len(KINDS)))))
def test_under_random_arrivals_cancellations_and_faults_none_waits_in_vain_or_for_ever(models, seed):
    (name, sizes, settings), dice = KINDS[seed % len(KINDS)], random.Random(seed)
    model = models / f"{name}.gguf"
    engine = load(model, **{"ctx_size": 256, "ubatch_size": 32, "spec_type": "none", **sizes})
    traffic = Traffic(engine, dice, **settings)
    while len(traffic.jobs) < 40:
        if len(traffic.worker.waiting) < 4 and dice.random() < 0.2:
            traffic.arrive()
        if dice.random() < 0.02:
            traffic.cancel()
        traffic.turn()
        # New requests keep coming, and still each gets its turn: it has only those before it to wait for.
        assert all(len(traffic.jobs) - job.number < 25 for job in traffic.worker.waiting)
    for _ in range(2000):
        traffic.turn()

    assert not traffic.worker.has_jobs
    assert traffic.waits or not engine.traits.unified
    staying = [job for job in traffic.jobs if not job.cancelled]
    assert [job.listener.endings for job in staying] == [[500 if r in traffic.doomed else "length"] for r in staying]
    served = [job.listener for job in staying if job not in traffic.doomed]
    assert_as_cold(model, *served, ctx_size=256)
