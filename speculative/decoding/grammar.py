"""Grammars that constrain what a decoder may pick, through llguidance.

A grammar is about text. A token is allowed if its text is, so a marker matches both as its special token and
spelled out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from speculative.errors import GrammarError
from speculative.llama.vocabulary import Vocabulary

# Given the text so far and the next visible character, if that is known: the white space that is likely between them.
GuessSpace = Callable[[str, str], str | None]

# No vocabulary merges this character with what follows it.
_LEAD_IN = "\x02"
# llguidance takes a token that starts with this byte for one that no text matches.
_NOT_TEXT = b"\xff"
# What can follow optional white space, in an order that soon finds two that are allowed. `x` stands for free text.
_AFTER_SPACE = '"x,}]0123456789-{[:<tfn'
# Otherwise forced text may be written only in the tokens that llguidance would choose, which a model may never use.
_ANY_TOKENS = '%llguidance {"no_forcing": true}\n'
_LONGEST_FORCED = 256
_RECENT_BYTES = 2048
_MOST_KEYS = 64
# Verbose errors would quote the reply.
# With the default limits, a counted string or a wide object fails in the middle of a reply on a large vocabulary.
_LIMITS = LLParserLimits(
    verbose_errors=False, max_items_in_row=20_000, step_max_items=500_000, step_lexer_fuel=2_000_000
)


def tokenize_continuation(vocabulary: Vocabulary, text: str, *, parse_special: bool = False) -> list[int]:
    """Tokens for text that follows other text, so without the space that SentencePiece puts in front."""
    lead_in = len(vocabulary.tokenize(_LEAD_IN))
    if lead_in == 1:
        # Nothing is put in front. And byte-level vocabularies would split `_name` after the lead-in.
        return vocabulary.tokenize(text, parse_special=parse_special)
    return vocabulary.tokenize(_LEAD_IN + text, parse_special=parse_special)[lead_in:]


class GrammarCompiler:
    """Thread-safe. It takes up to a second to make, so keep it."""

    def __init__(self, vocabulary: Vocabulary, hidden: Iterable[int]) -> None:
        """`hidden` are the tokens that stand for no text. A grammar never allows them. There must be an end token."""
        self.spelling = _Spelling(vocabulary, frozenset(hidden) | vocabulary.end_tokens)
        self.tokenizer = LLTokenizer(TokenizerWrapper(self.spelling), eos_token=sorted(vocabulary.end_tokens))
        self._probes = {character: self.tokenizer.greedy_tokenize(character) for character in _AFTER_SPACE + " \n"}

    def compile(self, lark: str, keys: Sequence[str] = ()) -> "Matcher":
        """Frees the GIL while it works. The result is at the grammar's start: `copy` it for each use.

        Where JSON's next key is a choice, the first of `keys` that fits is taken to be forced.
        """
        matcher = LLMatcher(self.tokenizer, _ANY_TOKENS + lark, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            # Some grammars fail only at their first step.
            matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(_first_line(matcher.get_error()))
        endings = [f'{key}":' for key in keys[:_MOST_KEYS]]
        return Matcher(self, matcher, {text: self.tokenizer.greedy_tokenize(text) for text in endings})

    def allows(self, matcher: LLMatcher, character: str) -> bool:
        return bool(matcher.validate_tokens(self._probes[character]))


class Matcher:
    """A position in a grammar. It raises `GrammarError` if a step is too complex, and is of no use after that."""

    def __init__(
        self, compiler: GrammarCompiler, matcher: LLMatcher, keys: Mapping[str, list[int]], recent: bytes = b""
    ) -> None:
        self._compiler = compiler
        self._matcher = matcher
        self._keys = keys
        self._recent = recent

    def copy(self) -> "Matcher":
        return Matcher(self._compiler, self._matcher.deep_copy(), self._keys, self._recent)

    @property
    def finished(self) -> bool:
        """Only an end token can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def mask(self) -> NDArray[np.bool_]:
        """True for each token that may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._compiler.tokenizer.vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        self._recent = self._recent[-_RECENT_BYTES:] + self._compiler.spelling.tokens[token]

    def accept_text(self, text: str) -> bool:
        """Advance by all of the text, or else by none of it."""
        tokens = self._compiler.tokenizer.greedy_tokenize(text)
        if self.allowed(tokens) < len(tokens):
            return False
        for token in tokens:
            self.accept(token)
        return True

    def allowed(self, tokens: Sequence[int]) -> int:
        """How many leading tokens the grammar permits."""
        return self._matcher.validate_tokens(list(tokens)) if tokens else 0

    def forced(self, guess_space: GuessSpace) -> list[int]:
        """The only way on, apart from white space, which is guessed. Tokenised as the model would write it."""
        text, consumed = "", 0
        try:
            while len(text) < _LONGEST_FORCED and (more := self._next_forced(text, guess_space)):
                tokens = self._compiler.tokenizer.greedy_tokenize(more)
                if self.allowed(tokens) < len(tokens):
                    break
                consumed += self._matcher.try_consume_tokens(tokens)
                text += more
            at_end = self._matcher.is_accepting()
        finally:
            if consumed:
                self._matcher.rollback(consumed)
        if not text:
            return []
        if at_end:
            tokens = self._compiler.spelling(text.encode())
        else:
            # The last token may reach into what follows. A stand-in shows whether it would, and is then dropped.
            space = guess_space(self._text() + text, "") or ""
            tokens = self._compiler.spelling(f"{text}{space}x".encode())[:-1]
        return tokens[: self.allowed(tokens)]

    def _next_forced(self, ahead: str, guess_space: GuessSpace) -> str:
        matcher, allows = self._matcher, self._compiler.allows
        if key := self._likely_key(ahead):
            return key
        if exact := matcher.compute_ff_bytes():
            text = exact.decode(errors="ignore")
            return text if exact.startswith(text.encode()) else ""
        if matcher.is_accepting() or not (allows(matcher, " ") or allows(matcher, "\n")):
            return ""
        options = (character for character in _AFTER_SPACE if allows(matcher, character))
        only = next(options, "")
        if not only or only.isalnum() or next(options, ""):
            return ""
        space = guess_space(self._text() + ahead, only)
        return "" if space is None else space + only

    def _likely_key(self, ahead: str) -> str:
        written = self._text() + ahead if self._keys else ""
        if not (written.endswith('"') and written[:-1].rstrip().endswith(("{", ","))):
            return ""
        return next((key for key, tokens in self._keys.items() if self.allowed(tokens) == len(tokens)), "")

    def _text(self) -> str:
        return self._recent.decode(errors="ignore")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"The grammar failed during the reply: {_first_line(self._matcher.get_error())}")


class _Spelling:
    """A vocabulary in the shape that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = min(vocabulary.end_tokens)
        self.tokens = [_NOT_TEXT * (token in hidden) + vocabulary.piece(token) for token in range(vocabulary.size)]
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes."""
        for parse_special in (True, False):
            tokens = tokenize_continuation(self._vocabulary, data.decode(errors="replace"), parse_special=parse_special)
            if b"".join(self.tokens[token] for token in tokens) == data:
                return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]


def _first_line(message: str) -> str:
    """The rest quotes the grammar."""
    return message.strip().partition("\n")[0][:300]
