"""LoRA adapters. These flip a sign in the cached values, so state that crosses between sets changes the text."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
from pydantic import ValidationError

from speculative import EngineSettings, InputError, LoadError, SamplingDecoder, adapter_set
from tests.support import engines
from tests.support.models.variants import adapter
from tests.support.servers import running

PROMPT = engines.random_prompt(300)
SETS = [[{"id": 0, "scale": 1}], [{"id": 1, "scale": 1}], [{"id": 0, "scale": 0}]]
# Each file's architecture, and its layer that looks far back.
TARGETS = {"llama": ("qwen3", 1), "qwen35": ("qwen35", 3)}


def adapters(folder, name="llama"):
    return [str(adapter(folder / f"{bit}.gguf", *TARGETS[name], bit)) for bit in (3, 4)]


def complete(server, lora=None, **fields):
    body = {"prompt": PROMPT, "n_predict": 60, "temperature": 0, "lora": lora, **fields}
    reply = server.http.post("/completion", json=body).json()
    return reply["content"], reply["timings"]["cache_n"]


def alone(path, lora):
    with engines.load(path, lora=lora, spec_type="none") as engine:
        return bytes(engines.complete(engine, PROMPT, 60)).decode()


@pytest.mark.parametrize("name", TARGETS)
def test_each_set_gets_its_own_text_at_once_and_then_from_the_cache(models, tmp_path, name):
    path, files = models / f"{name}.gguf", adapters(tmp_path, name)
    expected = [alone(path, own) for own in (files[:1], files[1:], [])]
    assert len(set(expected)) == 3
    with running(model=path, ctx_size=2048, lora=files) as server, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda lora: complete(server, lora), SETS)) == [(text, 0) for text in expected]
        texts, cached = zip(*pool.map(lambda lora: complete(server, lora), SETS), strict=True)
        assert (list(texts), min(cached) > 250) == (expected, True)


def test_sequences_with_other_adapters_share_a_step_and_a_sequence_drops_its_memory(models, tmp_path):
    path, files = models / "llama.gguf", adapters(tmp_path)

    def begin(sequence, chosen):
        decoder = SamplingDecoder(engine.vocabulary, engines.GREEDY, PROMPT, 60)
        return engine.begin(sequence, PROMPT, decoder, adapters=chosen)

    with engines.load(path, lora=files) as engine:
        sets = [adapter_set([each]) for each in engine.adapters]
        first, second, third = (engine.open() for _ in range(3))
        begin(first, sets[0])
        begin(second, sets[1])
        engines.finish(engine, first, second)
        assert [bytes(engines.reply(each)).decode() for each in (first, second)] == [alone(path, [f]) for f in files]
        assert engine.restore(third, engine.save(first))
        assert engine.fork(second, first)
        assert [begin(third, sets[0]), begin(first, sets[1]), begin(second, sets[0])] == [299, 299, 0]
        for bad in ((("unknown", 1.0),), ((sets[0][0][0], float("nan")),)):
            with pytest.raises(InputError):
                begin(first, bad)


def test_the_default_scales_can_be_read_and_set(models, tmp_path):
    path, files = models / "llama.gguf", adapters(tmp_path)
    settings = {"lora": files[0], "lora_scaled": f"{files[1]}:0.5", "lora_init_without_apply": True}
    with running(model=path, ctx_size=1024, **settings) as server:
        assert complete(server) == (alone(path, []), 0)
        assert server.http.post("/lora-adapters", json=SETS[1]).json() == {"success": True}
        assert complete(server) == (alone(path, files[1:]), 0)
        assert complete(server, [])[0] == alone(path, [])
        for bad in ([{"id": 2, "scale": 1}], [{"id": 0, "scale": "nan"}], [{"id": 0, "scale": 1e30}], {"id": 0}):
            assert server.http.post("/lora-adapters", json=bad).status_code == 400
            assert server.http.post("/completion", json={"prompt": "a", "lora": bad}).status_code == 400
        assert "adapters 0.0" in server.http.get("/props").json()["engine"]["plan"][-2]
        listed = server.http.get("/lora-adapters").json()
    assert listed == [{"id": at, "path": file, "scale": at} for at, file in enumerate(files)]


def test_one_keys_scales_leave_anothers_replies_alone(models, tmp_path):
    path, files = models / "llama.gguf", adapters(tmp_path)
    with running(model=path, ctx_size=1024, lora=files[0], api_key="ann,bob") as server:
        server.http.post("/lora-adapters", json=[], headers={"x-api-key": "ann"}).raise_for_status()
        for key, own in {"ann": [], "bob": files[:1]}.items():
            server.http.headers["x-api-key"] = key
            assert complete(server)[0] == alone(path, own)
            assert server.http.get("/lora-adapters").json()[0]["scale"] == len(own)


def test_stored_state_follows_an_adapters_content_and_not_its_name(models, tmp_path):
    path, (first, second) = models / "llama.gguf", adapters(tmp_path)
    settings = {"model": path, "ctx_size": 1024, "parallel": 1, "cache_dir": tmp_path / "cache"}
    settings["slot_save_path"] = tmp_path

    def slot(server, action):
        return server.http.post(f"/slots/0?action={action}", json={"filename": "saved"})

    with running(lora=first, **settings) as server:
        text, _ = complete(server)
        assert slot(server, "save").is_success
    with running(lora=[second, first], **settings) as server:
        assert complete(server, SETS[1]) == (text, 299)
    adapter(first, "qwen3", 1, 5)
    with running(lora=first, **settings) as server:
        assert slot(server, "restore").is_success
        assert complete(server) == (alone(path, [first]), 0)
        assert complete(server, SETS[2]) == (alone(path, []), 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "llama"}, "arch mismatch"),
        ({"width": 256}, "wrong base model"),
        ({"layer": 9}, "does not exist in base model"),
        ({"keys": {"adapter.lora.alpha": "one"}}, "damaged"),
        ({"keys": {"adapter.alora.invocation_tokens": ([1], gguf.GGUFValueType.ARRAY)}}, "activated"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_at_load(models, tmp_path, options, words):
    path = adapter(tmp_path / "bad.gguf", **{"architecture": "qwen3", "layer": 1, "bit": 3, **options})
    with pytest.raises(LoadError, match=f"bad.gguf.*{words}"):
        engines.load(models / "llama.gguf", lora=str(path))


@pytest.mark.parametrize("text", ["a.gguf", "a.gguf:nan", "a.gguf:half", ":1"])
def test_a_scale_that_is_no_number_is_refused(text):
    with pytest.raises(ValidationError, match="FILE:SCALE"):
        EngineSettings(lora_scaled=text)
