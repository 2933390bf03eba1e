"""Our kernels on SmolLM2: how near they are to the F16 model, and what a client sees."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from server.bench.workloads import BUILT_IN
from server.models import pull
from speculative.target import Span
from tests.support.engines import load
from tests.support.servers import running

pytestmark = [pytest.mark.timeout(1200), pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])]
PASSAGE = 96


def smollm2(quant):
    return pull(f"HuggingFaceTB/SmolLM2-135M-Instruct:{quant}")


def log_probabilities(quant, kernels):
    """For 32 passages of prose and of code. Each stands alone, as the rows of one share their rounding errors."""
    engine = load(smollm2(quant), spec_type="none", cpu_kernels=kernels, flash_attn="on", ctx_size=512)
    for name in ("background.md", "rewrite.toml"):
        tokens = engine.vocabulary.tokenize((BUILT_IN / name).read_text())
        for start in range(0, 16 * PASSAGE, PASSAGE):
            (rows,) = engine._target.evaluate([Span(0, 0, tokens[start : start + PASSAGE], PASSAGE)])
            logits = rows.logits - rows.logits.max(-1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(-1, keepdims=True))
            engine._target.trim(0, 0)


def test_they_are_as_near_to_the_f16_model_as_ggmls(quant):
    # On F16 weights ours round nothing below float32. ggml's do, and would share those errors with one side.
    runs = [log_probabilities(*run) for run in (("F16", "auto"), (quant, "auto"), (quant, "ggml"))]
    passages = [
        [(np.exp(exact) * (exact - each)).sum(-1).mean() for each in both] for exact, *both in zip(*runs, strict=True)
    ]
    ours, theirs = np.transpose(passages)
    print(f"KL divergence at {quant}: {ours.mean():.5f}, and ggml's {theirs.mean():.5f}")

    # Both round at random, so either can lead by chance.
    assert ours.mean() <= theirs.mean() + 2 * (ours - theirs).std() / np.sqrt(len(ours))


def test_the_size_of_a_pass_moves_logits_on_ggmls_kernels_alone(quant):
    def logits(kernels, rows):
        engine = load(smollm2(quant), spec_type="none", cpu_kernels=kernels, ctx_size=512)
        tokens = engine.vocabulary.tokenize((BUILT_IN / "background.md").read_text())
        spans = [Span(0, start, tokens[start : start + rows], rows) for start in range(0, 512, rows)]
        return np.concatenate([engine._target.evaluate([span])[0].logits.copy() for span in spans])

    single, drafted = logits("ggml", 1), logits("ggml", 8)
    moved, parted = np.abs(single - drafted).max(), (single.argmax(1) != drafted.argmax(1)).sum()
    print(f"ggml at {quant}: a logit moves by up to {moved:.1f}, and the best token changes in {parted} of 512 rows")
    assert moved > 0
    assert np.array_equal(logits("auto", 1), logits("auto", 8))


def test_a_client_gets_the_same_log_probabilities_whatever_else_goes_on(quant):
    code = "def area(width, height):\n    result = width * height\n    print('area', result)\n    return result\n"

    def ask(server, text=f"Repeat this function:\n{code}"):
        body = {"messages": [{"role": "user", "content": text}], "seed": 1, "max_tokens": 48, "logprobs": True}
        reply = server.http.post("/v1/chat/completions", json=body | {"top_logprobs": 5}).json()
        return reply["choices"][0]["logprobs"], reply["timings"]

    with running(model=smollm2(quant), spec_type="none") as server:
        plain, _ = ask(server)
    # The default policy goes by timings, and may send no draft beside three other requests.
    with running(model=smollm2(quant), threads=2, spec_policy="fixed") as server, ThreadPoolExecutor() as pool:
        cold, _ = ask(server)
        others = [pool.submit(ask, server, f"Count from {n} to 99.") for n in range(3)]
        cached, timings = ask(server)
        assert all(other.result() for other in others)

    assert cold == cached == plain
    assert timings["cache_n"] > 0
    assert timings["draft_n_accepted"] > 0
