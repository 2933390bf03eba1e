"""The files that release 0.1 wrote are restored whole under flash attention and an f16 cache.

Those in release-0.1/ belong to the generated models. If the models change, write them again with that release:

    mkdir old && git archive 33b8461 | tar -x -C old && cp -r tests/support/models old/tests/support
    PYTHONPATH=old python tests/server/cache/test_old_files.py
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from server.cache.format import read_file, read_head
from tests.support.models import write_all
from tests.support.servers import running

FOLDER = Path(__file__).with_name("release-0.1")
# Its default on a CPU was no flash attention, with bf16 where that was faster.
CASES = [("llama", "f16", "none"), ("gemma3", "bf16", "none"), ("qwen35", "bf16", "draft-mtp")]


def serve(models, name, flash, kind, drafter, **settings):
    layout = {"flash_attn": flash, "cache_type_k": kind, "cache_type_v": kind}
    drafts = {"spec_type": drafter, "spec_policy": "fixed"}
    return running(model=models / f"{name}.gguf", ctx_size=512, **layout, **drafts, **settings)


def ask(server, question, **fields):
    """The tokens that were cached, the reply, and the log probabilities of its likeliest tokens."""
    messages = [{"role": "system", "content": "Keep these words for another release to read."}]
    body = {"messages": [*messages, {"role": "user", "content": question}], "max_tokens": 6, "temperature": 0}
    options = {"logprobs": True, "top_logprobs": 3, **fields}
    reply = server.http.post("/v1/chat/completions", json=body | options).raise_for_status().json()
    (choice,) = reply["choices"]
    scores = [each["logprob"] for token in choice["logprobs"]["content"] for each in token["top_logprobs"]]
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], choice["message"]["content"], scores


@pytest.mark.parametrize("way", ["slot file", "cache file"])
@pytest.mark.parametrize(("name", "kind", "drafter"), CASES)
def test_a_file_of_the_first_release_is_restored_with_its_checkpoints(models, tmp_path, name, kind, drafter, way):
    path = shutil.copy(FOLDER / f"{name}.forerun", tmp_path / f"{0:032x}.forerun")
    identity = read_head(path).origin.identity
    assert (identity["flash attention"], identity["KV cache types"]) == ("off", f"{kind},{kind}")
    assert "model tensors" not in identity

    store = {"slot_save_path" if way == "slot file" else "cache_dir": tmp_path}
    with serve(models, name, "on", "f16", drafter, **store) as server:
        if way == "slot file":
            server.http.post("/slots/0?action=restore", json={"filename": path.name}).raise_for_status()
            assert server.service.slots.stats.prompt_tokens == 0
        cached, text, scores = ask(server, "Another question")
        assert cached >= 48
        assert ask(server, "Another question", cache_prompt=False) == (0, text, pytest.approx(scores, abs=0.03))
        assert not server.service.engine.totals.drafter_faults


@pytest.mark.parametrize("way", ["slot file", "cache file"])
@pytest.mark.parametrize(
    ("name", "drafter", "small"),
    [("qwen35", "none", None), ("qwen35", "draft-simple", "llama"), ("llama", "auto", "gemma3")],
)
def test_a_file_is_restored_when_a_drafter_was_gained_or_lost(models, tmp_path, name, drafter, small, way):
    path = shutil.copy(FOLDER / f"{name}.forerun", tmp_path / f"{0:032x}.forerun")
    store = {"slot_save_path" if way == "slot file" else "cache_dir": tmp_path}
    draft = small and models / f"{small}.gguf"
    with serve(models, name, "on", "f16", drafter, spec_draft_model=draft, **store) as server:
        if way == "slot file":
            server.http.post("/slots/0?action=restore", json={"filename": path.name}).raise_for_status()
            assert server.service.slots.stats.prompt_tokens == 0
        assert ask(server, "Another question")[0] >= 48
        assert not server.service.engine.totals.drafter_faults


def test_a_head_drafts_after_a_file_that_was_saved_without_it(models, tmp_path):
    with serve(models, "qwen35", "on", "f16", "none", slot_save_path=tmp_path) as server:
        ask(server, "A question")
        server.http.post("/slots/0?action=save", json={"filename": "a"}).raise_for_status()
    with serve(models, "qwen35", "on", "f16", "draft-mtp", slot_save_path=tmp_path) as server:
        server.http.post("/slots/0?action=restore", json={"filename": "a"}).raise_for_status()
        assert server.service.slots.stats.prompt_tokens == 0
        assert ask(server, "Another question", max_tokens=30)[0] >= 48
        totals = server.service.engine.totals
        assert totals.tokens.accepted["draft-mtp"] > 5
        assert not totals.drafter_faults


def test_only_the_drafters_that_made_a_state_get_their_part_of_it():
    head, saved = read_file(FOLDER / "qwen35.forerun")
    other = replace(head.origin, identity={**head.origin.identity, "draft model": "another"})
    kept = other.usable_part(saved, head.origin)

    assert head.origin.usable_part(saved, head.origin).drafters.keys() == {"draft-mtp"}
    assert [each.drafters for each in (kept, *kept.checkpoints)] == [{}] * (1 + len(saved.checkpoints))
    assert kept.state == saved.state


def test_a_new_file_records_the_version_of_llama_cpp_which_need_not_match(models, tmp_path):
    with serve(models, "llama", "on", "f16", "none", slot_save_path=tmp_path) as server:
        ask(server, "A question")
        server.http.post("/slots/0?action=save", json={"filename": "a"}).raise_for_status()
    origin = read_head(tmp_path / "a").origin

    assert "0.3.38" in origin.identity["llama.cpp"]
    assert not origin.differences(type(origin)({**origin.identity, "llama.cpp": "another"}, origin.vocabulary_size))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_all(Path(scratch))
        for name, kind, drafter in CASES:
            with serve(Path(scratch), name, "off", kind, drafter, slot_save_path=FOLDER) as server:
                ask(server, "A question")
                server.http.post("/slots/0?action=save", json={"filename": f"{name}.forerun"}).raise_for_status()
