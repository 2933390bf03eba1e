"""The manual's examples, as they are printed but for the port."""

import re
import subprocess
import sys

import openai
import pytest
import yaml
from PIL import Image

from tests.support.real_models import CORES, SEER, SMALL, THINKER
from tests.support.servers import ROOT, process

pytestmark = pytest.mark.timeout(1200)
ADDRESS = "http://127.0.0.1:8080"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def printed_by(example, folder, url=ADDRESS):
    command = [sys.executable, "-c", example.replace(ADDRESS, url)]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


OPENAI, ANTHROPIC, TOOL_LOOP, IMAGE, *WITH_NO_SERVER = blocks("python.md", "python")


@pytest.fixture(scope="module")
def thinker():
    with process("-hf", THINKER, "--reasoning", "off", "-t", CORES, "-c", 4096, "--seed", 1) as server:
        yield server


@pytest.mark.parametrize(
    ("example", "answer"),
    [(OPENAI, "Oslo"), (ANTHROPIC, "Oslo"), (TOOL_LOOP, "17")],
    ids=["openai", "anthropic", "tools"],
)
def test_a_client_gets_its_answer(thinker, tmp_path, example, answer):
    assert answer in printed_by(example, tmp_path, thinker.url)


def test_a_picture_is_seen(tmp_path):
    Image.new("RGB", (256, 256), "red").save(tmp_path / "picture.png")
    with process("-hf", SEER, "--image-max-tokens", 64, "--temp", 0) as server:
        assert "red" in printed_by(IMAGE, tmp_path, server.url).lower()


@pytest.mark.parametrize("example", WITH_NO_SERVER, ids=["serving", "generate", "step"])
def test_a_script_counts_on(tmp_path, example):
    assert printed_by(example, tmp_path).split()[0] == "four,"


def test_each_model_of_the_editors_configuration_does_its_job(tmp_path):
    """These are the routes that Continue calls for each role. SmolLM2 stands in for the completion model."""
    [preset], [configuration] = blocks("editors.md", "ini"), blocks("editors.md", "yaml")
    (tmp_path / "editor.ini").write_text(re.sub(r"ggml-org/\S+", SMALL, preset))
    models = {role: model for model in yaml.safe_load(configuration)["models"] for role in model["roles"]}
    with process("--models-preset", tmp_path / "editor.ini", "--models-from", "none", "-t", CORES) as server:
        [base] = {model["apiBase"].replace(ADDRESS, server.url) for model in models.values()}
        client = openai.OpenAI(base_url=base, api_key="none")
        question = [{"role": "user", "content": "What is the capital of Norway?"}]
        chat = client.chat.completions.create(model=models["chat"]["model"], messages=question, temperature=0)
        completion = client.completions.create(
            model=models["autocomplete"]["model"], prompt="One, two, three,", temperature=0, max_tokens=2
        )
        chunk = "word " * models["embed"]["embedOptions"]["maxChunkSize"]
        embedded = client.embeddings.create(model=models["embed"]["model"], input=[chunk])
        loaded = {
            model["id"] for model in server.http.get("/models").json()["data"] if model["status"]["value"] == "loaded"
        }
    assert "Oslo" in chat.choices[0].message.content
    assert completion.choices[0].text == " four,"
    assert len(embedded.data[0].embedding) == 384
    assert loaded == {model["model"] for model in models.values()}
