"""Which models a router has, and with which settings."""

import os
import shutil

import pytest

from server.args.arguments import read
from server.cli.main import main
from server.errors import UsageError
from server.router import discovery
from server.router.catalog import look_up, read_catalog, serves_several
from server.settings.server import ServerSettings
from tests.support.ollama_store import store_model

PRESET = """version = 1
; For all
[*]
c = 1000
temp = 0.5   ; cooler
jinja = true

[big one]
model = "models\\big; 2.gguf"
LLAMA_ARG_CACHE_RAM = 7
ctx-size = 2000
alias = large, huge
no-cache-prompt = true
chat-template-kwargs = {"a": "b;c"}
lora-scaled = loras\\sql.gguf:0.5
load-on-startup = true
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(discovery, "_USUAL_STORES", ())
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.chdir(tmp_path)


def invoke(*flags):
    return read(ServerSettings, list(map(str, flags)), prog="forerun serve", description="")


def catalog(*flags):
    return {entry.name: entry for entry in read_catalog(invoke(*flags))}


def presets(folder, text, *flags, encoding="utf-8"):
    (folder / "models.ini").write_bytes(text.encode(encoding))
    return catalog("--models-preset", "models.ini", *flags)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"GGUF")


def test_only_the_routers_flags_make_a_router():
    assert not any(serves_several(invoke(*flags)) for flags in ([], ["-m", "a.gguf", "--models-max", 2]))
    assert all(serves_several(invoke(*flags)) for flags in (["--models-max", 4], ["--models-dir", "."]))
    with pytest.raises(UsageError, match="-m asks for one model, and --models-dir for several"):
        serves_several(invoke("-m", "a.gguf", "--models-dir", "."))


def test_a_folder_gives_its_files_and_its_subfolders(tmp_path):
    parts = [f"x-0000{n}-of-00002.gguf" for n in (1, 2)]
    touch(tmp_path / "m", "a.gguf", "._a.gguf", "notes.txt", "mmproj-a.gguf", *parts, *(f"split/{p}" for p in parts))
    touch(tmp_path / "m", "b/b-Q4_0.gguf", "b/mtp-b.gguf", "two/q4.gguf", "two/q8.gguf", "empty/readme.md")
    found = catalog("--models-dir", "m", "--cache-dir", "cache", "-a", "ignored")
    assert {name: str(entry.settings.model) for name, entry in found.items()} == {
        "a": "m/a.gguf",
        "b": "m/b/b-Q4_0.gguf",
        "split": f"m/split/{parts[0]}",
        "two/q4": "m/two/q4.gguf",
        "two/q8": "m/two/q8.gguf",
        "x": f"m/{parts[0]}",
    }
    assert found["b"].settings.spec_draft_model.name == "mtp-b.gguf" and not found["a"].settings.spec_draft_model
    folders = {entry.settings.cache_dir for entry in found.values()}
    assert len(folders) == 6 and {str(folder.parent) for folder in folders} == {"cache"}
    with pytest.raises(UsageError, match="--models-dir missing cannot be read"):
        catalog("--models-dir", "missing")


def companions(entry):
    return [path and path.name for path in (entry.settings.mmproj, entry.settings.spec_draft_model)]


@pytest.mark.parametrize(
    ("folder", "name"),
    [("m/a", "a"), (f"hub/models--Own--M/snapshots/{'0' * 40}", "Own/M:Q8_0")],
    ids=["own", "pulled"],
)
def test_a_model_gets_the_projector_and_the_head_that_lie_beside_it(tmp_path, models, folder, name):
    touch(tmp_path / folder, "a-Q8_0.gguf", "eagle3-a.gguf", "dflash-a.gguf", "DSpark-a.gguf", "mmproj-F32.gguf")
    (tmp_path / "m").mkdir(exist_ok=True)
    projector = shutil.copy(models / "mmproj-qwen.gguf", tmp_path / folder / "mmproj-F16.gguf")

    def found(*flags, text=""):
        [entry] = presets(tmp_path, text, "--models-dir", "m", *flags).values()
        assert entry.name == name
        return companions(entry)

    assert found() == found(text="[*]\nmd = all.gguf") == ["mmproj-F16.gguf", "DSpark-a.gguf"]
    assert found("--no-mmproj", "--spec-type", "draft-eagle3") == [None, "eagle3-a.gguf"]
    assert found(text=f"[{name}]\nspec-type = draft-dflash\nmm = own.gguf") == ["own.gguf", "dflash-a.gguf"]
    # Like one that reads only sound, this file has no vision encoder.
    shutil.copy(models / "llama.gguf", projector)
    assert found("--spec-type", "ngram-mod") == [None, None]


def test_no_model_of_a_folder_is_lost_without_a_word(tmp_path, caplog):
    touch(tmp_path / "m", "qwen-mtp-q4.gguf", "b/b-mtp-q4.gguf", "a.gguf", "a/q4.gguf", os.fsdecode(b"\xe9.gguf"))
    found = catalog("--models-dir", "m")
    assert {name: companions(entry) for name, entry in found.items()} == {
        name: [None, None] for name in ("a", "b", "qwen-mtp-q4")
    }
    assert "m/a/q4.gguf is left out: the name a means m/a.gguf" in caplog.text and "not UTF-8" in caplog.text


def test_two_spellings_of_one_models_section_are_refused(tmp_path):
    touch(tmp_path, "m/a.gguf")
    with pytest.raises(UsageError, match=r"line 3: a already has a section, at models\.ini, line 1"):
        presets(tmp_path, "[a]\nc = 5\n[A]\ntemp = 1", "--models-dir", "m")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", " \r\n"), ("utf-16", "\r\n")])
def test_a_preset_may_be_typed_on_windows(tmp_path, encoding, newline):
    [entry] = presets(tmp_path, PRESET.replace("\n", newline), encoding=encoding).values()
    settings = entry.settings
    assert (str(settings.model), settings.alias) == ("models/big; 2.gguf", ("big one", "large", "huge"))
    assert (settings.ctx_size, settings.temperature, settings.cache_ram, settings.cache_prompt) == (2000, 0.5, 7, False)
    assert settings.lora_scaled == ("loras/sql.gguf:0.5",)
    assert settings.chat_template_kwargs == {"a": "b;c"} and entry.preset.load_on_startup


def test_a_flag_beats_a_section_which_beats_the_star_which_beats_the_environment(tmp_path, monkeypatch):
    for name in ("CTX_SIZE", "TOP_K", "BATCH", "CACHE_RAM"):
        monkeypatch.setenv(f"LLAMA_ARG_{name}", "100")
    touch(tmp_path, "m/a.gguf")
    text = "[*]\nc = 200\ntop-k = 200\nb = 200\n[A]\nc = 300\ntop-k = 300\n"
    settings = presets(tmp_path, text, "--models-dir", "m", "-c", 400)["a"].settings
    assert (settings.ctx_size, settings.top_k, settings.batch_size, settings.cache_ram) == (400, 300, 200, 100)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ctx-szie = 5", "did you mean --ctx-size"),
        ("c = many", "bad value 'many'"),
        ("c = 8.000", "thousands separator"),
        ("C = 4096", "C is another flag than c"),
        ("c 5", "expected [NAME], KEY = VALUE"),
        ("[b", "expected [NAME]"),
        ("[a]", "already at models.ini, line 1"),
        ("api-key = secret", "would not protect"),
        ("context-shift = true", "not supported"),
        ("load-on-startup = maybe", "bad value"),
    ],
)
def test_a_broken_preset_is_named_with_its_line(tmp_path, line, words):
    with pytest.raises(UsageError, match=r"models\.ini, line 4") as error:
        presets(tmp_path, f"[a]\nm = a.gguf\n\n{line}\n")
    assert words in str(error.value) and "secret" not in str(error.value)


def test_one_name_cannot_mean_two_models_and_what_has_no_effect_is_said(tmp_path, caplog):
    with pytest.raises(UsageError, match="the name a would mean both a and b"):
        presets(tmp_path, "[a]\nm = a.gguf\n[b]\nm = b.gguf\nalias = a")
    assert list(presets(tmp_path, "[a]\nm = a.gguf\nport = 1\n[gone]\nc = 5")) == ["a"]
    assert "port in models.ini, line 3 has no effect" in caplog.text and "line 4: [gone] is left out" in caplog.text


def test_a_pulled_model_answers_to_llama_servers_name_too(tmp_path):
    touch(tmp_path, f"hub/models--Own--M/snapshots/{'0' * 40}/M-UD-Q4_K_XL.gguf")
    [entry] = presets(tmp_path, "[own/m:q4_k_xl]\nc = 5").values()
    assert entry.settings.alias == ("Own/M:UD-Q4_K_XL", "Own/M:Q4_K_XL") and entry.settings.ctx_size == 5


def test_a_dry_run_shows_each_models_own_settings(tmp_path, capsys):
    presets(tmp_path, PRESET)
    assert main(["serve", "--models-preset", "models.ini", "--dry-run"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.startswith("big one") and "--ctx-size 2000" in shown
    assert main(["serve", "--models-preset", "models.ini", "--api-key-file", "missing", "--dry-run"]) == 1
    assert main(["serve", "--models-preset", "models.ini", "--ssl-cert-file", "missing", "--dry-run"]) == 1


def test_ollamas_store_gives_each_model_its_files_and_its_modelfiles_settings(models, tmp_path):
    layers = {"model": models / "qwen35.gguf", "projector": models / "mmproj-qwen.gguf", "system": "Arr, ü.".encode()}
    parameters = {"temperature": 0.5, "num_ctx": 512, "stop": ["a,b", " c"], "num_gpu": 3}
    for name in ("registry.ollama.ai/library/a/latest", "registry.ollama.ai/team/b/8b", "hf.co/c/d/Q8_0"):
        store_model(tmp_path / "store", name, **layers, params=parameters, template=b"{{ .Prompt }}")
    entries = presets(tmp_path, "[*]\ntemp = 2\ntop-k = 7\n[a]\ntemp = 1", "--models-from", "store")
    settings = entries["team/b:8b"].settings

    assert list(entries) == ["a:latest", "hf.co/c/d:Q8_0", "team/b:8b"]
    assert (settings.temperature, settings.top_k, entries["a:latest"].settings.temperature) == (0.5, 7, 1)
    assert (settings.system_prompt, settings.reverse_prompt, settings.ctx_size) == ("Arr, ü.", ("a,b", " c"), 512)
    assert settings.mmproj.read_bytes() == layers["projector"].read_bytes()


def test_a_preset_with_its_own_model_keeps_its_name_beside_ollamas(models, tmp_path):
    store_model(tmp_path / "store", "registry.ollama.ai/library/a/latest", model=models / "llama.gguf")
    entries = presets(tmp_path, f"[a]\nmodel = {models / 'qwen35.gguf'}", "--models-from", "store")

    assert list(entries) == ["a", "a:latest"]
    assert look_up("a", entries.values()).settings.model.name == "qwen35.gguf"


def test_a_model_of_ollamas_that_cannot_be_served_is_named_with_the_reason_and_costs_no_other(models, tmp_path, caplog):
    good, store = models / "llama.gguf", tmp_path / "store"
    bare = good.read_bytes().replace(b"tokenizer.chat_template", b"tokenizer.gone_template")
    cases = {
        "no Jinja chat template": {"model": bare},
        "is not a GGUF file": {"model": b"nothing"},
        "no GGUF file": {},
        "MESSAGE lines": {"model": good, "messages": []},
        "bad value": {"model": good, "params": {"temperature": "hot"}},
        "manifest is damaged": {"model": good, "params": [1]},
    }
    for number, layers in enumerate([*cases.values(), {"model": good}]):
        store_model(store, f"registry.ollama.ai/library/m/{number}", **layers)
    escaping = store_model(store, "registry.ollama.ai/library/m/7", model=good)
    escaping.write_text(escaping.read_text().replace("sha256:", "../"))
    entries = catalog("--models-max", 1, "--models-from", store)

    assert [name for name, entry in entries.items() if entry.listed] == ["m:6"]
    for number, words in enumerate(cases):
        assert words in entries[f"m:{number}"].fault and entries[f"m:{number}"].fault in caplog.text
    assert presets(tmp_path, "[m:0]\nchat-template = chatml", "--models-from", store)["m:0"].listed


@pytest.mark.parametrize("flag", ["--models-from", "--models-dir"])
def test_lm_studios_layout_gives_the_names_of_its_repositories(models, tmp_path, flag):
    (folder := tmp_path / "lm/maker/Model-GGUF").mkdir(parents=True)
    for name in ("Model-Q8_0.gguf", "Model-Q4_K_M.gguf"):
        shutil.copy(models / "qwen35.gguf", folder / name)
    shutil.copy(models / "mmproj-qwen.gguf", folder / "mmproj-Model-F16.gguf")
    entries = catalog("--models-max", 1, flag, "lm")

    assert list(entries) == ["maker/Model-GGUF:Q4_K_M", "maker/Model-GGUF:Q8_0"]
    assert look_up("maker/model-gguf", entries.values()).settings.model.name == "Model-Q4_K_M.gguf"
    assert all(entry.settings.mmproj for entry in entries.values())


def test_only_presets_that_differ_in_what_a_request_may_set_share_a_load(tmp_path):
    own = ["", "temp = 0\nreasoning = off\nsystem-prompt = Hi\nn = 5\nalias = x", "c = 512", "chat-template = chatml"]
    text = "".join(f"[{number}]\nm = m.gguf\n{keys}\n" for number, keys in enumerate(own))
    first, *others = presets(tmp_path, text, "--cache-dir", "cache").values()

    assert [other.load_settings == first.load_settings for other in others] == [True, False, False]


def test_there_is_one_default_at_most(tmp_path):
    with pytest.raises(UsageError, match="only one model can be the default"):
        presets(tmp_path, "[*]\ndefault = on\n[a]\nm = a.gguf\n[b]\nm = b.gguf")
