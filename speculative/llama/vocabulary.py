"""Text to tokens and back."""

import ctypes
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from speculative.errors import InputError, LoadError
from speculative.llama.headroom import headroom
from speculative.llama.model import Model

_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_TOKENS = ctypes.POINTER(llama_cpp.llama_token)
# The most that tokenising takes for each byte of text. One endless word takes 230, and prose a third of that.
_BYTES_PER_BYTE = 256
_TEMPLATE_BYTES = 4096
_INFILL_MARKERS = ("pre", "suf", "mid", "rep", "sep")


class _Handle:
    """llama.cpp's vocabulary as an argument, which keeps its model loaded for as long as the call runs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._as_parameter_ = llama_cpp.llama_model_get_vocab(model.handle)


class Vocabulary:
    """A model's tokenizer and metadata. Safe to use from any thread."""

    def __init__(self, model: Model) -> None:
        self._path = model.path.absolute()
        self.metadata = model.metadata
        self._pieces: dict[int, bytes] = {}
        self.handle = _Handle(model)
        self.kind: int = llama_cpp.llama_vocab_type(self.handle)
        if self.kind == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise LoadError(f"The model {model.path} has no tokenizer.")
        self.size = model.n_vocab
        self.bos = self._if_present(llama_cpp.llama_vocab_bos(self.handle))
        self.eos = self._if_present(llama_cpp.llama_vocab_eos(self.handle))
        self.add_bos: bool = llama_cpp.llama_vocab_get_add_bos(self.handle)
        self.add_eos: bool = llama_cpp.llama_vocab_get_add_eos(self.handle)
        self.sep = self._if_present(llama_cpp.llama_vocab_sep(self.handle))
        self.add_sep: bool = llama_cpp.llama_vocab_get_add_sep(self.handle)
        self.is_wordpiece = self.kind == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        # Those that it has of the markers of an infill prompt: pre, suf, mid, rep and sep.
        found = {name: getattr(llama_cpp, f"llama_vocab_fim_{name}")(self.handle) for name in _INFILL_MARKERS}
        self.infill: Mapping[str, int] = {name: token for name, token in found.items() if 0 <= token < self.size}

    @classmethod
    def load(cls, path: Path | str) -> "Vocabulary":
        """Reads no weights."""
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        return cls(Model(Path(path), params))

    @cached_property
    def handle(self) -> Any:
        """Set from the start. This runs only after `let_go`."""
        again = Vocabulary.load(self._path)
        if again.size != self.size:
            raise LoadError(f"The engine is closed, and {self._path} no longer has its vocabulary.")
        return again.handle

    def let_go(self) -> None:
        """Stop holding the model's weights. If it is used after this, it reads the file's vocabulary again."""
        vars(self).pop("handle", None)

    @property
    def model(self) -> Model:
        model: Model = self.handle.model
        return model

    @property
    def chat_template(self) -> str | None:
        return self.metadata.get("tokenizer.chat_template")

    def around_a_question(self) -> tuple[str, str] | None:
        """What its template puts before a user's message, and between that and the reply, if llama.cpp knows it."""
        question = "\x01"
        messages: Any = ctypes.pointer(llama_cpp.llama_chat_message(b"user", question.encode()))
        text: Any = ctypes.create_string_buffer(_TEMPLATE_BYTES)
        size = llama_cpp.llama_chat_apply_template(_utf8(self.chat_template or "?"), messages, 1, True, text, len(text))
        before, found, after = text.raw[: max(0, size)].decode(errors="replace").partition(question)
        return (before, after) if found else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends generation."""
        return frozenset(token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(self.handle, token))

    @cached_property
    def suppressed_tokens(self) -> tuple[int, ...]:
        """Those that the model's file says must never be sampled."""
        count = ctypes.c_int32()
        tokens: Any = llama_cpp.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count))
        return tuple(tokens[i] for i in range(count.value) if 0 <= tokens[i] < self.size)

    @cached_property
    def special_tokens(self) -> Mapping[str, int]:
        """Control and user-defined tokens, by spelling."""
        special = (token for token in range(self.size) if self.attributes(token) & _SPECIAL)
        return {self.spelling(token).decode(errors="replace"): token for token in special}

    def check(self, tokens: Iterable[int]) -> None:
        """llama.cpp aborts the process on an id out of range."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise InputError(f"The token id {token} is out of range: this model has ids 0 to {self.size - 1}.")

    def attributes(self, token: int) -> int:
        """llama.cpp's LLAMA_TOKEN_ATTR_* bits."""
        self.check((token,))
        return int(llama_cpp.llama_vocab_get_attr(self.handle, token))

    def is_control(self, token: int) -> bool:
        return bool(self.attributes(token) & llama_cpp.LLAMA_TOKEN_ATTR_CONTROL)

    def spelling(self, token: int) -> bytes:
        """As the file stores it, which for most tokens is not the text that it stands for."""
        self.check((token,))
        return bytes(llama_cpp.llama_vocab_get_text(self.handle, token))

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """Without `parse_special`, control tokens are plain text, but user-defined ones are still matched."""
        data = _utf8(text)
        with headroom(_BYTES_PER_BYTE * len(data), f"Tokenising {len(data):,} bytes of text"):
            return self._tokenize(data, add_special, parse_special)

    def _tokenize(self, data: bytes, add_special: bool, parse_special: bool) -> list[int]:
        capacity = len(data) + 8
        while True:
            tokens = np.empty(capacity, np.int32)
            out: Any = tokens.ctypes.data_as(_TOKENS)
            count = llama_cpp.llama_tokenize(self.handle, data, len(data), out, capacity, add_special, parse_special)
            if count >= 0:
                result: list[int] = tokens[:count].tolist()
                return result
            capacity = -count

    def piece(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be part of a character. Special tokens are spelled out."""
        piece = self._pieces.get(token)
        if piece is None:
            self.check((token,))
            size = -llama_cpp.llama_token_to_piece(self.handle, token, b"", 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def _if_present(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        # The round trip joins surrogate pairs, and turns lone ones into U+FFFD.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
