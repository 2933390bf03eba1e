"""Flags, env vars and config files, as people really write them."""

import os
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from server.args.arguments import parse, read
from server.args.foreign import FOREIGN_FLAGS
from server.errors import UsageError
from server.settings.server import ServerSettings
from speculative import EngineSettings, SamplingParams
from speculative.settings.sampling import SamplingSettings


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


def invoke(*argv):
    return read(ServerSettings, [str(word) for word in argv], prog="forerun serve", description="")


def refusal(*argv):
    with pytest.raises(UsageError) as error:
        invoke(*argv)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "my.env").write_bytes(text if isinstance(text, bytes) else text.encode())
        return "--config", tmp_path / "my.env"

    return write


def test_a_flag_beats_an_env_var_which_beats_the_file(config):
    os.environ.update(LLAMA_ARG_CTX_SIZE="2", LLAMA_ARG_BATCH="2")
    file = config("LLAMA_ARG_CTX_SIZE=3\nLLAMA_ARG_BATCH=3\nLLAMA_ARG_UBATCH=3")
    found = invoke("-c", "1", *file)
    assert (found.settings.ctx_size, found.settings.batch_size, found.settings.ubatch_size) == (1, 2, 3)
    assert found.sources == {
        "ctx_size": "-c",
        "batch_size": "LLAMA_ARG_BATCH",
        "ubatch_size": f"LLAMA_ARG_UBATCH in {file[1]}, line 3",
    }


def test_a_flag_also_beats_a_variable_that_says_the_same_thing_another_way():
    os.environ["LLAMA_ARG_MODEL"] = "old.gguf"
    settings = invoke("--config", "hybrid-moe-8gb", "-ncmoe", "30", "-hf", "some/repo").settings
    assert (settings.cpu_moe, settings.n_cpu_moe, settings.model, settings.hf_repo) == (False, 30, None, "some/repo")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--ctx_size=8192 --top_p 0.5", {"ctx_size": 8192, "top_p": 0.5}),
        ("-c=8192 -c 4096", {"ctx_size": 4096}),
        (
            "–ctx-size 8192 -ot “exps=CPU” --no-mmap\r",
            {"ctx_size": 8192, "override_tensor": ("exps=CPU",), "mmap": False},
        ),
        ("-fa -c 1", {"flash_attn": "on", "ctx_size": 1}),
        ("-c 1 -fa", {"flash_attn": "on"}),
        ("-fa 0 --fit OFF", {"flash_attn": "off", "fit": "off"}),
        ("-n -1 --presence-penalty -.5 -s -1", {"n_predict": -1, "presence_penalty": -0.5, "seed": -1}),
        ("-ngl -1 -ngld -2", {"n_gpu_layers": "auto", "spec_draft_ngl": "all"}),
        ("-ngl ALL -ctk Q8_0", {"n_gpu_layers": "all", "cache_type_k": "q8_0"}),
        ("-ot a=CPU,b_c=CUDA0 --override-tensor=d=CPU", {"override_tensor": ("a=CPU", "b_c=CUDA0", "d=CPU")}),
        ("-ts 3/1 -fitt 256,512", {"tensor_split": (3, 1), "fit_target": (256, 512)}),
        ("-nkvo -no-kvu --swa-full=false", {"kv_offload": False, "kv_unified": False, "swa_full": False}),
        ("--no-op-offload --op-offload -cmoe", {"op_offload": True, "cpu_moe": True}),
        ("--model=~/a_b.gguf", {"model": Path.home() / "a_b.gguf"}),
        ('--chat-template-kwargs {"a_b":"x=y"}', {"chat_template_kwargs": {"a_b": "x=y"}}),
    ],
)
def test_flags_are_read_as_they_are_meant(line, expected):
    settings = invoke(*line.split(" ")).settings
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--samplers", "Top-K; temp,nucleus;"], {"samplers": ("top_k", "temperature", "top_p")}),
        (["--sampling-seq", "mta"], {"samplers": ("min_p", "temperature", "adaptive_p")}),
        (["--mirostat", "2", "--mirostat-ent", "3"], {"mirostat": 2, "mirostat_tau": 3}),
        (["--mirostat-lr", "0.5", "--dynatemp-exp", "2"], {"mirostat_eta": 0.5, "dynatemp_exponent": 2}),
        (["--dry-sequence-breaker", "none"], {"dry_sequence_breakers": ()}),
        (
            [word for text in (", ", "\\n", "\n\n", "é") for word in ("--dry-sequence-breaker", text)],
            {"dry_sequence_breakers": (", ", "\n", "\n\n", "é")},
        ),
    ],
)
def test_sampler_flags_change_only_what_they_name(words, expected):
    assert invoke(*words).settings.sampling_over(SamplingParams()) == SamplingParams(**expected)


