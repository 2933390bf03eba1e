"""Rewrites a GGUF file in another weight type, with llama.cpp's own quantiser."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from speculative.errors import InputError, LoadError
from speculative.llama.runtime import collected_errors, first_cause, initialise

# The smaller types need an importance matrix, and llama.cpp refuses or aborts without one.
_FILE_TYPES: dict[str, int] = {"F32": llama_cpp.LLAMA_FTYPE_ALL_F32} | {
    name: getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    for name in (
        *("F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
        *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
    )
}
QUANTS = tuple(_FILE_TYPES)


def quantize(source: Path, destination: Path, quant: str) -> None:
    """`source` holds F32, F16 or BF16 weights. A failure can leave part of `destination` behind."""
    if quant not in _FILE_TYPES:
        raise InputError(f"Cannot quantise to {quant}. Choose one of {', '.join(QUANTS)}.")
    initialise()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = _FILE_TYPES[quant]
    with collected_errors() as errors:
        if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(destination), ctypes.byref(params)) != 0:
            raise LoadError(f"llama.cpp could not quantise the weights to {quant}: {first_cause(errors)}")
