import pytest
from gguf import GGUFReader, GGUFWriter

from server.models import DEFAULT_MODEL, ModelError, SourceSettings, pull, resolve_model, resolve_models
from server.settings.server import ServerSettings
from tests.server.models.logits import logits_after


@pytest.fixture
def repo(hub, models):
    names = ["m-Q4_K_M.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    hub.repos["a/B"] = {name: b"GGUF" + name.encode() for name in names}
    hub.repos["a/B"]["mmproj-Q8_0.gguf"] = (models / "mmproj-qwen.gguf").read_bytes()
    return hub.repos["a/B"]


def test_a_pull_takes_every_part_of_the_quant_and_its_projector_and_nothing_else(hub, repo):
    path = pull("a/B:q8_0")
    assert path.name == "m-Q8_0-00001-of-00002.gguf"
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {
        name: content for name, content in repo.items() if "Q8_0" in name
    }


def test_a_pulled_split_model_is_the_whole_model(hub, models, tmp_path):
    whole = GGUFReader(models / "llama.gguf")
    architecture = whole.fields["general.architecture"].contents()
    writer = GGUFWriter(tmp_path / "m-F32.gguf", architecture, split_max_tensors=len(whole.tensors) // 2)
    for key, field in whole.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hub.repos["a/m"] = {f"F32/{part.name}": part.read_bytes() for part in tmp_path.glob("m-F32-*.gguf")}
    assert len(hub.repos["a/m"]) > 1
    assert (logits_after(pull("a/m:F32"), [72, 105]) == logits_after(models / "llama.gguf", [72, 105])).all()


@pytest.mark.parametrize("name", ["a/B", "a/B:Q4_K_M", "A/b:q4_k_m"])
def test_a_pulled_model_starts_with_no_request(hub, repo, name):
    path = pull("a/B")
    hub.requests.clear()
    assert pull(name) == path
    assert hub.requests == []


def test_a_name_without_a_quant_settles_for_what_is_here_only_when_the_hub_is_down(hub, repo):
    here = pull("a/B:Q8_0")
    hub.down = True
    assert pull("a/B") == here
    hub.down = False
    assert pull("a/B").name == "m-Q4_K_M.gguf"


def test_a_lost_part_is_fetched_again(hub, repo):
    second = pull("a/B:Q8_0").with_name("m-Q8_0-00002-of-00002.gguf")
    second.resolve().unlink()
    pull("a/B:Q8_0")
    assert second.read_bytes() == repo[second.name]


def test_a_model_changes_only_on_update(hub, repo):
    pull("a/B")
    repo["m-Q4_K_M.gguf"] = b"GGUF new"
    assert pull("a/B").read_bytes() != b"GGUF new"
    assert pull("a/B", update=True).read_bytes() == b"GGUF new"
    assert pull("a/B").read_bytes() == b"GGUF new"


def test_what_llama_server_downloaded_is_used(hub, monkeypatch, tmp_path):
    file = tmp_path / "llama cache" / "models--a--B" / "snapshots" / "0123" / "m-Q4_0.gguf"
    file.parent.mkdir(parents=True)
    file.write_bytes(b"GGUF")
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama cache"))
    assert pull("a/B:Q4_0") == file


def test_the_first_layout_of_the_store_is_still_read(hub, tmp_path):
    file = tmp_path / "forerun/models/v1/huggingfacetb/smollm2-1.7b-instruct/SmolLM2-1.7B-Instruct-Q4_0.gguf"
    file.parent.mkdir(parents=True)
    file.write_bytes(b"GGUF")
    assert pull(DEFAULT_MODEL) == resolve_model(ServerSettings()) == file


@pytest.mark.parametrize("variable", ["LLAMA_ARG_OFFLINE", "HF_HUB_OFFLINE"])
def test_offline_mode_sends_no_request(hub, repo, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(ModelError, match="offline mode"):
        pull("a/B")
    assert hub.requests == []


def test_a_gated_repository_asks_for_a_token_and_takes_one(hub, repo):
    hub.gated["a/B"] = "hf_secret"
    with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
        pull("a/B")
    assert pull("a/B", SourceSettings(hf_token="hf_secret")).exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/B:Q2_K", r"no GGUF for Q2_K. It has: m-Q4_K_M.gguf, m-Q8_0-00001-of-00002.gguf.$"),
        ("a/missing", "no repository a/missing"),
        ("a/empty", "no GGUF file, and no safetensors"),
    ],
)
def test_a_model_that_is_not_there_gets_one_line_that_says_what_is(hub, repo, name, message):
    hub.repos["a/empty"] = {"pytorch_model.bin": b""}
    with pytest.raises(ModelError, match=message):
        pull(name)


def test_a_hub_that_is_down_gets_one_line(hub, waits):
    hub.down = True
    with pytest.raises(ModelError, match=r"\ACould not get a/B from Hugging Face: .*503.*\Z"):
        pull("a/B")


def test_a_draft_repository_gives_its_head_before_its_models(hub, repo):
    settings = ServerSettings(hf_repo="a/B", hf_file="m-Q4_K_M.gguf", spec_draft_hf_repo="a/B:Q8_0")
    assert resolve_models(settings).spec_draft_model.name == "m-Q8_0-00001-of-00002.gguf"
    repo["mtp-m-F16.gguf"] = b"GGUF head"
    resolved = resolve_models(settings)
    assert (resolved.model.name, resolved.spec_draft_model.name) == ("m-Q4_K_M.gguf", "mtp-m-F16.gguf")


def draft_of(**settings):
    draft = resolve_models(ServerSettings(**{"hf_repo": "a/B", **settings})).spec_draft_model
    return draft and draft.read_bytes().removeprefix(b"GGUF").decode()


def add(repo, *names):
    repo.update({name: b"GGUF" + name.encode() for name in names})


def test_asking_for_mtp_fetches_the_head_nearest_to_the_models_quant(hub, repo):
    add(repo, "mtp-m-BF16.gguf", "mtp-m-Q4_0.gguf", "mtp-m-Q8_0.gguf", "dflash-m-Q4_K_M.gguf")
    assert draft_of(spec_draft_auto=False) is None
    assert draft_of(spec_type="draft-mtp") == "mtp-m-Q4_0.gguf"
    assert hub.downloads == ["mmproj-Q8_0.gguf", "m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf"]
    assert draft_of(hf_repo="a/B:Q8_0", spec_type="draft-mtp") == "mtp-m-Q8_0.gguf"
    hub.requests.clear()
    assert draft_of(spec_type="draft-mtp") == "mtp-m-Q4_0.gguf"
    assert hub.requests == []


def test_a_model_with_its_head_inside_needs_no_other_file_and_no_hub(hub, waits):
    hub.repos["a/B"] = {"m-MTP-Q4_K_M.gguf": b"GGUF", "config.json": b"{}", "model.safetensors": b""}
    assert draft_of(spec_type="draft-mtp") is None
    hub.down = True
    assert draft_of(spec_type="draft-mtp") is None
    assert (hub.downloads, waits) == (["m-MTP-Q4_K_M.gguf"], [])


def test_a_draft_file_names_a_file_of_the_draft_repository(hub, repo, tmp_path):
    add(repo, "mtp-m-F16.gguf", "small/d-Q8_0.gguf")
    assert draft_of(spec_draft_hf_repo="a/B", spec_draft_model="small/d-Q8_0.gguf") == "small/d-Q8_0.gguf"
    (local := tmp_path / "d.gguf").write_bytes(b"GGUFlocal")
    assert draft_of(spec_draft_hf_repo="a/B", spec_draft_model=local) == "local"
    assert draft_of(spec_draft_model=local, spec_type="draft-mtp") == "local"
    assert "mtp-m-F16.gguf" not in hub.downloads


def test_a_draft_repository_gives_the_best_kind_of_head_unless_a_drafter_is_named(hub, repo):
    for head in "eagle3-m.gguf", "dflash-m.gguf", "dspark-m.gguf", "mtp-m.gguf":
        add(repo, head)
        assert draft_of(spec_draft_hf_repo="a/B") == head
    assert draft_of(spec_draft_hf_repo="a/B", spec_type="draft-simple") == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    "file", ["mtp-m-F16", "MTP-m-F16", "MTP/m-F16", "dflash-m-F16", "dspark-m-F16", "m-eagle3-F16", "m.MMPROJ-F16"]
)
def test_a_head_or_a_projector_is_never_the_model(hub, repo, file):
    add(repo, f"{file}.gguf")
    with pytest.raises(ModelError, match="has no GGUF for F16"):
        pull("a/B:F16")


def test_a_path_to_any_part_gives_the_first_and_a_missing_part_is_named(tmp_path):
    first, second = (tmp_path / f"my model-0000{number}-of-00002.gguf" for number in (1, 2))
    second.write_bytes(b"GGUF")
    with pytest.raises(ModelError, match=r"00001-of-00002\.gguf is missing"):
        resolve_model(ServerSettings(model=second))
    first.write_bytes(b"GGUF")
    assert resolve_model(ServerSettings(model=second, hf_repo="a/B")) == first


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("no.gguf", "does not exist.$"),
        ("a/B:Q4_0", "use -hf a/B:Q4_0"),
        (".", "is a folder"),
        ("page", "not a GGUF"),
        ("~no-such-user/m.gguf", "does not exist"),
    ],
)
def test_a_wrong_path_says_what_is_wrong(monkeypatch, tmp_path, path, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page").write_text("<html>")
    with pytest.raises(ModelError, match=message):
        resolve_model(ServerSettings(model=path))