def test_the_sampling_defaults_that_help_shows_are_those_that_apply():
    spelled_out = SamplingSettings(**{option.name: option.default for option in SamplingSettings.options()})
    assert spelled_out.sampling_over(SamplingParams(top_k=1)) == SamplingParams(seed=-1)


def test_a_switchs_env_var_has_a_no_form():
    os.environ.update(LLAMA_ARG_NO_MMAP="1", LLAMA_ARG_KV_OFFLOAD="disabled", LLAMA_ARG_NO_REPACK="false")
    settings = invoke().settings
    assert (settings.mmap, settings.kv_offload, settings.repack) == (False, False, True)


def test_flags_that_change_nothing_share_one_note():
    os.environ.update(LLAMA_ARG_NO_WEBUI="1", LLAMA_ARG_CONTEXT_SHIFT="0")
    found = invoke(*["--jinja", "--prio-draft", "-1", "--cache_reuse=256", "--no-perf", "-c", "5"])
    assert (found.settings.ctx_size, found.settings.webui) == (5, False)
    assert found.notes == [
        "Accepted, with no effect here: --jinja, --prio-draft, --cache-reuse, --no-perf, LLAMA_ARG_CONTEXT_SHIFT"
    ]


def test_every_missing_feature_and_mistake_is_named_at_once():
    os.environ["LLAMA_ARG_CONTEXT_SHIFT"] = "true"
    message = refusal(
        *["--tts-voice", "m.gguf", "--jinja", "--control-vector", "a.gguf", "--path", "www", "--ctx-szie", "5"]
    )
    assert message == (
        "unknown flag --ctx-szie (did you mean --ctx-size?); not supported: --tts-voice (speech), "
        "--control-vector (control vectors), --path (other HTTP layouts; use a reverse proxy), "
        "LLAMA_ARG_CONTEXT_SHIFT (context shift)"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--ngl 99", "did you mean -ngl?"),
        ("-temp 1", "did you mean --temp?"),
        ("--no-web-ui", "did you mean --no-webui?"),
        ("-m a.gguf --model b.gguf", "--model is given twice"),
        ("-m -c 5", "-m needs a value"),
        ("--port", "--port needs a value"),
        ("model.gguf", "unrecognized arguments: model.gguf"),
        ("-c 8k", "-c: bad value '8k': expected a valid integer"),
        ("-c 99999999999", "-c: bad value"),
        ("-np 0", "-np: bad value '0': expected 1 or more, or -1"),
        ("-np 300", "less than or equal to 256"),
        ("--n-rs-seq -1", "--n-rs-seq: bad value '-1': expected auto or a whole number from 0 up"),
        ("-fa maybe", "expected 'on', 'off' or 'auto'"),
        ("--top-p 2", "--top-p: bad value '2': top_p must be between 0 and 1"),
        ("--temp nan", "--temp: bad value 'nan'"),
        ("-ot exps", "expected PATTERN=BUFFER"),
        ("-ot (exps=CPU", "not a regular expression"),
        ("-ts 1,-1", "-ts: bad value"),
        ("--samplers top_k;tfs_z", "'tfs_z' is no sampler"),
        ("--sampler-seq kz", "'z' is no sampler"),
        ("--mirostat 3", "mirostat must be between 0 and 2"),
        ("-l 15043", "a signed bias"),
        ("--chat-template-kwargs {a:1}", "expected a JSON object"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(line, message):
    assert message in refusal(*line.split())


def test_a_misspelt_flags_value_is_not_printed():
    assert "hunter2" not in refusal("--api-kye=hunter2") + refusal("--api-kye", "hunter2")


def test_a_misspelt_env_var_stops_the_start():
    os.environ.update(LLAMA_ARG_CTX_SIZ="5", LLAMA_CLOUD_API_KEY="another program's")
    assert refusal() == "unknown setting LLAMA_ARG_CTX_SIZ (did you mean LLAMA_ARG_CTX_SIZE?)"


def test_a_config_file_of_comments_gets_a_note(config):
    assert invoke(*config("# LLAMA_ARG_CTX_SIZE=5")).notes[0].endswith("my.env sets nothing")


CLEAN = "LLAMA_ARG_CTX_SIZE=512\nLLAMA_ARG_MODEL=/my models/é.gguf\nLLAMA_ARG_OVERRIDE_TENSOR=\\.ffn_up$=CPU\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(keepends=True)),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  # a comment\n\n"),
        CLEAN.replace("LLAMA", "  export LLAMA"),
        CLEAN.replace("E=", "E = ").replace("512", "\u00a0512 "),
        CLEAN.replace("LLAMA_ARG_CTX_SIZE=512", "llama_arg_ctx_size=“512”"),
        "".join(f'{name}="{value}"\n' for name, _, value in (line.partition("=") for line in CLEAN.splitlines())),
        "FOLDER='/my models'\n" + CLEAN.replace("/my models", "${FOLDER}").replace("512", "${UNSET:-512}"),
    ],
)
def test_a_config_file_reads_the_same_however_it_was_saved(config, saved):
    settings = invoke(*config(saved)).settings
    assert (settings.ctx_size, str(settings.model)) == (512, "/my models/é.gguf")
    assert settings.override_tensor == (r"\.ffn_up$=CPU",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LLAMA_N_RS_SQE=7", "unknown setting LLAMA_N_RS_SQE (did you mean LLAMA_N_RS_SEQ?)"),
        ("LLAMA_CTX_SIZE=7", "did you mean LLAMA_ARG_CTX_SIZE?"),
        ("ctx_size=7", "did you mean LLAMA_ARG_CTX_SIZE?"),
        ("LLAMA_ARG_MMPROJ_URL=m.gguf", "not supported: LLAMA_ARG_MMPROJ_URL in"),
        ("LLAMA_N_RS_SEQ=many", "my.env, line 1: bad value 'many'"),
        ("# Title\n\n\n--ctx-size 7", "line 4: expected NAME=value"),
        ("LLAMA_ARG_PORT=1\nLLAMA_ARG_CPU_MOE", "line 2: expected NAME=value"),
        ('LLAMA_ARG_ALIAS="open', "line 1: expected NAME=value"),
        ("LLAMA_API_KEY=${MY_MISSING_KEY}", "line 1: the variable MY_MISSING_KEY is not set"),
        (b"GGUF\x03\0\0\0", "expected a text file"),
        ("\n", "my.env is empty"),
        ('\nLLAMA_ARG_CACHE_DIR="D:\\temp\\forerun"', "line 2: a backslash here could be an escape"),
        (r"LLAMA_ARG_CACHE_DIR='\\host\share'", "line 1: two backslashes"),
        ("\nLLAMA_ARG_CTX_SIZE=8.000", "line 2: bad value '8.000': write a number with no thousands separator"),
        ("LLAMA_ARG_FIT_TARGET=1,024", "no thousands separator"),
        ("LLAMA_ARG_CACHE_DIR=/data/$MY_MISSING_USER", "line 1: the variable after $ is not set"),
        ("LLAMA_ARG_CACHE_DIR=%APPDATA%/cache", "line 1: only $NAME"),
        ("LLAMA_ARG_CACHE_DIR=/data ; the big disk", "line 1: a comment starts with #"),
        ("LLAMA_ARG_CACHE_DIR=/data GGML_A=1", "line 1: give each variable a line"),
        ("LLAMA_ARG_CACHE_DIR=„/data“", "line 1: the quotes do not pair up"),
        ("LLAMA_ARG_MODEL=/é.gguf\r\n# caf".encode() + b"\xe9", "line 2: this is not UTF-8"),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "line 3: this is not UTF-8"),
    ],
)
def test_a_mistake_in_a_config_file_stops_the_start(config, text, message):
    assert message in refusal(*config(text))


