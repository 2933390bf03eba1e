"""Loading, sleeping, reloading and stopping, with real children."""

import numpy as np
import pytest

from tests.server.editors.reference import MINILM, imported
from tests.support.exchanges import CHAT, chat, chat_body, data_of, finish_reasons, ok, refusal, sdk
from tests.support.routers import child_of, folder_of, has_ended, router, statuses, wait_for_status
from tests.support.servers import wait_until
from tests.support.slots import prose


def test_a_single_model_sleeps_while_it_is_watched_and_wakes_with_its_prompt(models, tmp_path):
    flags = ("-m", models / "llama.gguf", "--sleep-idle-seconds", 1, "--cache-dir", tmp_path / "cache")
    with router(tmp_path, *flags) as server:
        first, child = chat(server, prose(500), max_tokens=2), child_of(server, "model")
        wait_until(lambda: ok(server.http.get("/props"))["is_sleeping"] and has_ended(child))
        for path in ("/health", "/status", "/slots", "/metrics"):
            assert server.http.get(path).status_code == 200
        assert ok(server.http.get("/v1/models"))["data"][0]["id"] == first["model"] == "llama.gguf"
        assert server.log.count("Loading model in") == 1
        assert chat(server, prose(500), max_tokens=2)["timings"]["cache_n"] > 500


def test_a_single_model_that_cannot_load_ends_the_server_with_the_cause(tmp_path):
    with router(tmp_path, "-m", "missing.gguf", "--sleep-idle-seconds", 1, wait=False) as server:
        assert server.process.wait(120) == 1
        assert "missing.gguf does not exist" in server.log


def test_presets_load_on_startup_reload_and_tell_their_events(models, tmp_path):
    preset = tmp_path / "models.ini"
    (tmp_path / "bad.gguf").write_bytes(b"GGUF, and no more")
    text = f"[a]\nm = {models}/llama.gguf\nload-on-startup = 1\nnp = 1\n[bad]\nm = {tmp_path}/bad.gguf\n"
    preset.write_text(text)
    with router(tmp_path, "--models-preset", preset, "--models-max", 1, "--no-models-autoload") as server:
        http = server.http
        wait_for_status(server, "a", "loaded")
        assert refusal(http.post(CHAT, json=chat_body(model="bad")))["code"] == "model_not_loaded"
        assert refusal(http.post(f"{CHAT}?autoload=1", json=chat_body(model="bad")), 500)["code"] == "model_failed"
        preset.write_text(text + "oops")
        assert "line 7" in refusal(http.get("/models?reload=1"))["message"]
        assert statuses(server) == {"a": "loaded", "bad": "unloaded"}

        preset.write_text(f"[a]\nm = {models}/llama.gguf\nnp = 2\n")
        with http.stream("GET", "/models/sse") as stream:
            events = data_of(stream.iter_lines())
            assert [card["id"] for card in ok(http.get("/models?reload=1"))["data"]] == ["a"]
            assert next(events)["event"] == "models_reload"
            assert next(events)["data"] == {"status": "unloaded"}
            ok(http.post("/models/load", json={"model": "a"}))
            assert [next(events)["data"]["status"] for _ in range(2)] == ["loading", "loaded"]
        assert ok(http.get("/props?model=a"))["total_slots"] == 2


def test_sigterm_lets_a_stream_finish_and_saves_the_cache(models, tmp_path):
    folder = folder_of(models, tmp_path / "models", "llama")
    flags = ("--cache-dir", tmp_path / "cache", "--cache-write-delay", 600, "--shutdown-timeout", 100)
    with router(tmp_path, "--models-dir", folder, *flags) as server:
        body = chat_body(prose(500), model="llama", max_tokens=1500, ignore_eos=True, stream=True)
        with server.http.stream("POST", CHAT, json=body) as reply:
            child = child_of(server, "llama")
            server.process.terminate()
            assert finish_reasons(data_of(reply.iter_lines())) == ["length"]
        assert server.process.wait(120) == 0 and has_ended(child) and "Traceback" not in server.log
        assert list(tmp_path.glob("cache/llama-*/*.forerun"))


def test_a_chat_model_and_an_embedding_model_serve_one_client_through_one_port(smollm, tmp_path):
    preset = tmp_path / "models.ini"
    preset.write_text(f"[chat]\nm = {smollm}\n[embed]\nm = {imported(MINILM)}\n")
    with router(tmp_path, "--models-preset", preset) as server:
        client, notes = sdk(server), ["The train leaves at noon.", "Our cat is called Pepper."]
        question = "What is our cat called?"
        vectors = client.embeddings.create(model="embed", input=[*notes, question], encoding_format="float")
        *known, asked = (each.embedding for each in vectors.data)
        messages = [{"role": "user", "content": f"{notes[np.argmax(np.dot(known, asked))]} {question}"}]
        reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=20)
        assert "Pepper" in reply.choices[0].message.content
        assert statuses(server) == {"chat": "loaded", "embed": "loaded"}


@pytest.mark.parametrize("state", ["loaded", "loading"])
def test_a_child_that_hangs_is_ended_and_replaced(models, tmp_path, state):
    folder = folder_of(models, tmp_path / "models", "llama", "qwen35")
    with router(tmp_path, "--models-dir", folder, "--models-max", 1) as server:
        ok(server.http.post("/models/load", json={"model": "llama"}))
        wait_until(lambda: "Loading llama in" in server.log and statuses(server)["llama"] == state)
        child = child_of(server, "llama")
        child.suspend()

        assert server.http.get("/metrics").is_success and not has_ended(child)
        assert [chat(server, model=name, max_tokens=1)["model"] for name in ("qwen35", "llama")] == ["qwen35", "llama"]
        assert has_ended(child) and "no longer answers" in server.log
