"""Real children behind one port. tests/slow/router has the cases that start more of them."""

import shutil
import stat

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from server.cli.main import main
from tests.support.exchanges import CHAT, chat, chat_body, connect, data_of, keyed_client, ok, raw_request, refusal, sdk
from tests.support.routers import child_of, folder_of, has_ended, router, socket_folder, statuses, wait_for_status
from tests.support.servers import client_for, wait_until
from tests.support.slots import prose

ENDLESS = {"model": "llama", "max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("router")
    folder = folder_of(models, home / "models", "llama", "qwen35")
    flags = ("--models-max", 1, "--cache-dir", home / "cache", "--cache-write-delay", 600, "--api-key", "ann,bob")
    with router(home, "--models-dir", folder, *flags, "--max-body-bytes", 100_000) as server:
        server.http.headers["x-api-key"] = "ann"
        yield server


def test_what_is_refused_loads_no_model(server, models):
    before = statuses(server)
    assert set(before) == {"llama", "qwen35"}
    for name in ("../models/llama", str(models / "llama.gguf"), "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"):
        assert refusal(server.http.post(CHAT, json=chat_body(model=name)))["code"] == "model_not_found"
        refusal(server.http.post("/models", json={"model": name}), 501)
    body = chat_body(model="llama")
    assert refusal(server.http.post(CHAT, json=chat_body(model=None)))["code"] == "model_required"
    assert refusal(server.http.post(CHAT, json=chat_body(model=7)))["param"] == "model"
    assert refusal(server.http.post(CHAT, content=b"{"))["code"] == "invalid_json"
    refusal(server.http.post(CHAT, json=body, headers={"x-api-key": "eve"}), 401)
    refusal(server.http.post(CHAT, json=body, headers={"origin": "https://other.example"}), 403)
    refusal(server.http.post(CHAT, json=chat_body("x" * 100_000, model="llama")), 413)
    assert refusal(server.http.post(f"{CHAT}?autoload=false", json=body))["code"] == "model_not_loaded"
    assert refusal(server.http.get("/status?model=llama"))["code"] == "model_not_loaded"
    with client_for(server.url) as stranger:
        refusal(stranger.get("/static/a/b?model=llama"), 404)
    refusal(server.http.post("/no/such/route", json=body), 404)
    refusal(server.http.put(CHAT, json=body), 405)
    assert server.http.get("/").headers["content-type"].startswith("text/html")
    assert statuses(server) == before


def test_with_room_for_one_two_models_take_turns_and_keep_their_prompts_and_responses(server):
    client = sdk(server, "ann")
    stored = client.responses.create(model="qwen35", input="hi", max_output_tokens=16)
    histories = {name: [{"role": "user", "content": prose(2000)}] for name in ("qwen35", "llama")}
    for turn in range(2):
        for name, history in histories.items():
            reply = chat(server, model=name, messages=history, max_tokens=4)
            assert reply["model"] == name
            assert [each for each, status in statuses(server).items() if status == "loaded"] == [name]
            share = reply["usage"]["prompt_tokens_details"]["cached_tokens"] / reply["usage"]["prompt_tokens"]
            print(name, turn, share)
            assert share >= 0.95 if turn else share < 0.05
            history += [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]
            if turn and name == "qwen35":
                assert client.responses.retrieve(stored.id).output == stored.output
                client.responses.create(model=name, input="More", previous_response_id=stored.id, max_output_tokens=16)


def test_connect_asks_which_model_and_gives_its_context(server, capsys):
    command = ["connect", "pi", "--url", server.url, "--api-key", "ann"]
    assert main(command) == 1
    assert "--model, with one of llama, qwen35" in capsys.readouterr().err
    assert main([*command, "--model", "llama"]) == 0
    printed = capsys.readouterr().out
    assert '"llama"' in printed and "4096" in printed


def test_each_key_keeps_its_own_cache_whatever_headers_it_sends(server):
    body = chat_body(prose(300, 1), model="llama", max_tokens=1)
    with keyed_client(server, "bob") as bob:
        callers = (server.http, bob, server.http)
        replies = [http.post(CHAT, json=body, headers={"x-forerun-key-id": "same"}) for http in callers]
    cached = [ok(reply)["timings"]["cache_n"] for reply in replies]
    assert cached[1] == 0 and cached[2] > 300
    [request_id] = replies[1].headers.get_list("x-request-id")
    wait_until(lambda: f"[llama] [{request_id}] POST {CHAT} 200" in server.log)
    assert server.log.count(f"[{request_id}] POST") == 1


def test_each_protocol_streams_and_metrics_name_the_model(server):
    bodies = {CHAT: chat_body(), "/v1/messages": chat_body(), "/v1/responses": {"input": "hi"}}
    for path, body in (bodies | {"/v1/completions": {"prompt": "hi"}}).items():
        limits = {"model": "LLAMA", "max_tokens": 16, "max_output_tokens": 16, "stream": True}
        reply = server.http.post(path, json=body | limits)
        assert (
            reply.status_code == 200 and '"model":"llama"' in reply.text and len(list(data_of(reply.iter_lines()))) > 1
        )
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    values = {(each.name, each.labels["model"]): each.value for family in families for each in family.samples}
    assert (values["forerun:model_loaded", "llama"], values["forerun:model_loaded", "qwen35"]) == (1, 0)
    assert values["llamacpp:tokens_predicted_total", "llama"] > 0


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_request(server, stream):
    def cancelled():
        lines = server.http.get("/metrics?model=llama").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if 'outcome="cancelled"' in line)

    chat(server, model="llama", max_tokens=1)
    before = cancelled()
    with connect(server) as connection:
        connection.sendall(raw_request(chat_body(**ENDLESS | {"stream": stream}), headers="x-api-key: ann\r\n"))
        wait_until(lambda: ok(server.http.get("/status?model=llama"))["queue"]["running"])
    wait_until(lambda: cancelled() == before + 1, timeout=20)