@pytest.mark.parametrize(
    ("line", "name", "expected"),
    [
        ("CACHE_DIR=/data/$MY_USER", "cache_dir", Path("/data/dana")),
        ('CACHE_DIR="/data/${MY_USER}s" # $HOME', "cache_dir", Path("/data/danas")),
        ("CACHE_DIR='/data/$MY_USER'", "cache_dir", Path("/data/$MY_USER")),
        (r"CACHE_DIR=D:\temp\forerun", "cache_dir", Path(r"D:\temp\forerun")),
        (r"CACHE_DIR='D:\temp\forerun'", "cache_dir", Path(r"D:\temp\forerun")),
        (r'CACHE_DIR="D:\\temp"', "cache_dir", Path(r"D:\temp")),
        ('CHAT_TEMPLATE_KWARGS={"a": "say “hi”"}', "chat_template_kwargs", {"a": "say “hi”"}),
        (r'CHAT_TEMPLATE_KWARGS="{\"a\": 1}"', "chat_template_kwargs", {"a": 1}),
        ('THINK_BUDGET_MESSAGE="Enough.\nAnswer."', "reasoning_budget_message", "Enough.\nAnswer."),
        ("TIMEOUT=1.000", "timeout", 1),
    ],
)
def test_a_value_in_a_config_file_is_the_one_that_was_meant(config, line, name, expected):
    os.environ["MY_USER"] = "dana"
    assert getattr(invoke(*config(f"LLAMA_ARG_{line}")).settings, name) == expected


