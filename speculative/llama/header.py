"""Reads a GGUF's metadata and tensor sizes with ggml's own reader, which is fast and knows every tensor type."""

import os
import re
from collections.abc import Mapping
from ctypes import Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, string_at
from dataclasses import replace
from pathlib import Path
from struct import calcsize, unpack
from typing import Any

from speculative.errors import LoadError
from speculative.fit.shape import Header, Shape, shape_of
from speculative.llama.assertions import surviving
from speculative.llama.ggml import Pointer, bind, type_name
from speculative.llama.runtime import collected_errors, first_cause


class _InitParams(Structure):
    _fields_ = (("no_alloc", c_bool), ("context", Pointer))


_open = bind("gguf_init_from_file", Pointer, c_char_p, _InitParams)
_close = bind("gguf_free", None, Pointer)
_n_keys = bind("gguf_get_n_kv", c_int64, Pointer)
_key = bind("gguf_get_key", c_char_p, Pointer, c_int64)
_type = bind("gguf_get_kv_type", c_int, Pointer, c_int64)
_string = bind("gguf_get_val_str", c_char_p, Pointer, c_int64)
_scalar = bind("gguf_get_val_data", Pointer, Pointer, c_int64)
_array_type = bind("gguf_get_arr_type", c_int, Pointer, c_int64)
_array_length = bind("gguf_get_arr_n", c_size_t, Pointer, c_int64)
_array = bind("gguf_get_arr_data", Pointer, Pointer, c_int64)
_data_offset = bind("gguf_get_data_offset", c_size_t, Pointer)
_n_tensors = bind("gguf_get_n_tensors", c_int64, Pointer)
_tensor_name = bind("gguf_get_tensor_name", c_char_p, Pointer, c_int64)
_tensor_offset = bind("gguf_get_tensor_offset", c_size_t, Pointer, c_int64)
_tensor_size = bind("gguf_get_tensor_size", c_size_t, Pointer, c_int64)
_tensor_shape = bind("gguf_get_tensor_ne", Pointer, Pointer, c_int64)
_tensor_type = bind("gguf_get_tensor_type", c_int, Pointer, c_int64)
_is_quantised = bind("ggml_is_quantized", c_bool, c_int)

# gguf_type, with `struct`'s letter for each kind of number.
_STRING, _ARRAY, _INT64 = 8, 9, 11
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TOKENS = "tokenizer.ggml.tokens"
_SPLIT_NAME = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
# The keys, under the architecture's name, from which memory is planned.
_WIDTHS = re.compile(
    r"embedding_length|attention\.(head_count(_kv)?|(key|value)_length\w*)"
    r"|ssm\.(conv_kernel|inner_size|state_size|group_count)"
)
# Many times that of any model.
_WIDEST = 1 << 20


def read_shape(path: Path, overrides: Mapping[str, Any] | None = None) -> Shape:
    header = read_header(path)
    header = replace(header, metadata={**header.metadata, **(overrides or {})})
    try:
        _check_numbers(header)
        return shape_of(header)
    except LoadError as error:
        raise LoadError(f"Cannot load the model {path}: {error}.") from None


def read_header(path: Path) -> Header:
    """Raises LoadError for a file, or a part of a split one, that is missing, damaged or cut short."""
    parts = list(read_parts(path).values())
    first = parts[0]
    tensors = {name: size for part in parts for name, size in part.tensors.items()}
    types = {name: kind for part in parts for name, kind in part.types.items()}
    shapes = {name: sizes for part in parts for name, sizes in part.shapes.items()}
    quantised = sum(part.quantised_bytes for part in parts)
    return replace(first, tensors=tensors, quantised_bytes=quantised, types=types, starts={}, shapes=shapes)


def read_parts(path: Path) -> dict[Path, Header]:
    """The header of each of a model's files by itself."""
    first = _read_file(path)
    return {path: first} | {part: _read_file(part) for part in _paths_of(path, first)[1:]}


