"""The expected ids come from `tokenizers` and the logits from transformers; `make test-importer` asks them afresh."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import GGUFReader, LlamaFileType

from server.models import ModelError, SourceSettings, pull
from server.models.importer import convert
from speculative import Vocabulary
from speculative.llama.quantize import QUANTS
from tests.server.models.checkpoints import TEMPLATE, TEXT, VARIANTS, checkpoint
from tests.server.models.logits import logits_after

# For TEXT: the number of tokens, their sum, and the first four logits after them.
EXPECTED = {
    "llama2": (41, 12270, [-0.876, 1.282, -2.33, -2.234]),
    "llama3": (53, 11981, [0.576, 2.55, 1.736, -2.837]),
    "transformers5": (55, 11298, [-1.516, -1.047, 0.845, 0.207]),
    "linear-rope": (50, 11440, [1.375, 1.396, -1.424, -2.408]),
    "biases": (52, 11980, [0.252, -0.018, -1.158, 1.58]),
    "mistral": (57, 11807, [-2.312, 2.573, 0.159, -2.465]),
    "smollm3": (53, 11981, [3.152, 1.788, 0.41, -1.483]),
}


def stored(tmp_path):
    return sorted(path.name for path in (tmp_path / "forerun").rglob("*") if path.is_file() and path.name != ".lock")


@pytest.mark.parametrize("name", VARIANTS)
def test_each_kind_of_checkpoint_becomes_the_same_model(hub, name):
    hub.repos["a/m"] = checkpoint(**VARIANTS[name])
    path = pull("a/m:F32")
    ids = Vocabulary.load(path).tokenize(TEXT, add_special=True)
    count, total, logits = EXPECTED[name]
    assert (len(ids), sum(ids)) == (count, total)
    assert logits_after(path, ids)[:4] == pytest.approx(logits, abs=0.02)


def test_a_real_model_keeps_its_ids_and_its_prediction(smollm):
    ids = Vocabulary.load(smollm).tokenize(TEXT, add_special=True)
    assert ids[:16] == [504, 2365, 6354, 16438, 2761, 982, 7379, 690, 216, 33, 34, 35, 36, 37, 23790, 5046]
    logits = logits_after(smollm, ids)
    assert logits.argmax() == 198
    assert logits[:4] == pytest.approx([24.42, 21.26, 24.92, 18.23], abs=1)


def test_every_offered_quant_runs(hub):
    hub.repos["a/m"] = checkpoint(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    exact = logits_after(pull("a/m:F32"), [40])
    for quant in QUANTS:
        path = pull(f"a/m:{quant}")
        assert LlamaFileType(GGUFReader(path).fields["general.file_type"].contents()).name.endswith(f"_{quant}")
        assert np.corrcoef(logits_after(path, [40]), exact)[0, 1] > 0.7, quant


def test_the_template_the_end_tokens_and_the_recommended_sampling_carry_over(hub):
    generation = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": None, "eos_token_id": [2, 3]}
    hub.repos["a/m"] = checkpoint(generation=generation | {"repetition_penalty": 1.25})
    vocabulary = Vocabulary.load(pull("a/m"))
    assert vocabulary.chat_template == TEMPLATE
    assert vocabulary.end_tokens == {2, 3}
    assert (vocabulary.is_control(3), vocabulary.is_control(4)) == (True, False)
    sampling = {key.rpartition(".")[2]: float(text) for key, text in vocabulary.metadata.items() if "sampling" in key}
    assert sampling == {"temp": 0.5, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}


def test_a_gguf_in_the_repository_comes_before_an_import(hub):
    hub.repos["a/m"] = checkpoint() | {"m-Q8_0.gguf": b"GGUF theirs"}
    assert pull("a/m:Q8_0").read_bytes() == b"GGUF theirs"
    assert Vocabulary.load(pull("a/m:Q4_0")).chat_template == TEMPLATE


def test_an_import_starts_offline_and_gives_other_quants_there(hub, tmp_path):
    hub.repos["a/M"] = checkpoint(shards=2)
    path = pull("a/M:Q8_0")
    assert path == tmp_path / "forerun/models/v1/a/m/M-Q8_0.gguf"
    hub.requests.clear()
    assert pull("a/m:Q8_0") == path
    assert pull("a/M:Q4_0", SourceSettings(offline=True)).name == "M-Q4_0.gguf"
    assert hub.requests == []


def test_pulls_at_the_same_time_share_one_import(hub, monkeypatch, tmp_path):
    hub.repos["a/m"] = checkpoint()
    calls, quantize = [], convert.quantize
    monkeypatch.setattr(convert, "quantize", lambda *arguments: calls.append(quantize(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(pull, ["a/m:Q8_0"] * 4))) == 1
    assert (len(calls), hub.downloads.count("model.safetensors"), stored(tmp_path)) == (1, 1, ["m-Q8_0.gguf"])


def test_an_interrupted_import_leaves_no_half_file_and_keeps_the_old_model(hub, monkeypatch, tmp_path):
    hub.repos["a/m"] = checkpoint()
    before = pull("a/m:Q8_0").read_bytes()

    def interrupted(source, destination, quant):
        destination.write_bytes(b"GGUF half")
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "quantize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pull("a/m:Q8_0", update=True)
    assert stored(tmp_path) == ["m-Q8_0.gguf"]
    assert pull("a/m:Q8_0").read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "is Qwen3ForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"sliding_window": 16}, "sliding window"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"tokenizer": r"\w+"}, "splits text"),
        ({"vocab_size": 100}, "more tokens"),
        (VARIANTS["smollm3"] | {"no_rope_layers": [1, 0, 1, 0, 1]}, "other layers than every fourth"),
    ],
)
def test_another_kind_of_model_is_pointed_to_a_gguf_before_its_weights_are_fetched(hub, tmp_path, changes, message):
    hub.repos["a/m"] = checkpoint(**changes)
    with pytest.raises(ModelError, match=f"{message}.*Use a GGUF"):
        pull("a/m")
    assert "model.safetensors" not in hub.downloads
    assert stored(tmp_path) == []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lack lm_head.weight"),
        (lambda tensors: tensors.update({"model.layers.0.q_norm.weight": np.ones(4)}), "hold model.layers.0.q_norm"),
        (lambda tensors: tensors.update({"model.norm.weight": np.ones(3)}), "has the shape"),
        (lambda tensors: tensors.update({"model.norm.weight": np.ones(64, np.int8)}), "I8 numbers"),
    ],
)
def test_weights_that_would_make_a_different_model_are_refused(hub, edit, message):
    hub.repos["a/m"] = checkpoint(edit=edit)
    with pytest.raises(ModelError, match=message):
        pull("a/m")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_damaged_file_gets_one_line(hub, tmp_path, file):
    hub.repos["a/m"] = files = checkpoint()
    files[file] = files[file][:-9]
    with pytest.raises(ModelError, match=r"\ACannot import a/m: .*\Z"):
        pull("a/m")
    assert stored(tmp_path) == []


def test_a_missing_shard_is_named(hub):
    hub.repos["a/m"] = files = checkpoint(shards=2)
    del files["model-00002-of-00002.safetensors"]
    with pytest.raises(ModelError, match=r"00002-of-00002\.safetensors is missing"):
        pull("a/m")


def test_a_quant_that_cannot_be_made_lists_those_that_can(hub):
    hub.repos["a/m"] = checkpoint()
    with pytest.raises(ModelError, match=r"IQ1_S.*Q4_K_M"):
        pull("a/m:IQ1_S")


def test_a_store_that_cannot_be_written_is_named(hub, tmp_path):
    hub.repos["a/m"] = checkpoint()
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match=f"Cannot store a/m: .*{tmp_path}/file"):
        pull("a/m", SourceSettings(model_store=tmp_path / "file"))