def test_a_files_other_variables_go_to_the_environment_unless_it_has_them(config):
    os.environ["GGML_B"] = "mine"
    invoke(*config("GGML_A=8\nGGML_B=8\nLLAMA_TRACE=1\nLLAMA_ARG_CTX_SIZE=7"))
    names = ("GGML_A", "GGML_B", "LLAMA_TRACE", "LLAMA_ARG_CTX_SIZE")
    assert [os.environ.get(name) for name in names] == ["8", "mine", "1", None]


@pytest.mark.parametrize("name", ["qwen35-mtp", "qwen35-mtp.env", "configs/qwen35-mtp.env"])
def test_a_preset_is_found_by_name_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert invoke("--config", name).settings.n_rs_seq == 3
    assert "the presets are cpu, draft-model," in refusal("--config", "qwen")


def test_another_command_keeps_its_own_flags_and_shares_the_servers_file(config):
    def extend(parser):
        parser.add_argument("prompt")
        parser.add_argument("-s", "--system")

    argv = ["-s", "be brief", "--seed", "3", "- a list", *map(str, config("LLAMA_ARG_PORT=1\nLLAMA_ARG_CTX_SIZE=7"))]
    settings, arguments = parse(EngineSettings, argv, prog="forerun generate", description="", extend=extend)
    assert (settings.seed, settings.ctx_size, arguments.system, arguments.prompt) == (3, 7, "be brief", "- a list")


def test_no_flag_or_env_name_has_two_meanings():
    options = ServerSettings.options()
    names = Counter(name for option in options for name in option.flags + option.off_flags + option.env_names)
    names.update(name for flag in FOREIGN_FLAGS for name in (*flag.flags, flag.env) if name)
    names.update(
        f"field {name}"
        for owner in ServerSettings.__mro__
        for name in vars(owner).get("__annotations__", ())
        if name in ServerSettings.model_fields
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_a_space_at_the_edge_of_a_value_and_an_empty_variable_are_kept(config):
    os.environ["NOTHING"] = ""
    file = config("LLAMA_ARG_REASONING_BUDGET_MESSAGE=' So: '\nLLAMA_ARG_ALIAS=a${NOTHING}b${NOTHING:-c}")
    settings = invoke(*file, "--dry-sequence-breaker", " ", " ").settings

    assert (settings.reasoning_budget_message, settings.alias) == (" So: ", ("abc",))
    assert settings.dry_sequence_breaker == (" ",)
    assert "is empty" in refusal(*config("LLAMA_API_KEY=${NOTHING}"))
