"""A router as Ollama's users meet it: models that are just there, presets of one file, and keep_alive."""

import shutil

import ollama
import pytest

from tests.support.exchanges import CHAT, chat, chat_body, ok, refusal, user
from tests.support.models.variants import variant
from tests.support.ollama_store import store_model
from tests.support.routers import child_of, has_ended, router, statuses, wait_for_status
from tests.support.servers import wait_until
from tests.support.slots import prose

LIBRARY = "registry.ollama.ai/library"
SHORT = {"num_predict": 2}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    llama, store = models / "llama.gguf", home / "store"
    store_model(store, f"{LIBRARY}/small/latest", model=llama)
    store_model(store, f"{LIBRARY}/pirate/v1", model=llama, system=b"Arr.", params={"top_p": 0.25, "stop": ["a,b"]})
    store_model(store, f"{LIBRARY}/other/latest", model=models / "qwen35.gguf")
    store_model(
        store, f"{LIBRARY}/alien/latest", model=variant(llama, home / "a.gguf", tensors={"output_norm.weight": None})
    )
    (home / "models.ini").write_text("[small]\ndefault = on")
    flags = ("--models-from", store, "--models-preset", home / "models.ini", "--models-max", 1)
    with router(home, *flags) as server:
        server.home, server.client = home, ollama.Client(server.url, trust_env=False)
        yield server


def loaded(server):
    return [each.model for each in server.client.ps().models]


def test_listing_and_showing_load_nothing(server):
    shown = server.client.show("pirate:v1")

    assert [each.model for each in server.client.list().models] == [
        "alien:latest",
        "other:latest",
        "pirate:v1",
        "small:latest",
    ]
    assert (shown.capabilities[:2], "0.25" in shown.parameters, "im_start" in shown.template) == (
        ["completion", "tools"],
        True,
        True,
    )
    assert server.client.generate("other", keep_alive=0).done_reason == "unload"
    assert (loaded(server), "Loading" in server.log) == ([], False)


def test_two_presets_of_one_file_take_turns_with_no_load_and_find_the_prompt_cached(server):
    messages = [{"role": "system", "content": prose(500)}, user("So?")]
    replies = [
        ok(server.http.post(CHAT, json={"model": name, "messages": messages, "max_tokens": 1, "verbose": True}))
        for name in ("small", "pirate:v1", "SMALL:latest")
    ]

    assert [reply["model"] for reply in replies] == ["small:latest", "pirate:v1", "small:latest"]
    assert [reply["timings"]["cache_n"] > 500 for reply in replies] == [False, True, True]
    assert [reply["__verbose"]["generation_settings"]["top_p"] == 0.25 for reply in replies] == [
        False,
        True,
        False,
    ]
    prompts = [
        ok(server.http.post("/apply-template", json=chat_body(model=name)))["prompt"] for name in ("small", "pirate:v1")
    ]
    assert ["Arr." in prompt for prompt in prompts] == [False, True]
    assert (server.log.count("Loading "), loaded(server)) == (1, ["pirate:v1"])


def test_the_default_answers_to_no_name_and_to_a_fixed_one_but_is_not_unloaded_by_them(server):
    assert [chat(server, max_tokens=1, **name)["model"] for name in ({}, {"model": "gpt-4o"})] == ["small:latest"] * 2
    assert refusal(server.http.post("/models/unload", json={"model": "gpt-4o"}))["code"] == "model_not_found"


def test_keep_alive_says_how_long_a_model_stays(server):
    client = server.client
    assert client.chat("other", keep_alive="1h").done_reason == "load"
    [row], child = client.ps().models, child_of(server, "other:latest")
    assert 3500 < row.expires_at.timestamp() - child.create_time() < 3700
    assert client.generate("other", keep_alive=0).done_reason == "unload"
    assert has_ended(child) and loaded(server) == []

    assert len(list(client.chat("other", [user("hi")], keep_alive=0, stream=True, options={"num_predict": 50}))) > 1
    wait_for_status(server, "other:latest", "sleeping")


def test_a_file_that_llama_cpp_cannot_load_is_named_with_the_reason(server):
    with pytest.raises(ollama.ResponseError, match=r"alien:latest could not be loaded.*output_norm.weight"):
        server.client.chat("alien", [user("hi")])


def test_a_killed_child_ends_its_stream_with_an_error_line(server):
    stream = server.client.generate("small", "hi", stream=True, options={"num_predict": 4000, "ignore_eos": True})
    next(stream)
    child_of(server, "pirate:v1").kill()
    with pytest.raises(ollama.ResponseError, match="ended during this request"):
        list(stream)


def test_a_pull_and_a_removal_are_seen_with_no_reload_under_the_name_that_was_typed(models, tmp_path):
    folder = tmp_path / "xdg/forerun/models/v1/owner/repo"
    with router(tmp_path, "--models-max", 1) as server:
        client = ollama.Client(server.url, trust_env=False)
        with pytest.raises(ollama.ResponseError, match="not found") as missing:
            client.show("Owner/Repo")
        assert missing.value.status_code == 404
        folder.mkdir(parents=True)
        shutil.copy(models / "llama.gguf", folder / "Repo-Q8_0.gguf")
        for name in ("Owner/Repo", "owner/repo:latest", "hf.co/Owner/Repo:q8_0"):
            assert ok(server.http.get(f"/v1/models/{name}"))["id"] == "owner/repo:Q8_0"
        assert client.generate("Owner/Repo", "hi", options=SHORT).done
        child = child_of(server, "owner/repo:Q8_0")
        shutil.rmtree(folder)
        wait_until(lambda: statuses(server) == {} and has_ended(child))
