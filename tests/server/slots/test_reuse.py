"""What is reused, from where, and that it never changes the answer."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from server.slots import checkpointer
from speculative.fit.plan import Plan
from tests.support.cache_scenarios import SCENARIOS
from tests.support.engines import random_prompt
from tests.support.servers import wait_until
from tests.support.slots import assert_as_cold, managing, prose

LONG = prose(700)
KINDS = ["llama", "qwen35", "gemma3"]


@pytest.fixture
def hybrid(models):
    return models / "qwen35.gguf"


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_cache_keeps_its_promises(models, tmp_path, name, scenario):
    model = models / f"{name}.gguf"
    assert_as_cold(model, *scenario(model, LONG, tmp_path))


def test_a_request_for_a_slot_goes_on_from_it_though_another_holds_a_little_more(models):
    with managing(models / "gemma3.gguf", parallel=2) as rig:
        first = random_prompt(700)
        rig.ask(first, 1, slot=1)
        rig.ask(first + random_prompt(10, 1), 12, slot=0)
        assert rig.ask(first + random_prompt(10, 1) + random_prompt(5, 2), 1, slot=1).cached == len(first)


def test_a_purely_recurrent_model_resumes_with_the_logits_of_a_cold_run(models):
    with managing(models / "mamba2.gguf", parallel=1) as rig:
        for question in ("One?", "Two?"):
            rig.ask(random_prompt(40), 1)
            warm = rig.ask(rig.chat(LONG, question), 1)
        cold = rig.ask(rig.chat(LONG, "Two?"), 1, cache_prompt=False)
    assert (warm.share_cached > 0.95, cold.cached) == (True, 0)
    assert np.abs(warm.first_logits - cold.first_logits).max() < 0.003


@pytest.mark.parametrize("tier", ["slot", "fork", "ram", "disk"])
@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_mtp_drafts_the_same_after_a_hit_as_without(models, tmp_path, name, tier):
    settings = {"spec_type": "draft-mtp", "spec_policy": "fixed", "cache_dir": tmp_path}
    if tier == "ram":
        settings["parallel"] = 1
    if name == "gemma4":
        settings["spec_draft_model"] = models / "gemma4-assistant.gguf"
    model, system = models / f"{name}.gguf", LONG[:200]
    if tier == "disk":
        with managing(model, **settings) as rig:
            rig.ask(rig.chat(system, "First?"))
    with managing(model, **settings) as rig:
        first, warm = rig.client(rig.chat(system, "First?")), rig.client(rig.chat(system, "Second?"), 60)
        if tier in ("slot", "ram"):
            rig.together(first)
        if tier == "ram":
            rig.ask(random_prompt(30))
        rig.together(*([first, warm] if tier == "fork" else [warm]))
        assert rig.stats.cached_tokens == {tier: warm.cached}
        cold = rig.ask(rig.chat(system, "Second?"), 60, cache_prompt=False)
        assert not rig.engine.totals.drafter_faults
    assert warm.cached >= 200
    assert cold.usage.accepted["draft-mtp"] > 0
    assert (warm.reply, warm.usage.drafted, warm.usage.accepted) == (
        cold.reply,
        cold.usage.drafted,
        cold.usage.accepted,
    )


@pytest.mark.parametrize("name", KINDS)
def test_a_reply_sent_back_is_a_hit_up_to_where_it_differs(models, name):
    model = models / f"{name}.gguf"
    with managing(model, spec_type="none") as rig:
        chat = rig.chat(LONG[:100], "Go on.")
        reply = rig.ask(chat, 300).reply
        whole = rig.ask(chat.then(reply, "More."))
        changed = rig.ask(chat.then([*reply[:280], 35, 35], "More."))
    assert whole.cached == len(chat.tokens) + 299
    assert len(chat.tokens) + 280 - (0 if name == "llama" else 128) <= changed.cached <= len(chat.tokens) + 280
    assert_as_cold(model, whole, changed)


def test_where_two_prompts_parted_a_third_resumes(hybrid):
    shared = random_prompt(300)
    with managing(hybrid) as rig:
        _, second, third = (rig.ask([*shared, 40 + n, *random_prompt(400, n)]) for n in range(3))
    assert (second.cached, third.cached) == (0, 300)
    assert_as_cold(hybrid, third)


def test_one_text_with_another_question_at_its_end_is_mostly_cached(hybrid):
    with managing(hybrid) as rig:
        _, second = (rig.ask(rig.chat("Be brief.", LONG + question)) for question in ("Who wrote it?", "Is it true?"))
    assert second.share_cached > 0.9


@pytest.mark.parametrize("settings", [{}, {"cache_ram": 0}, {"parallel": 2, "kv_unified": False, "cache_ram": 0}])
def test_a_prompt_that_shares_only_a_short_prefix_spares_the_long_conversation(models, settings):
    with managing(models / "llama.gguf", **settings) as rig:
        main = rig.chat(LONG, "Hi")
        reply = rig.ask(main).reply
        for n in range(6):
            assert rig.ask(rig.chat(LONG[:60] + prose(30, n + 1), "Hi")).cached >= 60
        assert rig.ask(main.then(reply, "And?")).cached >= len(main.tokens)


def test_a_conversation_that_goes_on_is_never_copied(hybrid, monkeypatch):
    with managing(hybrid) as rig:
        saves = []
        monkeypatch.setattr(rig.engine, "save", saves.append)
        chat = rig.chat(LONG[:200], "Hi")
        for turn in range(4):
            reply = rig.ask(chat, 40).reply
            # Templates often leave part of a reply out of the history, such as its reasoning.
            chat = chat.then(reply if turn % 2 else "Done.", "And?")
        assert saves == []


def test_idle_slots_leave_a_unified_context_when_a_request_starts(models):
    with managing(models / "llama.gguf", cpu_kernels="ggml") as rig:
        rig.together(*(rig.client(random_prompt(100, n)) for n in range(4)))
        rig.ask(random_prompt(50, 9), 1)
        cache = rig.status()["cache"]
    assert (cache["cells_used"], cache["ram"]["entries"]) == (50, 4)


@pytest.mark.parametrize("other", [{"owner": "b"}, {"cache_salt": "b"}, {"owner": "", "cache_salt": "a"}])
def test_nothing_is_shared_between_owners_or_salts(hybrid, tmp_path, other):
    mine, others = {"owner": "a"}, {"owner": "a", **other}
    with managing(hybrid, cache_dir=tmp_path) as rig:
        chats = [rig.chat(prose(100, n), "Hi") for n in range(4)]
        rig.together(rig.client(chats[0], **mine), rig.client(chats[0], **others))
        for chat, scope in ((1, mine), (1, others), (2, mine), (3, mine), (2, others)):
            rig.ask(chats[chat], **scope)
        assert not rig.stats.cached_tokens
    with managing(hybrid, cache_dir=tmp_path) as rig:
        assert rig.ask(chats[3], **others).cached == 0
        assert rig.ask(chats[3], **mine).cached > 100


def test_cache_prompt_false_reuses_nothing_and_harms_nothing(hybrid):
    with managing(hybrid, parallel=1) as rig:
        chat = rig.chat(LONG[:200], "Hi")
        assert [rig.ask(chat, cache_prompt=wish).cached > 0 for wish in (True, False, True)] == [False, False, True]


@pytest.mark.parametrize(("name", "limit", "most"), [("qwen35", 3, 3), ("qwen35", 0, 0), ("llama", 32, 0)])
def test_checkpoints_stay_within_their_count(models, name, limit, most):
    with managing(models / f"{name}.gguf", ctx_checkpoints=limit) as rig:
        chat, counts = rig.chat(LONG[:300], "Hi"), []
        for turn in range(6):
            chat = chat.then(rig.ask(chat).reply, prose(40, turn))
            counts.append(rig.status()["slots"][0]["n_checkpoints"])
        assert max(counts) == most
        assert rig.ask(rig.chat(LONG[:300], "Another")).cached >= (300 if limit else 0)


def test_500_conversations_stay_within_the_budgets(hybrid, tmp_path):
    limits = {"cache_ram": 2, "cache_disk": 3, "checkpoint_ram": 1}
    with managing(hybrid, cache_dir=tmp_path, spec_type="none", **limits) as rig:
        for batch in range(125):
            rig.together(*(rig.client(random_prompt(24, 4 * batch + n), 1) for n in range(4)))
            cache = rig.status()["cache"]
            assert cache["ram"]["bytes"] <= 2 << 20
            assert cache["disk"]["bytes"] <= 3 << 20
        assert cache["ram"]["bytes"] > 1 << 20
        assert rig.ask(random_prompt(24, 490)).cached > 0
    assert 2 << 20 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3 << 20


def test_a_state_too_large_for_the_machine_is_never_copied(models, tmp_path, monkeypatch, caplog):
    with managing(models / "llama.gguf", parallel=1) as rig:
        rig.ask(random_prompt(200), 1)
        rig.ask(random_prompt(20, 1), 1)
        size_of_200 = rig.status()["cache"]["ram"]["bytes"]
    monkeypatch.setattr(Plan, "spare_ram", size_of_200)
    with managing(models / "llama.gguf", parallel=1, cache_dir=tmp_path) as rig:
        save, saved = rig.engine.save, []
        monkeypatch.setattr(rig.engine, "save", lambda seq: saved.append(seq.evaluated) or save(seq))
        for length in (200, 40, 30):
            rig.ask(random_prompt(length, length), 1)
        assert saved == [40]
    assert "200 tokens of slot 0 are not copied" in caplog.text


def test_checkpoints_stay_within_their_bytes(hybrid):
    with managing(hybrid, checkpoint_ram=1, spec_type="none", ubatch_size=64) as rig:
        chats = [rig.chat(prose(40, n), "Hi") for n in range(4)]
        for turn in range(12):
            chats = [chat.then("Yes.", prose(10, turn)) for chat in chats]
        sizes = []
        note = lambda _: sizes.append(rig.status()["cache"]["checkpoint_bytes"])  # noqa: E731
        rig.together(*(rig.client(chat, 1, on_progress=note) for chat in chats))
    assert 0.9 * 2**20 < max(sizes) <= 2**20


def test_checkpoints_that_are_slow_to_copy_are_taken_only_at_the_likeliest_places(hybrid, monkeypatch):
    with managing(hybrid, spec_type="none", ubatch_size=64) as rig:
        take, taken, clock = rig.engine.checkpoint, [], itertools.count()
        monkeypatch.setattr(rig.engine, "checkpoint", lambda seq: taken.append(seq.evaluated) or take(seq))
        monkeypatch.setattr(checkpointer, "TIMED_BYTES", 1)
        # By this clock, each copy takes 1000 seconds.
        monkeypatch.setattr(checkpointer, "time", SimpleNamespace(perf_counter=lambda: 1000.0 * next(clock)))
        chat = rig.chat(LONG[:100], "Hi")
        for turn in range(8):
            chat = chat.then(prose(20, turn), prose(20, turn))
        rig.ask(chat, 150)
    assert len(taken) == 4
    assert (taken[0], taken[-1]) == (chat.boundaries[1], chat.boundaries[-1])


@pytest.mark.parametrize("kernels", ["auto", "ggml"])
def test_a_request_that_replaces_a_conversation_after_a_pause_waits_for_no_copy(models, kernels):
    with managing(models / "llama.gguf", parallel=1, cache_write_delay=0, cpu_kernels=kernels) as rig:
        chat = rig.chat(prose(400), "Hi")
        rig.ask(chat)
        wait_until(lambda: rig.status()["cache"]["ram"]["entries"], "the copy")
        save, copied, before_first_token = rig.engine.save, [], []
        rig.engine.save = lambda sequence: copied.append(sequence.evaluated) or save(sequence)
        rig.ask(rig.chat("A title", "Hi"), 1, on_tokens=lambda _: before_first_token.append(len(copied)))
        assert before_first_token == [0]
        assert rig.ask(chat).share_cached > 0.99


def test_a_copy_in_a_pause_does_not_push_out_the_other_conversation(models):
    with managing(models / "llama.gguf", parallel=1, cache_write_delay=0) as rig:
        chats = [rig.chat(prose(400, seed), "Hi") for seed in range(2)]
        rig.ask(chats[0])
        rig.manager._cache.ram.limit = 1.5 * wait_until(lambda: rig.status()["cache"]["ram"]["bytes"], "the copy")
        rig.ask(chats[1])
        wait_until(lambda: rig.manager._backups.offered_to_ram, "the pause")
        assert rig.ask(chats[0]).share_cached > 0.99


def test_idle_slots_stay_where_their_cells_slow_no_pass(models):
    with managing(models / "llama.gguf") as rig:
        rig.ask(rig.chat(prose(400), "Hi"))
        rig.ask(rig.chat("A title", "Hi"))
        assert (rig.status()["cache"]["cells_used"] > 400) == rig.engine.description["cpu_kernels"]["same_bits"]
