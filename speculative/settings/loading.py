"""The settings that shape a load. Each that llama-server has keeps its flag, env name and meaning."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError, field_validator

from speculative.kernel_builds import INSTRUCTION_SETS
from speculative.settings.options import Settings, setting

# llama.cpp's limits, and what its 32-bit fields hold with room for rounding up.
MOST_SEQUENCES = 256
MOST_DEVICES = 16
_LARGEST = 2**30
_LONGEST_METADATA = 127
_METADATA_TYPES: dict[str, Any] = {
    "int": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "float": FiniteFloat,
    "bool": bool,
    "str": str,
}


def _count_or(*words: str, minus_one: str | None = None) -> BeforeValidator:
    def read(value: Any) -> int | str:
        text = str(value).strip().lower()
        if text in words:
            return text
        if text.isascii() and text.isdigit() and int(text) <= _LARGEST:
            return int(text)
        if minus_one and re.fullmatch(r"-\d+", text):
            return minus_one if text == "-1" else words[-1]
        raise ValueError(f"expected {', '.join(words)} or a whole number from 0 up")

    return BeforeValidator(read)


def _check_override(text: str) -> str:
    pattern, _, buffer = text.rpartition("=")
    if not pattern or not buffer:
        raise ValueError(f"expected PATTERN=BUFFER, such as exps=CPU, not {text!r}")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    return text


def _read_metadata(text: str) -> tuple[str, int | float | bool | str]:
    if not (match := re.fullmatch(r"([^=\0]+)=(int|float|bool|str):([^\0]*)", text)):
        raise ValueError(f"expected KEY=TYPE:VALUE, such as tokenizer.ggml.add_bos_token=bool:false, not {text!r}")
    key, kind, value = match.groups()
    if max(len(os.fsencode(key)), len(os.fsencode(value))) > _LONGEST_METADATA:
        raise ValueError(f"a key or a value may have at most {_LONGEST_METADATA} bytes")
    try:
        return key, TypeAdapter(_METADATA_TYPES[kind]).validate_strings(value)
    except ValidationError:
        raise ValueError(f"{value!r} is no {kind}") from None


def _check_metadata(text: str) -> str:
    _read_metadata(text)
    return text


CacheType = Literal["auto", "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]
Layers = Annotated[int | Literal["auto", "all"], _count_or("auto", "all", minus_one="auto")]
Snapshots = Annotated[int | Literal["auto"], _count_or("auto")]
Override = Annotated[str, AfterValidator(_check_override)]
MetadataOverride = Annotated[str, AfterValidator(_check_metadata)]
Amount = Annotated[float, Field(ge=0)]


class ModelSettings(Settings):
    """The model file"""

    model: Path | None = setting(None, "A GGUF file, or the first of a split set", flags=("-m",))
    load_mode: Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"] = setting(
        "auto", "How the weights are read: mapped, copied, locked in RAM, or with direct I/O", flags=("-lm",)
    )
    mmap: bool = setting(True, "Older form of --load-mode: --no-mmap copies the weights into RAM")
    mlock: bool = setting(False, "Older form of --load-mode: lock the weights in RAM")
    direct_io: bool = setting(False, "Older form of --load-mode dio", flags=("-dio",), off=("-ndio",))
    lazy_mode: Literal["off", "auto", "on"] = setting(
        "auto", "Read very large embedding tensors on demand", flags=("-lzm",)
    )
    repack: bool = setting(True, "Repack weights into the layout that this CPU multiplies fastest", off=("-nr",))
    cpu_kernels: Literal["auto", "ggml", *INSTRUCTION_SETS] = setting(  # type: ignore[valid-type]
        "auto", "Whose kernels compute on the CPU. auto: Forerun's where they can run. An instruction set forces it"
    )
    check_tensors: bool = setting(False, "Check the weights for invalid values while loading")
    override_kv: tuple[MetadataOverride, ...] = setting(
        (), "KEY=TYPE:VALUE, in place of the file's metadata. The types are int, float, bool and str"
    )

    @property
    def metadata_overrides(self) -> dict[str, int | float | bool | str]:
        return dict(map(_read_metadata, self.override_kv))

    @property
    def effective_load_mode(self) -> str:
        if self.load_mode != "auto":
            return self.load_mode
        if self.direct_io:
            return "dio"
        if self.mlock:
            return "mmap+mlock" if self.mmap else "mlock"
        return "auto" if self.mmap else "none"


class ContextSettings(Settings):
    """Context"""

    ctx_size: int | None = setting(
        None,
        "Tokens of context over all slots. 0: all that the model was trained for. Unset: as much of that as fits",
        flags=("-c",),
        ge=0,
        le=_LARGEST,
    )
    parallel: int = setting(
        -1,
        "Slots: requests that run at once. -1: four, with a unified KV cache",
        flags=("-np",),
        env="LLAMA_ARG_N_PARALLEL",
        ge=-1,
        le=MOST_SEQUENCES,
    )
    kv_unified: bool | None = setting(
        None,
        "Let the slots share the context, instead of dividing it. Unset: on if --parallel is unset",
        flags=("-kvu",),
        off=("-no-kvu",),
    )
    batch_size: int = setting(
        2048, "Most tokens in one call to llama.cpp", flags=("-b",), env="LLAMA_ARG_BATCH", ge=1, le=_LARGEST
    )
    ubatch_size: int = setting(
        512,
        "Most tokens in one pass: the micro-batch. Unset, a long context on ggml's CPU kernels may lower it to 128",
        flags=("-ub",),
        env="LLAMA_ARG_UBATCH",
        ge=1,
        le=_LARGEST,
    )
    flash_attn: Literal["on", "off", "auto"] = setting(
        "auto",
        "Flash attention. auto: on, but off on ggml's CPU kernels where that is faster",
        flags=("-fa",),
        bare="on",
    )
    cache_type_k: CacheType = setting(
        "auto", "Type of the KV cache's keys. auto: f16, or bf16 where ggml's CPU kernels prefer it", flags=("-ctk",)
    )
    cache_type_v: CacheType = setting("auto", "Type of the KV cache's values", flags=("-ctv",))
    swa_full: bool = setting(False, "Keep the whole context in sliding-window layers too")
    n_rs_seq: Snapshots = setting(
        "auto",
        "Snapshots of recurrent state for each slot: the draft tokens that a hybrid model can undo at no cost. "
        "0: checkpoints only. auto: a model drafter's draft length, or more within --rs-budget",
        env="LLAMA_N_RS_SEQ",
    )
    rs_budget: int = setting(
        768, "MiB that automatic snapshots may take over all slots, with a device's rollback checkpoints", ge=0
    )

    @field_validator("parallel")
    @classmethod
    def _some_slots(cls, value: int) -> int:
        if value == 0:
            raise ValueError("expected 1 or more, or -1")
        return value


class RopeSettings(Settings):
    """RoPE and YaRN. What is unset comes from the model"""

    rope_scaling: Literal["none", "linear", "yarn"] | None = setting(
        None, "How RoPE is scaled", env="LLAMA_ARG_ROPE_SCALING_TYPE"
    )
    rope_scale: float | None = setting(None, "Stretch the context by this factor", gt=0)
    rope_freq_base: float = setting(0.0, "RoPE's base frequency", ge=0)
    rope_freq_scale: float = setting(0.0, "RoPE's frequency factor: 1 / --rope-scale", ge=0)
    yarn_orig_ctx: int = setting(0, "The context that the model was trained at", ge=0, le=_LARGEST)
    yarn_ext_factor: float = setting(-1.0, "YaRN's share of extrapolation")
    yarn_attn_factor: float = setting(-1.0, "YaRN's scale of attention")
    yarn_beta_fast: float = setting(-1.0, "YaRN's low correction dimension")
    yarn_beta_slow: float = setting(-1.0, "YaRN's high correction dimension")

    @property
    def frequency_scale(self) -> float:
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale


class DeviceSettings(Settings):
    """Devices and fitting"""

    n_gpu_layers: Layers = setting(
        "auto", "Layers to put on devices. auto: as many as fit", flags=("-ngl", "--gpu-layers")
    )
    device: tuple[str, ...] = setting((), "Devices to use, or none (see --list-devices). Unset: all", flags=("-dev",))
    rpc: tuple[str, ...] = setting((), "llama.cpp RPC servers to use as devices, each HOST:PORT")
    split_mode: Literal["none", "layer", "row", "tensor"] = setting(
        "layer", "How several devices share the model. none: only --main-gpu", flags=("-sm",)
    )
    tensor_split: tuple[Amount, ...] = setting(
        (), "Each device's share of the layers. Unset: by free memory", flags=("-ts",), max_length=MOST_DEVICES
    )
    main_gpu: int = setting(0, "The device for --split-mode none", flags=("-mg",), ge=-1, lt=MOST_DEVICES)
    override_tensor: tuple[Override, ...] = setting(
        (), "PATTERN=BUFFER: put the tensors whose names match on CPU or on a device", flags=("-ot",)
    )
    cpu_moe: bool = setting(False, "Keep all experts on the CPU", flags=("-cmoe",))
    n_cpu_moe: int | None = setting(
        None, "Keep the first N layers' experts on the CPU. Unset: as few as must be", flags=("-ncmoe",), ge=0
    )
    n_cpu_ffn: int = setting(0, "Keep the first N layers' dense FFN weights on the CPU", flags=("-ncffn",), ge=0)
    moe_cache_mib: int = setting(0, "MiB of device memory that cache the CPU's experts", ge=0, le=_LARGEST)
    moe_cache_cpu_share: float | None = setting(None, "Share of that cache's misses that the CPU computes", ge=0, le=1)
    kv_offload: bool = setting(True, "Keep a layer's KV cache on its device", flags=("-kvo",), off=("-nkvo",))
    op_offload: bool = setting(True, "Let a device compute large batches for weights that are on the CPU")
    no_host: bool = setting(False, "Keep the CPU's weights out of a device's pinned memory, so they can be repacked")
    numa: Literal["distribute", "isolate", "numactl"] | None = setting(None, "How threads are placed on NUMA nodes")
    fit: Literal["on", "off"] = setting(
        "on", "Choose the unset context, experts and layers to fit memory", flags=("-fit",), bare="on"
    )
    fit_target: tuple[Amount, ...] = setting(
        (1024,), "MiB to leave free on each device: one value, or one a device", flags=("-fitt",), min_length=1
    )
    fit_ctx: int = setting(4096, "The least context that fitting cuts to", flags=("-fitc",), ge=1, le=_LARGEST)

    @field_validator("tensor_split", "fit_target", mode="before")
    @classmethod
    def _slashes_separate_too(cls, value: Any) -> Any:
        return value.replace("/", ",") if isinstance(value, str) else value


class DraftModelSettings(Settings):
    """A draft model or MTP assistant"""

    spec_draft_model: Path | None = setting(None, "Its GGUF file", flags=("-md", "--model-draft"))
    spec_draft_optional: bool = setting(False, "Start without it if it does not fit in memory, or does not load")
    spec_draft_window: int | None = setting(
        None,
        "Tokens at the end of a conversation that a small model sees. Unset: 512 on the CPU, and 2048 on a device",
        ge=64,
        le=_LARGEST,
    )
    spec_draft_ngl: Layers = setting(
        "auto",
        "Its layers on devices",
        flags=("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft"),
        env="LLAMA_ARG_N_GPU_LAYERS_DRAFT",
    )
    spec_draft_device: tuple[str, ...] = setting(
        (), "Its devices, or none. Unset: the model's", flags=("-devd", "--device-draft")
    )
    spec_draft_type_k: CacheType = setting(
        "auto", "Type of its keys", flags=("-ctkd", "--cache-type-k-draft"), env="LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K"
    )
    spec_draft_type_v: CacheType = setting(
        "auto", "Type of its values", flags=("-ctvd", "--cache-type-v-draft"), env="LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V"
    )
    spec_draft_override_tensor: tuple[Override, ...] = setting(
        (), "Its --override-tensor", flags=("-otd", "--override-tensor-draft")
    )
    spec_draft_cpu_moe: bool = setting(False, "Its --cpu-moe", flags=("-cmoed", "--cpu-moe-draft"))
    spec_draft_n_cpu_moe: int = setting(
        0, "Its --n-cpu-moe", flags=("-ncmoed", "--spec-draft-ncmoe", "--n-cpu-moe-draft"), ge=0
    )
    spec_draft_threads: int = setting(
        -1, "Its --threads. -1: the model's", flags=("-td", "--threads-draft"), ge=-1, le=512
    )
    spec_draft_threads_batch: int = setting(
        -1, "Its --threads-batch. -1: as its threads", flags=("-tbd", "--threads-batch-draft"), ge=-1, le=512
    )
