"""/slots, slot files, and the cache as a harness meets it."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from server.cache.format import read_file, write_file
from tests.support.exchanges import refusal
from tests.support.scripted import scripted_engine
from tests.support.servers import running, wait_until
from tests.support.slots import prose

LONG = prose(700)


@pytest.fixture(scope="module")
def hybrid(models):
    return models / "qwen35.gguf"


def serve(model, **settings):
    return running(model=model, ctx_size=4096, **settings)


def ask(server, *turns, system=LONG, key="", **fields):
    """The reply's text, and the share of the prompt that was cached."""
    messages = [{"role": "system", "content": system}]
    messages += [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    body = {"messages": messages, "max_tokens": 12, "temperature": 0, **fields}
    reply = server.http.post("/v1/chat/completions", json=body, headers=bearer(key)).raise_for_status().json()
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], cached / usage["prompt_tokens"]


def act(server, action, filename="a", slot=0, key=""):
    return server.http.post(f"/slots/{slot}?action={action}", json={"filename": filename}, headers=bearer(key))


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


@pytest.mark.parametrize("name", ["qwen35", "gemma3"])
def test_the_chat_template_gives_checkpoints_where_conversations_part(models, name):
    with serve(models / f"{name}.gguf", parallel=1) as server:
        turns = [prose(80, n) for n in range(1, 8)]
        ask(server, *turns)
        ask(server, "x", system="make a title")
        assert ask(server, *turns[:2], "Something else")[1] >= 0.95
        text, cached = ask(server, "q2")
        assert cached >= 0.95
        assert ask(server, "q2", cache_prompt=False) == (text, 0)
        assert ask(server, "q2", system=LONG[:100], cache_salt="other")[1] == 0


def test_choices_read_their_prompt_once(hybrid):
    with serve(hybrid) as server:
        ask(server, "x", n=4, temperature=1)
        assert server.service.slots.stats.prompt_tokens <= 1.2 * len(LONG)


@pytest.fixture(scope="module")
def saved(hybrid, tmp_path_factory):
    """A slot file from a server that has since stopped, and the reply that it gave."""
    folder = tmp_path_factory.mktemp("slots")
    with serve(hybrid, slot_save_path=folder) as server:
        text, _ = ask(server, "x")
        reply = act(server, "save").json()
        assert reply["n_saved"] == server.http.get("/slots").json()[0]["n_tokens"] > len(LONG)
        assert reply["n_written"] == (folder / "a").stat().st_size
    return folder / "a", text


def test_a_slot_restored_after_a_restart_has_its_checkpoints_and_erase_forgets_it(hybrid, saved):
    path, text = saved
    with serve(hybrid, slot_save_path=path.parent) as server:
        restored = act(server, "restore", slot=2).json()
        assert server.service.slots.stats.prompt_tokens == 0
        assert restored["n_restored"] == server.http.get("/slots").json()[2]["n_tokens"]
        assert ask(server, "x") == (text, pytest.approx(1, abs=0.05))
        assert act(server, "erase", slot=2).json()["n_erased"] > len(LONG)
        assert ask(server, "x", system=LONG[:100])[1] == 0


@pytest.mark.parametrize("change", ["state", "setting"])
def test_a_file_whose_state_cannot_be_used_is_evaluated_again(hybrid, saved, tmp_path, change):
    head, snapshot = read_file(saved[0])
    refused = replace(snapshot, state=b"from another llama.cpp") if change == "state" else snapshot
    write_file(tmp_path / "a", head.origin, head.scope, refused)
    with serve(hybrid, slot_save_path=tmp_path, **({"cache_type_k": "q8_0"} if change == "setting" else {})) as server:
        assert act(server, "restore").json()["n_restored"] == len(head.tokens)
        assert server.service.slots.stats.prompt_tokens == len(head.tokens)
        assert ask(server, "x") == (saved[1], pytest.approx(1, abs=0.05))


def test_bad_names_files_and_slots_are_refused_and_cost_nothing(models, saved, tmp_path):
    folder = tmp_path / "slots"
    (folder / "folder").mkdir(parents=True)
    (tmp_path / "outside").write_text("mine")
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "foreign").write_bytes(saved[0].read_bytes())
    (folder / "damaged").write_bytes(saved[0].read_bytes()[:-1])
    with serve(models / "llama.gguf", slot_save_path=folder) as server:
        ask(server, "x", system=LONG[:100])
        names = ["../outside", str(tmp_path / "outside"), "..", "", "a/b", "a\\b", "a\0", "é" * 128, "link", "folder"]
        for name in names:
            assert [act(server, action, name).status_code for action in ("save", "restore")] == [400, 400], name
        for name, cause in (("foreign", "another model"), ("damaged", "not as long"), ("absent", "No such file")):
            assert cause in act(server, "restore", name).json()["error"]["message"]
        for action, slot in (("save", 4), ("save", -1), ("save", 1), ("copy", 0)):
            assert act(server, action, slot=slot).status_code == 400
        assert act(server, "save", "my café 1.bin").status_code == 200
        assert ask(server, "x", system=LONG[:100])[1] > 0.95
    assert (tmp_path / "outside").read_text() == "mine"


