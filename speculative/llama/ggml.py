"""The functions of ggml's libraries that llama-cpp-python does not bind."""

import ctypes
from collections.abc import Callable
from typing import Any

import llama_cpp

from speculative.llama.runtime import initialise

Pointer = ctypes.c_void_p


def bind(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    # Looking through libllama finds the very copies of ggml's libraries that it loaded.
    function = ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))

    def call(*values: Any) -> Any:
        initialise()
        return function(*values)

    return call


def type_name(kind: int) -> str:
    name: bytes = bind("ggml_type_name", ctypes.c_char_p, ctypes.c_int)(kind)
    return name.decode()
