"""A model's weights and metadata."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from speculative.errors import LoadError
from speculative.fit.kernels import GGML, Kernels
from speculative.llama.assertions import surviving
from speculative.llama.params import locks_weights, maps_weights
from speculative.llama.runtime import collected_errors, first_cause, initialise, installed_kernels


class Model:
    """Freed with its last reference, so a context or a vocabulary can never outlive it."""

    def __init__(self, path: Path, params: llama_cpp.llama_model_params, kernels: Kernels = GGML) -> None:
        initialise()
        if not path.is_file():
            raise LoadError(f"The model file {path} does not exist.")

        def load() -> Any:
            with installed_kernels().loading(kernels, mapped=maps_weights(params), locked=locks_weights(params)):
                return llama_cpp.llama_model_load_from_file(os.fsencode(path), params)

        with collected_errors() as errors:
            handle = surviving(load, f"Cannot load the model {path}")
        if not handle:
            raise LoadError(f"Cannot load the model {path}: {first_cause(errors)}")
        self.path = path
        self.kernels = kernels
        self.handle = handle
        # The handles of its LoRA adapters, by their digests.
        self.adapters: dict[str, Any] = {}
        # The model keeps pointers into the arrays that its params own.
        self._params = params
        weakref.finalize(self, llama_cpp.llama_model_free, handle)

    @cached_property
    def metadata(self) -> Mapping[str, str]:
        """Every GGUF key that is not an array, as text."""
        overrides = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in getattr(self._params, "overrides", {}).items()
        }
        stored = {
            self._text(llama_cpp.llama_model_meta_key_by_index, index): self._text(
                llama_cpp.llama_model_meta_val_str_by_index, index
            )
            for index in range(llama_cpp.llama_model_meta_count(self.handle))
        }
        return stored | overrides

    @property
    def architecture(self) -> str:
        return self.metadata.get("general.architecture", "")

    @property
    def n_vocab(self) -> int:
        vocab: Any = llama_cpp.llama_model_get_vocab(self.handle)
        return int(llama_cpp.llama_vocab_n_tokens(vocab))

    @property
    def n_swa(self) -> int:
        return int(llama_cpp.llama_model_n_swa(self.handle))

    @property
    def hidden_width(self) -> int:
        return int(llama_cpp.llama_model_n_embd_out(self.handle))

    @property
    def n_heads_chained(self) -> int:
        """Its MTP layers. Where there are several with a cache of their own, each drafts one position."""
        return max(1, llama_cpp.llama_model_n_layer_nextn(self.handle))

    @property
    def recurrent(self) -> bool:
        """Whether any layer is."""
        return bool(llama_cpp.llama_model_is_recurrent(self.handle) or llama_cpp.llama_model_is_hybrid(self.handle))

    @property
    def generates_text(self) -> bool:
        """False for encoders and diffusion models, whose passes mean something else."""
        causal = self.metadata.get(f"{self.architecture}.attention.causal", "true") == "true"
        special = llama_cpp.llama_model_has_encoder(self.handle) or llama_cpp.llama_model_is_diffusion(self.handle)
        return causal and not special

    def _text(self, read: Callable[..., int], index: int) -> str:
        buffer = ctypes.create_string_buffer(read(self.handle, index, None, 0) + 1)
        read(self.handle, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")