def test_id_slot_chooses_the_slot(hybrid):
    with serve(hybrid) as server:
        ask(server, "x", system="Hello", id_slot=2)
        assert [slot["state"] for slot in server.http.get("/slots").json()] == ["empty", "empty", "cached", "empty"]


@pytest.mark.parametrize("pressure", [False, True])
@pytest.mark.parametrize("slot", [0, 3])
def test_an_action_gets_the_conversation_that_was_sent_to_its_slot_whatever_ran_since(hybrid, tmp_path, slot, pressure):
    with running(model=hybrid, ctx_size=512, slot_save_path=tmp_path) as server:
        ask(server, "x", system=LONG[: 300 if pressure else 100], id_slot=slot)
        length = server.http.get("/slots").json()[slot]["n_tokens"]
        ask(server, "x", system=LONG[:60] + prose(200 if pressure else 20, 1))
        assert server.http.get("/slots").json()[slot]["state"] == ("empty" if pressure else "cached")
        assert act(server, "save", slot=slot).json()["n_saved"] == length
        assert act(server, "erase", slot=slot).json()["n_erased"] == length
        assert ask(server, "x", system=LONG[: 300 if pressure else 100])[1] < 0.6


def test_without_their_flags_the_routes_say_so(hybrid):
    with serve(hybrid, slots=False) as server:
        assert "--slot-save-path" in act(server, "save").json()["error"]["message"]
        assert "--no-slots" in server.http.get("/slots").json()["error"]["message"]


def test_an_action_waits_for_the_slots_request(models, tmp_path):
    engine = scripted_engine(models / "llama.gguf", lambda _: "a" * 4000, seconds_per_pass=0.03, parallel=1)
    with running(engine, slot_save_path=tmp_path) as server, ThreadPoolExecutor() as pool:
        body = {"prompt": "Hello", "max_tokens": 4000, "stream": True, "ignore_eos": True, "speculative": False}
        with server.http.stream("POST", "/v1/completions", json=body):
            wait_until(lambda: server.http.get("/slots").json()[0].get("n_decoded"))
            assert server.http.get("/slots?fail_on_no_slot=1").status_code == 503
            saving = pool.submit(act, server, "save")
            assert server.http.get("/slots").json()[0]["state"] == "generating"
        assert saving.result().json()["n_saved"] == server.http.get("/slots").json()[0]["n_tokens"]


def test_one_key_cannot_see_reuse_save_erase_or_restore_anothers_slot(hybrid, tmp_path):
    with serve(hybrid, api_key=("one", "two"), slot_save_path=tmp_path, parallel=1) as server:
        system = LONG[:100]
        empty = server.http.get("/slots", headers=bearer("two")).json()
        ask(server, "x", system=system, key="one")
        assert server.http.get("/slots", headers=bearer("two")).json() == empty
        assert server.http.get("/slots", headers=bearer("one")).json()[0]["state"] == "cached"
        assert act(server, "save", key="two").status_code == 400
        assert act(server, "erase", key="two").json()["n_erased"] == 0
        assert act(server, "save", key="one").status_code == 200
        assert act(server, "restore", key="two").status_code == 400
        assert ask(server, "x", system=system, key="two")[1] == 0
        assert act(server, "save", key="two").status_code == 200
        assert len(list(tmp_path.glob("*/a"))) == 2
        assert act(server, "restore", key="one").status_code == 200
        assert ask(server, "x", system=system, key="two")[1] > 0.8


def test_saving_replaces_only_a_slot_file(models, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF and its weights")
    (tmp_path / "empty").touch()
    with serve(models / "llama.gguf", slot_save_path=tmp_path) as server:
        ask(server, "x", system=LONG[:100])
        for name in ("model.gguf", "empty"):
            assert "not a slot file" in refusal(act(server, "save", name))["message"]
        assert [act(server, "save").status_code for _ in range(2)] == [200, 200]
        os.mkfifo(tmp_path / "pipe")
        assert [act(server, action, "pipe").status_code for action in ("save", "restore")] == [400, 400]
    assert (tmp_path / "model.gguf").read_bytes() == b"GGUF and its weights"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "empty", "model.gguf", "pipe"]
