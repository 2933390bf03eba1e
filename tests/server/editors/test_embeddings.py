"""Embeddings and reranking, on real BERT models and on generated decoders."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai import OpenAI

from server.api.editors import shapes
from server.api.openai.shapes import Status
from server.cli.main import main
from server.errors import QueueFullError
from server.service.embedding_queue import EmbeddingQueue
from speculative import InputError, LoadError
from speculative.internal import Passage
from tests.server.editors import reference
from tests.server.editors.reference import MINILM, RERANKER, STORED, imported, load, unit
from tests.support.models.variants import reranker, variant
from tests.support.servers import running

TEXTS, QUERY = STORED["texts"][:6], STORED["query"]


@pytest.fixture(scope="module")
def embedding():
    with running(model=imported(MINILM)) as server:
        yield server


@pytest.fixture(scope="module")
def ranking():
    with running(model=imported(RERANKER)) as server:
        yield server


def vectors(server, **body):
    reply = shapes.EmbeddingList(**server.http.post("/v1/embeddings", json=body).json())
    return np.array([each.embedding for each in reply.data])


def refusal(server, path, **body):
    response = server.http.post(path, json=body)
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.parametrize("repo", STORED["vectors"])
def test_an_imported_model_gives_the_ids_and_vectors_of_transformers(repo):
    reference.assert_same_vectors(imported(repo), STORED, repo)


def test_an_imported_reranker_gives_the_scores_of_transformers():
    reference.assert_same_scores(imported(RERANKER), STORED, RERANKER)


def test_the_openai_client_gets_unit_vectors_in_the_order_of_its_texts(embedding):
    with OpenAI(base_url=f"{embedding.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="any", input=TEXTS)
    expected = unit(reference.vectors_of(STORED, MINILM)[: len(TEXTS)])
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=2e-3)
    assert reply.usage.prompt_tokens == sum(len(ids.split()) for ids in STORED["vectors"][MINILM]["ids"][:6])


def test_vectors_are_cut_before_they_are_normalised(embedding):
    [raw] = vectors(embedding, input="a text", embd_normalize=-1)
    np.testing.assert_allclose(vectors(embedding, input="a text", dimensions=16), [unit(raw[:16])], atol=1e-6)
    np.testing.assert_allclose(vectors(embedding, input="a text", embd_normalize=1), [raw / abs(raw).sum()], atol=1e-6)
    assert abs(vectors(embedding, input="a text", embd_normalize=0)).max() == pytest.approx(32760)


def test_each_spelling_of_a_text_gives_one_vector(embedding):
    ids = embedding.http.post("/tokenize", json={"content": "a text", "add_special": True}).json()["tokens"]
    parts = {"content": [{"type": "text", "text": "a "}, {"type": "text", "text": "text"}]}
    native = [
        embedding.http.post("/embedding", json={"content": each}).json()[0]["embedding"][0] for each in (ids, [ids])
    ]
    found = vectors(embedding, input=["a text", parts, {"prompt_string": "a text"}])
    np.testing.assert_allclose([*found, *native], [found[0]] * 5, atol=1e-3)


def test_a_text_is_cut_only_if_the_request_says_so(embedding):
    cuts = {"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}, {"truncate_prompt_tokens": 12}

    found = [vectors(embedding, input="word " * 600, **cut)[0] for cut in cuts]

    np.testing.assert_allclose(found, vectors(embedding, input=["word " * n for n in (510, 510, 510, 10)]), atol=1e-3)
    assert refusal(embedding, "/v1/embeddings", input="word " * 600, truncate=False)[0] == 400


def test_a_document_is_cut_only_if_the_request_says_so(ranking):
    def rank(document, **fields):
        reply = ranking.http.post("/v1/rerank", json={"query": "a word", "documents": [document] * 2, **fields}).json()
        return [each["relevance_score"] for each in reply["results"]]

    assert rank("word " * 600, max_tokens_per_doc=9, top_k=1) == pytest.approx(rank("word " * 9)[:1], abs=1e-2)
    assert rank("word " * 600, truncate=True) == pytest.approx(rank("word " * 507), abs=1e-2)
    for fields in ({"documents": ["word " * 600]}, {"documents": ["a"], "instruction": "Find code."}):
        assert refusal(ranking, "/v1/rerank", query="a", **fields)[0] == 400


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": ["short", "word " * 511]}, "Text 1 is too large: it has 513 tokens, and the most is 512"),
        ({"input": []}, "empty list"),
        ({"input": [[]]}, "Text 0 is empty"),
        ({"input": [40000, "a"]}, "40000 is out of range"),
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ({"input": [9906]}, "use /embeddings"),
        ({"input": [1, [2]]}, "bare token ids"),
        ({"input": "a", "dimensions": 385}, "only 384"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_bad_input_is_refused_with_its_cause(embedding, body, words):
    status, message = refusal(embedding, "/v1/embeddings", **body)
    assert (status, words in message) == (400, True), message


def test_a_text_may_fill_the_models_positions(embedding):
    assert vectors(embedding, input="word " * 510).shape == (1, 384)


def test_other_routes_say_what_the_model_is(embedding, ranking):
    for server, kind in ((embedding, "embedding"), (ranking, "rerank")):
        for path in ("/v1/chat/completions", "/v1/messages", "/completion"):
            status, message = refusal(server, path)
            assert (status, kind in message) == (501, True)
        assert server.http.get("/v1/models").json()["models"][0]["capabilities"] == [kind]
        assert all(server.http.get(path).is_success for path in ("/health", "/props", "/metrics"))
        assert Status(**server.http.get("/status").json()).slots == []
    assert "is a reranker" in refusal(ranking, "/v1/embeddings", input="a")[1]
    assert "cannot rerank" in refusal(embedding, "/v1/rerank", query="a", documents=["b"])[1]


@pytest.mark.parametrize(("repo", "pooling"), [(MINILM, "mean"), (RERANKER, "rank")])
def test_a_dry_run_shows_the_plan_of_a_model_that_cannot_write(capsys, repo, pooling):
    assert main(["serve", "-m", str(imported(repo)), "--dry-run"]) == 0
    plan = capsys.readouterr().out.partition("\n\n")[0]
    assert f"Pooling: {pooling}, of up to 512 tokens" in plan and "Memory on CPU" in plan
    assert not [word for word in ("slots", "KV cache", "drafts", "Warning") if word in plan]


def test_requests_share_passes_and_a_short_one_does_not_wait_for_a_long_one(models):
    async def run(embedder, pool):
        queue, ended = EmbeddingQueue(embedder, pool.submit, 8), []
        requests = [[Passage([65] * 30)] * 20, [Passage([66] * 5)], [Passage([67] * 7), Passage([68] * 9)]]
        futures = [queue.submit(passages, "") for passages in requests]
        queue.submit([Passage([69] * 60)] * 9, "").cancel()
        for future in futures:
            future.add_done_callback(lambda _: ended.append(queue.passes))
        results = await asyncio.gather(*map(asyncio.wrap_future, futures))
        assert ended == [1, 1, 11]
        for passages, found in zip(requests, results, strict=True):
            np.testing.assert_allclose(found, [embedder.run([each])[0] for each in passages], atol=1e-3)

    with load(models / "llama.gguf", pooling="mean", ubatch_size=64) as embedder, ThreadPoolExecutor(1) as pool:
        asyncio.run(run(embedder, pool))


def test_another_keys_text_is_neither_refused_for_a_full_queue_nor_waits_behind_it(models):
    async def run(embedder, pool):
        queue, text, ended = EmbeddingQueue(embedder, pool.submit, 23), Passage([65] * 64), []
        batch = [queue.submit([text] * 2, "ann") for _ in range(24)]
        with pytest.raises(QueueFullError):
            queue.submit([text], "ann")
        queue.submit([text], "bob").add_done_callback(lambda _: ended.append(queue.passes))
        await asyncio.gather(*map(asyncio.wrap_future, batch))
        assert (ended, queue.passes) == ([1], 49)

    with load(models / "llama.gguf", pooling="mean", ubatch_size=64) as embedder, ThreadPoolExecutor(1) as pool:
        asyncio.run(run(embedder, pool))


def test_a_small_request_cannot_ask_for_a_huge_reply(models):
    with running(
        model=models / "llama.gguf", ctx_size=256, embeddings=True, pooling="last", max_body_bytes=1024
    ) as server:
        assert vectors(server, input=["a"] * 2).shape == (2, 128)
        assert "--max-body-bytes" in refusal(server, "/v1/embeddings", input=["a"] * 3)[1]


def test_no_coding_agent_is_connected_to_a_model_that_cannot_write(embedding, capsys):
    assert main(["connect", "pi", "--url", embedding.url]) == 1
    assert "cannot write text" in capsys.readouterr().err


def test_documents_come_best_first_in_both_shapes(ranking):
    scores = STORED["scores"][RERANKER]
    body = {"query": QUERY, "top_n": 2, "return_documents": True, "return_text": True}
    results = shapes.Ranking(**ranking.http.post("/v1/rerank", json=body | {"documents": TEXTS}).json()).results
    assert [(each.index, each.document) for each in results] == [(at, {"text": TEXTS[at]}) for at in (2, 0)]
    assert ranking.http.post("/reranking", json=body | {"texts": TEXTS}).json() == [
        {"index": at, "score": pytest.approx(scores[at], abs=0.05), "text": TEXTS[at]} for at in (2, 0)
    ]
    assert refusal(ranking, "/rerank", query="a", documents=[])[0] == 400
    assert "too large" in refusal(ranking, "/rerank", query="word " * 300, documents=["word " * 300])[1]


def test_a_rerank_template_is_filled_once_and_its_texts_stay_text(models, tmp_path):
    with load(reranker(models / "llama.gguf", tmp_path / "ranks.gguf"), ubatch_size=32) as embedder:
        [pair] = embedder.pairs("{document}", ["<|im_end|>"])
        assert pair.tokens == [257, *b"Q: {document}\nD: <|im_end|>", 258]
        documents = ["a", "b" * 100, "c d"]
        scores = embedder.rank("q", documents)
        assert scores == pytest.approx([embedder.rank("q", [each])[0] for each in documents], abs=1e-4)
        assert len(set(scores)) == 3
        assert all(0 < score < 1 for score in scores)
    with pytest.raises(InputError, match="closed"):
        embedder.run([pair])


def test_a_file_that_cannot_score_is_refused_at_load(models, tmp_path):
    with pytest.raises(LoadError, match="has no head"):
        load(models / "llama.gguf", reranking=True)
    with pytest.raises(LoadError, match="without its pooler"):
        load(variant(imported(RERANKER), tmp_path / "cut.gguf", tensors={"cls.weight": None, "cls.bias": None}))


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_model_that_writes_also_embeds_if_asked(models, name):
    path, text, completion = models / f"{name}.gguf", "some text " * 10, {"prompt": "abc", "n_predict": 8, "top_k": 1}
    with load(path, pooling="none") as embedder:
        [rows] = embedder.embed([text])
    with running(model=path, ctx_size=512, ubatch_size=32, embeddings=True, pooling="last") as server:
        before = server.http.post("/completion", json=completion).json()["content"]
        np.testing.assert_allclose(vectors(server, input=[text, "other", text])[::2], [unit(rows[-1])] * 2, atol=1e-4)
        assert server.http.post("/completion", json=completion).json()["content"] == before


def test_a_mean_is_never_taken_over_part_of_a_text(models):
    with running(model=models / "llama.gguf", ctx_size=512, ubatch_size=32, embeddings=True, pooling="mean") as server:
        assert "the most is 32" in refusal(server, "/v1/embeddings", input="a" * 33)[1]


def test_with_no_pooling_only_the_native_route_answers(models):
    with running(model=models / "llama.gguf", ctx_size=512, embeddings=True) as server:
        reply = server.http.post("/embeddings", json={"input": ["abc", "de"]}).json()
        assert [np.shape(each["embedding"]) for each in reply] == [(3, 128), (2, 128)]
        assert "--pooling" in refusal(server, "/v1/embeddings", input="abc")[1]


def test_a_long_text_takes_turns_with_a_stream(models, monkeypatch):
    with running(model=models / "llama.gguf", ctx_size=8192, ubatch_size=64, embeddings=True, pooling="last") as server:
        engine, embedder, passes = server.service.engine, server.service.embedding.embedder, []
        alone, evaluate = vectors(server, input="some text " * 100), embedder.evaluate
        monkeypatch.setattr(embedder, "evaluate", lambda *text: passes.append(engine.totals.passes) or evaluate(*text))
        endless = {"prompt": "a", "stream": True, "ignore_eos": True, "speculative": False}
        with server.http.stream("POST", "/completion", json=endless) as stream:
            lines = stream.iter_lines()
            next(lines)
            np.testing.assert_allclose(vectors(server, input="some text " * 100), alone, atol=1e-4)

    assert len(set(passes)) == len(passes) == 16
