"""Who is in memory, with stand-ins for the processes, so that a seed decides all that happens."""

import asyncio
import random
from dataclasses import replace

import pytest

from server.errors import RequestError
from server.router import loader, memory
from server.router.calls import ChildGoneError
from server.router.catalog import Entry
from server.router.loader import Loader
from server.router.memory import HOST, Need
from server.router.model import Model
from server.router.presets import PresetOnly
from server.settings.server import ServerSettings
from speculative.engine import loading
from speculative.fit.machine import MIB, Device
from tests.server.editors.reference import MINILM, imported

SETTINGS = ServerSettings(max_queue=100)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


class World:
    """`sizes` gives each model its bytes in RAM and on a device. Each has room for 100."""

    def __init__(self, monkeypatch, most, **sizes):
        self.sizes, self.children, self.loads, self.most = sizes, [], [], most
        self.models = {
            name: Model([Entry(name, "preset", SETTINGS, PresetOnly(pin=name == "pinned"))]) for name in sizes
        }
        monkeypatch.setattr(loader, "Child", lambda *arguments: StandIn(self, *arguments))
        monkeypatch.setattr(loader, "host_memory", lambda: (100, 100))
        self.loader = Loader(most, lambda _: None)
        self.loader.start()

    @property
    def loaded(self):
        return sorted(child.name for child in self.children if child.card)

    def taken(self, place):
        return sum(self.sizes[name][place] for name in self.loaded)

    async def ask(self, name, length=1):
        async with self.loader.holding(self.models[name], "") as child:
            assert child.name == name and child.card
            await turns(length)
            assert not child.stopping


class StandIn:
    def __init__(self, world, entries, responses, on_exit):
        [entry], self.cause = entries, ""
        self.world, self.name, self.responses, self.on_exit = world, entry.name, responses, on_exit
        self.host_bytes, self.device_bytes = world.sizes[entry.name]
        self.places = {HOST, *["GPU"] * bool(self.device_bytes)}
        self.card, self.stopping, self.exit_code, self.pid, self.exited = None, False, None, 0, asyncio.Event()
        world.children.append(self)

    async def introduce(self):
        await turns(2)

    async def measure(self):
        await turns(1)
        if self.name == "broken":
            self.end(1)
        if self.exited.is_set():
            raise ChildGoneError
        crowded = self.device_bytes and self.world.taken(1) + self.device_bytes > 100
        return Need(frozenset(), frozenset(["GPU"] if crowded else []), self.host_bytes)

    async def load(self, scales):
        await self.measure()
        self.card = {"id": self.name}
        self.world.loads.append(self.world.loaded)

    def stop(self):
        self.stopping = True
        asyncio.get_running_loop().call_soon(self.end, 0)

    def end(self, code):
        if not self.exited.is_set():
            self.exit_code = code
            self.world.children.remove(self)
            self.exited.set()
            self.on_exit()


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_the_model_used_longest_ago_leaves_but_only_from_where_memory_is_short(monkeypatch):
    async def scenario():
        world = World(monkeypatch, 0, cpu=(50, 0), a=(5, 40), b=(5, 40), c=(5, 40), ram=(45, 0), huge=(500, 500))
        for name in ("cpu", "a", "b", "a", "c"):
            await world.ask(name)
        assert world.loaded == ["a", "c", "cpu"]
        await world.ask("ram")
        assert world.loaded == ["a", "c", "ram"]
        await world.ask("huge")
        assert world.loaded == ["huge"]

    run(scenario)


def test_a_model_that_is_always_busy_still_makes_room(monkeypatch):
    async def scenario():
        world = World(monkeypatch, 1, busy=(1, 0), other=(1, 0))

        async def hammer(length):
            while True:
                await world.ask("busy", length)

        hammers = [asyncio.create_task(hammer(length)) for length in (7, 11, 13)]
        await turns(100)
        other = asyncio.create_task(world.ask("other"))
        await turns(100)
        assert other.done() and world.loads == [["busy"], ["other"], ["busy"]]
        assert not any(task.done() for task in hammers)

    run(scenario)


