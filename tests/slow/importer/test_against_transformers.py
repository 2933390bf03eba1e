"""An imported model gives the ids of `tokenizers` and the logits of transformers."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from server.models import SourceSettings, pull
from speculative import Vocabulary
from tests.server.editors.reference import STORED, assert_same_scores, assert_same_vectors
from tests.server.models.checkpoints import TEXT, VARIANTS, checkpoint
from tests.server.models.hub import serving
from tests.server.models.logits import logits_after
from tests.support.cache import CACHE
from tests.support.real_models import THINKER

pytestmark = pytest.mark.timeout(3600)

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE_PACKAGES = ("torch==2.13.0", "transformers==5.27.1")

_PIECES = [*TEXT.split(" "), " ", "  ", "\n", "\r\n", "\t", "I'LL", "3.14159", "日本語", "🦙", "Привет", "});", "/"]
_random = random.Random(0)
TEXTS = [
    TEXT,
    "<s>one<call>two</s><turn><|im_start|>user\nHi<|im_end|>",
    *Path(__file__).read_text().split("\n\n"),
    *("".join(_random.choices(_PIECES, k=_random.randint(1, 20))) for _ in range(500)),
]


@pytest.fixture(scope="module")
def python():
    # torch stays out of Forerun's own environment, where its absence shows that an import does not need it.
    python = CACHE / "importer-venv" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *REFERENCE_PACKAGES], check=True)
    return python


def from_transformers(python, script, cases):
    command = [python, Path(__file__).with_name(script)]
    return json.loads(
        subprocess.run(command, input=json.dumps(cases), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


@pytest.fixture(scope="module")
def expected(python, tmp_path_factory):
    folders = {REAL: snapshot_download(REAL, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])}
    for name, variant in VARIANTS.items():
        folders[name] = tmp_path_factory.mktemp(name)
        for file, content in checkpoint(**variant).items():
            (folders[name] / file).write_bytes(content)
    cases = {name: {"folder": str(folder), "texts": TEXTS} for name, folder in folders.items()}
    return from_transformers(python, "reference.py", cases)


def assert_same_model(path, expected):
    vocabulary = Vocabulary.load(path)
    for text, ids in zip(TEXTS, expected["ids"], strict=True):
        assert vocabulary.tokenize(text, add_special=True, parse_special=True) == ids, text
    np.testing.assert_allclose(logits_after(path, expected["ids"][0]), expected["logits"], atol=0.02, rtol=0)


def divergence(path, expected):
    logits = logits_after(path, expected["ids"][0])
    ours, theirs = (row - np.logaddexp.reduce(row) for row in (logits, np.array(expected["logits"])))
    return np.exp(theirs) @ (theirs - ours)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_kind_of_checkpoint_becomes_the_same_model(name, expected, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        hub.repos[f"tiny/{name}"] = checkpoint(**VARIANTS[name])
        assert_same_model(pull(f"tiny/{name}:F32"), expected[name])


def test_a_real_model_becomes_the_same_model(expected, tmp_path):
    assert_same_model(pull(f"{REAL}:F16", SourceSettings(model_store=tmp_path)), expected[REAL])


@pytest.mark.parametrize(("quant", "nats"), [("Q8_0", 0.02), ("Q4_K_M", 0.2), ("Q4_0", 0.5)])
def test_a_quantised_real_model_predicts_nearly_the_same(quant, nats, expected, tmp_path):
    assert divergence(pull(f"{REAL}:{quant}", SourceSettings(model_store=tmp_path)), expected[REAL]) < nats


def test_smollm3_keeps_its_ids_and_predicts_nearly_the_same(python):
    """transformers needs 13 GiB for it."""
    path, repo = pull(THINKER), THINKER.partition(":")[0]
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    files = [
        hf_hub_download(repo, name)
        for name in ("config.json", "tokenizer.json", "model.safetensors.index.json", *shards)
    ]
    case = {"folder": str(Path(files[0]).parent), "texts": TEXTS}
    expected, vocabulary = from_transformers(python, "reference.py", {repo: case})[repo], Vocabulary.load(path)

    assert [vocabulary.tokenize(text, add_special=True, parse_special=True) for text in TEXTS] == expected["ids"]
    assert divergence(path, expected) < 0.5


def test_imported_encoders_give_the_same_vectors_and_scores(python, tmp_path):
    live = from_transformers(python, "encoder_reference.py", STORED | {"texts": [*STORED["texts"], *TEXTS[-40:]]})
    for kind, assert_same in (("vectors", assert_same_vectors), ("scores", assert_same_scores)):
        for repo in live[kind]:
            assert_same(pull(repo, SourceSettings(model_store=tmp_path)), live, repo)
