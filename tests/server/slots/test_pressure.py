"""Sequences that together outgrow the shared context."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from speculative import SamplingParams
from tests.support.engines import random_prompt
from tests.support.slots import assert_as_cold, managing, prose


def test_32_requests_16_at_a_time_in_room_for_two_all_give_their_solo_text(models):
    model = models / "qwen35.gguf"
    with managing(model, ctx_size=256, parallel=16, kv_unified=True) as rig, ThreadPoolExecutor(16) as users:
        assert 2 * 120 <= rig.engine.traits.n_ctx < 3 * 120
        clients = list(users.map(lambda n: rig.ask(random_prompt(50, n), 70), range(32)))
        assert rig.stats.parkings > 0
    assert {(client.usage.prompt_tokens, client.usage.completion_tokens) for client in clients} == {(50, 70)}
    assert_as_cold(model, *clients)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("gemma3", {}),
        ("qwen35", {}),
        ("qwen35", {"cache_ram": 0}),
        ("qwen35", {"cache_prompt": False}),
    ],
)
def test_the_youngest_is_parked_and_resumes_with_the_same_sampled_text(models, name, settings):
    model = models / f"{name}.gguf"
    with managing(model, ctx_size=256, **settings) as rig:
        params = [SamplingParams(temperature=1.0, seed=n, ignore_eos=True) for n in range(2)]
        old, young = rig.together(*(rig.client(random_prompt(40, n), 150, params[n]) for n in range(2)))
        assert rig.stats.parkings == 1
        evaluated_again = rig.stats.prompt_tokens - 80
        assert evaluated_again > 40 if settings.get("cache_ram") == 0 else evaluated_again < 20
        assert sum((old.usage.drafted + young.usage.drafted).values()) == rig.engine.totals.tokens.drafted.total()
    assert (young.usage.prompt_tokens, young.cached, young.usage.completion_tokens) == (40, 0, 150)
    assert young.steps[-1].processed == 40
    assert_as_cold(model, old, young)


def test_idle_caches_go_before_any_request_is_parked(models):
    with managing(models / "llama.gguf", ctx_size=512, cache_idle_slots=False) as rig:
        idle = rig.chat(prose(250), "Hi")
        rig.ask(idle)
        rig.together(*(rig.client(random_prompt(40, n), 150) for n in range(2)))
        assert rig.stats.parkings == 0
        assert rig.ask(idle).share_cached > 0.95


def test_a_request_that_needs_the_whole_context_is_not_passed_by_small_ones(models):
    with managing(models / "llama.gguf", ctx_size=256) as rig:
        order = []
        note = lambda client: client in order or order.append(client)  # noqa: E731
        sizes = [20, 240, 20, 20]
        clients = rig.together(*(rig.client(random_prompt(n, i), 30, on_tokens=note) for i, n in enumerate(sizes)))
    assert order == list(clients)
    assert (clients[1].endings, len(clients[1].reply)) == (["length"], 16)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_choices_that_cannot_all_fit_take_turns_on_one_reading(models, name):
    model = models / f"{name}.gguf"
    with managing(model, ctx_size=512) as rig:
        chat = rig.chat(prose(380), "Hi")
        clients = rig.together(*(rig.client(chat, 60, SamplingParams(seed=n, ignore_eos=True)) for n in range(4)))
        assert rig.stats.prompt_tokens < 1.2 * len(chat.tokens)
    assert_as_cold(model, *clients)
