"""One prompt's answer, through the same step as a server's."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from speculative.engine import Engine
from speculative.errors import MemoryFullError
from speculative.sampling import SamplingDecoder
from speculative.sampling_params import SamplingParams
from speculative.sequence import DraftHints
from speculative.work import Work


@dataclass(frozen=True)
class Piece:
    token: int
    # Whole characters only, so it may be empty. An end token has no text.
    text: str
    # The drafter that foresaw the token, or "sampled".
    source: str


def generate(
    engine: Engine,
    prompt: str | Sequence[int],
    params: SamplingParams | None = None,
    max_tokens: int | None = None,
    hints: DraftHints | None = None,
) -> Iterator[Piece]:
    """Continue the prompt. Text is taken as it stands, with no chat template, and may spell special tokens."""
    vocabulary = engine.vocabulary
    tokens = vocabulary.tokenize(prompt, add_special=True, parse_special=True) if isinstance(prompt, str) else prompt
    decoder = SamplingDecoder(vocabulary, params or engine.sampling, tokens, max_tokens)
    characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
    sequence = engine.open()
    try:
        engine.begin(sequence, tokens, decoder, hints or DraftHints())
        while sequence.decoder is not None:
            (outcome,) = engine.step([Work(sequence, engine.traits.n_batch)])
            for count, (token, source) in enumerate(zip(outcome.tokens, outcome.sources, strict=True), 1):
                data = b"" if token in vocabulary.end_tokens else vocabulary.piece(token)
                last = outcome.finish is not None and count == len(outcome.tokens)
                yield Piece(token, characters.decode(data, final=last), source)
            if outcome.error:
                raise outcome.error
            if outcome.starved:
                raise MemoryFullError("Other sequences have filled the shared context.")
    finally:
        engine.release(sequence)