def _check_numbers(header: Header) -> None:
    """Those that would kill the process in a way that `surviving` cannot catch, or be taken for a lack of memory."""
    prefix = f"{header.metadata.get('general.architecture')}."
    numbers = {
        key.removeprefix(prefix): [n for n in (value if isinstance(value, list) else [value]) if isinstance(n, int)]
        for key, value in header.metadata.items()
        if key.startswith(prefix)
    }
    heads = min(filter(None, numbers.get("attention.head_count", ())), default=1)
    # What a converter writes for RoPE when it knows no better, even for a model that has none.
    usual = [n // heads for n in numbers.get("embedding_length", ())]
    key_lengths = [n for key, values in numbers.items() if key.startswith("attention.key_length") for n in values]
    head_width = max([*key_lengths, *usual], default=_WIDEST)
    # RoPE turns pairs of values within one head, and only a pass finds out that it cannot.
    turnable = range(2 if any(numbers.get("rope.dimension_sections", ())) else 0, head_width + 1, 2)
    for key, values in numbers.items():
        if (
            (key == "full_attention_interval" and 0 in values)
            or (_WIDTHS.fullmatch(key) and not all(0 <= n <= _WIDEST for n in values))
            or (key.startswith("rope.dimension_count") and not all(n in turnable or n in usual for n in values))
            or (key == "rope.dimension_sections" and not 0 <= sum(values) <= head_width)
        ):
            raise LoadError(f"it is damaged: {prefix}{key} cannot be {header.metadata[prefix + key]}")


def _paths_of(path: Path, header: Header) -> list[Path]:
    count = header.metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return [path]
    match = _SPLIT_NAME.fullmatch(path.name)
    if not match or int(match[2]) != count:
        raise LoadError(f"{path} is part of a split model: give the file named NAME-00001-of-{count:05}.gguf.")
    return [path.with_name(f"{match[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


def _read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise LoadError(f"The model file {path} does not exist.") from None
    except OSError as error:
        raise LoadError(f"Cannot read the model file {path}: {error.strerror}.") from None
    with collected_errors() as errors:
        gguf = surviving(lambda: _open(os.fsencode(path), _InitParams(no_alloc=True)), f"Cannot read {path}")
    if not gguf:
        raise LoadError(f"{path} is damaged, or is not a GGUF file: {first_cause(errors)}")
    try:
        indexes = range(_n_tensors(gguf))
        end = max((_data_offset(gguf) + _tensor_offset(gguf, i) + _tensor_size(gguf, i) for i in indexes), default=0)
        if end > size:
            raise LoadError(f"{path} is damaged: it has {size:,} of its {end:,} bytes. Download it again.")
        keys = {_key(gguf, i).decode(errors="replace"): i for i in range(_n_keys(gguf))}
        has_tokens = _TOKENS in keys and _type(gguf, keys[_TOKENS]) == _ARRAY
        names = [_tensor_name(gguf, i).decode(errors="replace") for i in indexes]
        return Header(
            metadata={key: _value(gguf, i) for key, i in keys.items() if not key.startswith("tokenizer.")},
            tensors={names[i]: _tensor_size(gguf, i) for i in indexes},
            types={names[i]: type_name(_tensor_type(gguf, i)) for i in indexes},
            n_vocab=_array_length(gguf, keys[_TOKENS]) if has_tokens else 0,
            quantised_bytes=sum(_tensor_size(gguf, i) for i in indexes if _is_quantised(_tensor_type(gguf, i))),
            starts={names[i]: _data_offset(gguf) + _tensor_offset(gguf, i) for i in indexes},
            shapes={names[i]: tuple(_numbers(_tensor_shape(gguf, i), _INT64, 4)) for i in indexes},
            has_chat_template=any(key.startswith("tokenizer.chat_template") for key in keys),
        )
    finally:
        _close(gguf)


def _value(gguf: int, index: int) -> Any:
    """None for an array of strings. Each getter aborts the process if it is asked for another type."""
    kind = _type(gguf, index)
    if kind == _STRING:
        return _string(gguf, index).decode(errors="replace")
    if kind != _ARRAY:
        return _numbers(_scalar(gguf, index), kind, 1)[0]
    kind = _array_type(gguf, index)
    return _numbers(_array(gguf, index), kind, _array_length(gguf, index)) if kind in _NUMBERS else None


def _numbers(address: int, kind: int, count: int) -> list[Any]:
    layout = f"={count}{_NUMBERS[kind]}"
    return list(unpack(layout, string_at(address, calcsize(layout)))) if count else []
