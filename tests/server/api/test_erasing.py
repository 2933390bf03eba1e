"""What is kept off the disk, and what a caller can take off it."""

from contextlib import suppress
from pathlib import Path

import pytest

from server.cache.format import read_file, read_head, write_file
from server.cache.origin import Origin
from speculative import Vocabulary
from tests.support.exchanges import CHAT, chat, chat_body, keyed_client, ok, refusal, scripted_server, sdk
from tests.support.servers import wait_until
from tests.support.slots import prose


def topic(letter):
    """Its tokens are bytes, and it shares none with another topic."""
    return letter * 200


@pytest.fixture(scope="module")
def topics_in(models):
    """Gives the letters of the topics that the files under a folder hold."""
    vocabulary = Vocabulary.load(models / "llama.gguf")

    def read(folder):
        text = ""
        for path in (*folder.rglob("*.forerun"), *folder.rglob("*.slot")):
            # The server may be replacing it.
            with suppress(FileNotFoundError):
                text += vocabulary.detokenize(read_head(path).tokens)
        return "".join(letter for letter in "ABCD" if topic(letter) in text)

    return read


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 200


@pytest.mark.parametrize("cache_ram", [0, 100])
def test_a_prompt_that_is_not_to_be_cached_never_reaches_the_disk(models, topics_in, tmp_path, cache_ram):
    with scripted_server(models, cache_dir=tmp_path, cache_ram=cache_ram, cache_write_delay=0) as server:
        chat(server, topic("A"), cache_prompt=False)
        chat(server, topic("B"))
        wait_until(lambda: "B" in topics_in(tmp_path))
        chat(server, topic("C"), cache_prompt=False)
    assert topics_in(tmp_path) == "B"


def test_deleting_a_response_takes_its_prompt_out_of_every_tier(models, topics_in, tmp_path):
    with scripted_server(models, cache_dir=tmp_path, cache_write_delay=0) as server:
        client = sdk(server)
        first, _, last = (client.responses.create(model="m", input=topic(letter)) for letter in "ABC")
        client.responses.create(model="m", input=topic("D"), store=False)
        client.responses.create(model="m", input="Go on.", previous_response_id=last.id)
        wait_until(lambda: topics_in(tmp_path) == "ABCD")
        for response in (first, last):
            client.responses.delete(response.id)
        assert topics_in(tmp_path) == "BD"
        assert [cached(chat(server, topic(letter))) for letter in "ABCD"] == [False, True, False, True]


def test_one_call_purges_all_that_a_key_has_stored_and_nothing_else(models, topics_in, tmp_path):
    folders = {"cache_dir": tmp_path / "cache", "slot_save_path": tmp_path / "slots"}
    with (
        scripted_server(models, api_key=("one", "two"), cache_write_delay=0, **folders) as server,
        keyed_client(server, "one") as one,
        keyed_client(server, "two") as two,
    ):
        stored = {}
        for client, letter, salt in ((two, "A", ""), (one, "B", "salt"), (one, "C", "")):
            body = {"input": topic(letter), "cache_salt": salt, "id_slot": 0}
            stored[letter] = f"/v1/responses/{ok(client.post('/v1/responses', json=body))['id']}"
            saved = f"{letter}.slot"
            ok(client.post("/slots/0?action=save", json={"filename": saved}))
        wait_until(lambda: topics_in(folders["cache_dir"]) == "ABC")
        [path] = tmp_path.rglob(saved)
        head, snapshot = read_file(path)
        of_another_model = Origin({"model": "another"}, head.origin.vocabulary_size)
        write_file(folders["cache_dir"] / f"{'0' * 32}.forerun", of_another_model, head.scope, snapshot)
        path.with_name("notes").write_text("mine")

        assert ok(one.delete("/cache")) == {"deleted": True}

        assert topics_in(folders["cache_dir"]) == topics_in(folders["slot_save_path"]) == "A"
        assert path.with_name("notes").read_text() == "mine"
        assert (two.get(stored["A"]).status_code, one.get(stored["C"]).status_code) == (200, 404)
        assert not cached(ok(one.post(CHAT, json=chat_body(topic("B"), cache_salt="salt"))))
        assert not cached(ok(one.post(CHAT, json=chat_body(topic("C")))))
        assert cached(ok(two.post(CHAT, json=chat_body(topic("A")))))


def test_a_request_that_runs_through_a_purge_leaves_nothing(models, topics_in, tmp_path):
    with scripted_server(models, "a" * 4000, engine={"seconds_per_pass": 0.01}, cache_dir=tmp_path) as server:
        with server.http.stream("POST", CHAT, json=chat_body(topic("A"), stream=True, speculative=False)):
            wait_until(lambda: server.http.get("/slots").json()[0].get("n_decoded"))
            ok(server.http.delete("/cache"))
        wait_until(lambda: server.http.get("/slots").json()[0]["state"] == "empty", timeout=10)
    assert topics_in(tmp_path) == ""


def test_a_file_that_cannot_be_deleted_fails_the_call_and_goes_with_the_next(models, topics_in, tmp_path, monkeypatch):
    def refuse(path, missing_ok):
        raise PermissionError(13, "Permission denied")

    with scripted_server(models, cache_dir=tmp_path, cache_write_delay=0) as server:
        chat(server, topic("A"))
        wait_until(lambda: ok(server.http.get("/status"))["cache"]["disk"]["entries"])
        with monkeypatch.context() as patch:
            patch.setattr(Path, "unlink", refuse)
            assert "Permission denied" in refusal(server.http.post("/slots/0?action=erase"), 500)["message"]
        ok(server.http.delete("/cache"))
        assert topics_in(tmp_path) == ""


@pytest.mark.parametrize("drafter", ["lookup", "ngram-mod"])
def test_a_purge_takes_a_keys_replies_from_the_drafters_and_leaves_anothers(models, drafter):
    short = {f"spec_ngram_mod_n_{name}": 4 for name in ("match", "min", "max")}
    engine, reply = {"spec_type": drafter, "spec_policy": "fixed", **short}, prose(150)

    def kept(client, question):
        return ok(client.post(CHAT, json=chat_body(question)))["timings"].get("draft_n_accepted", 0)

    with scripted_server(models, reply, engine=engine, api_key="ann,bob") as server:
        ann, bob = (keyed_client(server, key) for key in ("ann", "bob"))
        unseen, _ = kept(ann, "A"), kept(bob, "A")
        ok(ann.delete("/cache"))

        assert kept(ann, "A") == unseen < kept(bob, "A")


def test_a_purge_drops_what_was_compiled_from_a_schema(models, caplog):
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}
    with scripted_server(models, "[]") as server, caplog.at_level("INFO"):
        for purges in (False, True, False):
            chat(server, response_format=form)
            if purges:
                server.http.delete("/cache").raise_for_status()

    assert caplog.text.count("The grammar of the response format") == 2
