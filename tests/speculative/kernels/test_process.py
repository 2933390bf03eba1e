"""What the kernels need of llama.cpp's memory, and what they leave behind in the process."""

import ctypes
import os
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from speculative import Embedder, EmbedderSettings
from speculative.kernels.positions import CellPositions
from speculative.llama.runtime import installed_kernels
from speculative.target import Span
from tests.support.engines import load, random_prompt

pytestmark = pytest.mark.skipif(not installed_kernels().instruction_sets, reason="our kernels do not run on this CPU")


@pytest.mark.parametrize(("name", "layers"), [("llama", 2), ("qwen35", 2), ("gemma3", None), ("mamba2", 0)])
@pytest.mark.parametrize("unified", [True, False])
def test_attention_is_shown_the_position_of_each_cell(models, name, layers, unified):
    context = load(models / f"{name}.gguf", spec_type="none", parallel=2, kv_unified=unified)._target
    for seq, length in enumerate((5, 9)):
        context.evaluate([Span(seq, 0, random_prompt(length), 0)])

    shown = [each for each in context._owners if isinstance(each, CellPositions)]
    assert len(shown) == (int(context.model.metadata[f"{name}.block_count"]) if layers is None else layers)
    for each in shown:
        streams = (ctypes.c_int32 * each.cells).from_address
        positions = np.concatenate([streams(each.of_stream[stream]) for stream in range(1 if unified else 2)])
        assert positions[positions >= 0].tolist() == [*range(5), *range(9)]


def kibibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def test_mlock_locks_the_packed_weights_and_no_second_copy(smollm):
    size = smollm.stat().st_size
    if os.geteuid() and 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 2 * size:
        pytest.skip("this user may not lock so much")
    locked, mapped = kibibytes("VmLck"), kibibytes("RssFile")
    with load(smollm, mlock=True, spec_type="none") as engine:
        # The embeddings are there twice: to be looked up, and packed as the output matrix.
        assert size < 1024 * (kibibytes("VmLck") - locked) < 1.25 * size
        assert 1024 * (kibibytes("RssFile") - mapped) < size / 4
        assert engine.description["model"]["load_mode"] == "mlock"


def test_a_thread_that_has_embedded_keeps_no_helpers(models):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    settings = EmbedderSettings(model=models / "llama.gguf", threads=2, threads_batch=2, pooling="mean", ctx_size=512)
    with Embedder.load(settings) as embedder, ThreadPoolExecutor(1) as worker:
        before = worker.submit(threads).result()
        worker.submit(embedder.embed, ["Some words"]).result()
        deadline = time.monotonic() + 10
        while threads() - before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not threads() - before
