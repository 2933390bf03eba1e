"""Files that announce an MTP head but hold only the trunk, or only the head. llama.cpp crashes on missing layers."""

from dataclasses import replace

import gguf
import pytest

from speculative import LoadError
from speculative.fit.report import plan_warnings
from speculative.llama.header import read_shape
from tests.speculative.fit.test_planner import machine, plan_for
from tests.support.engines import complete, load, random_prompt

HEAD_LAYER = "blk.4."


def copy_with(source, path, keeps):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "qwen35")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk.") or keeps(tensor.name):
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def trunk(models, tmp_path):
    return copy_with(models / "qwen35.gguf", tmp_path / "trunk.gguf", lambda name: not name.startswith(HEAD_LAYER))


@pytest.fixture
def head(models, tmp_path):
    return copy_with(models / "qwen35.gguf", tmp_path / "head.gguf", lambda name: name.startswith(HEAD_LAYER))


def run(path, **settings):
    with load(path, spec_policy="fixed", **settings) as engine:
        return complete(engine, random_prompt(40), 40), engine.totals.tokens, engine.description


def test_a_file_without_its_head_runs_without_it(models, trunk):
    tokens, _, description = run(trunk)
    assert tokens == run(models / "qwen35.gguf")[0]
    assert "draft-mtp" not in description["speculation"]["drafters"]
    with pytest.raises(LoadError, match=r"trunk\.gguf has no"):
        load(trunk, spec_type="draft-mtp")


def test_a_head_in_a_file_of_its_own_drafts_as_it_does_inside_the_model(models, trunk, head):
    whole, apart = run(models / "qwen35.gguf"), run(trunk, spec_draft_model=head)
    assert apart[:2] == whole[:2]
    assert apart[1].accepted["draft-mtp"] > 0


def test_a_head_alone_is_no_model(head):
    with pytest.raises(LoadError, match="give it with -md"):
        load(head)


def test_a_draft_model_that_no_drafter_uses_is_not_loaded(models, caplog):
    _, _, description = run(models / "gemma4.gguf", spec_draft_model=models / "llama.gguf", spec_type="ngram-mod")
    assert description["draft_model"] is None
    assert "llama.gguf is not loaded" in caplog.text


def test_a_head_that_llama_cpp_has_no_graph_for_is_left_out_with_a_warning(models):
    shape = read_shape(models / "qwen35.gguf")
    known, other = (plan_for(replace(shape, architecture=name), machine()) for name in ("qwen35", "exaone4"))

    assert (known.target.runs_head, other.target.runs_head) == (True, False)
    assert plan_warnings(other) == ["The model's MTP head is left out: llama.cpp cannot run one of exaone4."]