def test_a_killed_child_fails_its_stream_with_an_error_and_the_next_request_is_served(server):
    with server.http.stream("POST", CHAT, json=chat_body(**ENDLESS)) as reply:
        events = data_of(reply.iter_lines())
        next(events)
        child_of(server, "llama").kill()
        assert list(events)[-1]["error"]["code"] == "model_lost"
    wait_for_status(server, "llama", "unloaded")
    status = ok(server.http.get("/v1/models/llama"))["status"]
    assert status == {"value": "unloaded", "failed": True, "exit_code": -9, "args": status["args"]}
    assert chat(server, model="llama", max_tokens=1)["model"] == "llama"


def test_a_child_is_private_and_ends_with_a_router_that_is_killed(server):
    chat(server, model="llama", max_tokens=1)
    child = child_of(server, "llama")
    folder = socket_folder(child)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not child.net_connections("inet") and "ann" not in " ".join(child.cmdline())
    family = [child, *child.children(recursive=True)]
    server.process.kill()
    wait_until(lambda: all(map(has_ended, family)), "the children to end", timeout=20)
    assert not folder.exists()
    with pytest.raises(httpx.TransportError):
        server.http.get("/health")


def test_each_models_slot_files_are_its_own_and_earlier_ones_still_restore(models, tmp_path):
    names, slots = ("llama", "qwen35"), tmp_path / "slots"
    slots.mkdir()

    def act(model, action, name):
        return server.http.post(f"/slots/0?action={action}", json={"model": model, "filename": name})

    with router(
        tmp_path, "--models-dir", folder_of(models, tmp_path / "models", *names), "--slot-save-path", slots
    ) as server:
        for model in names:
            chat(server, prose(100), model=model, max_tokens=2, id_slot=0)
            ok(act(model, "save", "same"))
            # Where earlier releases put it.
            shutil.copy(next(slots.glob(f"{model}-*/same")), slots / f"old-{model}")
        assert all(act(model, "restore", name).is_success for model in names for name in ("same", f"old-{model}"))

        ok(server.http.delete("/cache?model=llama"))

        left = [act(model, "restore", name).is_success for model in names for name in ("same", f"old-{model}")]
    assert left == [False, False, True, True]


def test_an_unloaded_model_shows_its_context_and_flags_but_no_text(models, tmp_path):
    (tmp_path / "models.ini").write_text(f"[a]\nm = {models}/llama.gguf\nrepack = off\nalias = secret")
    with router(tmp_path, "--models-preset", tmp_path / "models.ini", "-c", 2048) as server:
        card = ok(server.http.get("/v1/models/a"))

    args = card["status"]["args"]
    assert (card["context_length"], args[args.index("--ctx-size") + 1], "--no-repack" in args) == (2048, "2048", True)
    assert all(word.startswith("--") or word.replace(".", "").isdigit() for word in args)
    assert card["architecture"]["output_modalities"] == ["text"]