def test_neither_a_client_that_leaves_nor_a_broken_model_costs_another_its_place(monkeypatch):
    async def scenario():
        world = World(monkeypatch, 1, a=(1, 0), b=(1, 0), broken=(1, 0))
        long = asyncio.create_task(world.ask("a", 200))
        leaving = asyncio.create_task(world.ask("b"))
        await turns(50)
        held_up = asyncio.create_task(world.ask("a"))
        await turns(20)
        assert not held_up.done()
        leaving.cancel()
        await held_up
        assert not long.done()
        await long
        with pytest.raises(RequestError, match="broken could not be loaded"):
            await world.ask("broken")
        assert world.loads == [["a"]] and world.loaded == ["a"] and world.models["broken"].failures == 1

    run(scenario)


@pytest.mark.parametrize("seed", range(20))
def test_under_random_requests_cancellations_and_kills_all_are_served_within_the_limits(monkeypatch, seed):
    async def scenario():
        dice = random.Random(seed)
        world = World(monkeypatch, 1 + seed % 3, a=(60, 0), b=(30, 60), c=(30, 60), d=(10, 10))
        tasks, last_kill = [], 0
        for step in range(200):
            tasks.append(asyncio.create_task(world.ask(dice.choice("aabcd"), dice.choice([1, 3, 30]))))
            if dice.random() < 0.2:
                dice.choice(tasks[-8:]).cancel()
            if world.children and step > last_kill + 20 and dice.random() < 0.1:
                last_kill = step
                dice.choice(world.children).end(-9)
            await turns(dice.randrange(8))
            assert len(world.loaded) <= world.most and max(world.taken(0), world.taken(1)) <= 100
            assert all(task.done() for task in tasks[:-100])
        await asyncio.wait(tasks)
        assert not [task.exception() for task in tasks if not task.cancelled() and task.exception()]
        assert not any(model.holders or model.waiting for model in world.models.values())
        await world.loader.stop()
        assert not world.children

    run(scenario)


def test_a_model_is_crowded_when_its_layers_and_the_least_context_do_not_fit_a_device(models, monkeypatch):
    settings, machine = ServerSettings(model=models / "llama.gguf", fit_target="0"), loading.survey()

    def need(free):
        card = Device("CUDA0", "A card", free, 1000 * MIB, "CUDA0")
        monkeypatch.setattr(loading, "survey", lambda *_: replace(machine, devices=(card,)))
        return memory.measure(settings)

    assert need(1000 * MIB).lacks(1000 * MIB) == set()
    assert need(1000 * MIB).lacks(0) == {HOST}
    assert need(MIB // 8).lacks(1000 * MIB) == {"CUDA0"}


def test_an_embedding_model_needs_no_room_for_slots():
    settings = ServerSettings(model=imported(MINILM), parallel=8, fit_ctx=1 << 20)
    assert memory.measure(settings).host_bytes == memory.planned_host_bytes(settings) < 100 * MIB


def test_a_model_that_asks_for_its_whole_context_needs_room_for_all_of_it(models):
    whole = ServerSettings(model=models / "llama.gguf", ctx_size=0, fit_ctx=256)
    least = memory.measure(whole.model_copy(update={"ctx_size": None}))
    assert least.host_bytes < memory.measure(whole).host_bytes == memory.planned_host_bytes(whole)


def test_a_pinned_model_leaves_neither_for_a_place_nor_for_memory_nor_after_its_keep_alive(monkeypatch):
    async def run():
        world = World(monkeypatch, 1, pinned=(30, 0), a=(40, 0), b=(90, 0))
        world.loader.keep_alive(world.models["pinned"], 0)
        for name in ("a", "pinned", "b", "a"):
            await world.ask(name)
            await turns(20)
        assert world.loads == [["a"], ["a", "pinned"], ["b", "pinned"], ["a", "pinned"]]

    asyncio.run(run())
