"""One prompt's answer, through the same step as a server's."""

import codecs
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from speculative.decoder import Decoder
from speculative.decoding.sampling import SamplingDecoder
from speculative.engine.engine import Engine
from speculative.engine.work import Outcome, Work
from speculative.errors import MemoryFullError
from speculative.prefix import UNSETTLED
from speculative.sequence import DraftHints, token_ids
from speculative.settings.sampling_params import SamplingParams
from speculative.tiles import Image, text_only

# To read fewer tokens again costs less than a checkpoint.
_WORTH_A_CHECKPOINT = 16


@dataclass(frozen=True)
class Piece:
    token: int
    # Whole characters only, so it may be empty. An end token has no text.
    text: str
    # The drafter that foresaw the token, or "sampled".
    source: str
    # In the last piece, why the reply ended: "stop" at an end token, or "length".
    finish: str | None = None


def generate(
    engine: Engine,
    prompt: str | Sequence[int],
    params: SamplingParams | None = None,
    max_tokens: int | None = None,
    hints: DraftHints | None = None,
    images: Iterable[Image] = (),
) -> Iterator[Piece]:
    """Continue the prompt. Text is taken as it stands, with no chat template, and may spell special tokens.

    What the call before has evaluated is reused, as far as the two prompts agree.
    """
    vocabulary = engine.vocabulary
    if isinstance(prompt, str):
        prompt = vocabulary.tokenize(prompt, add_special=True, parse_special=True)
    tokens = token_ids(prompt)
    decoder = SamplingDecoder(vocabulary, params or engine.sampling, text_only(tokens), max_tokens)
    characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with closing(run_steps(engine, tokens, decoder, hints, images)) as outcomes:
        for outcome in outcomes:
            for count, (token, source) in enumerate(zip(outcome.tokens, outcome.sources, strict=True), 1):
                data = b"" if token in vocabulary.end_tokens else vocabulary.piece(token)
                finish = outcome.finish if count == len(outcome.tokens) else None
                yield Piece(token, characters.decode(data, final=finish is not None), source, finish)


def run_steps(
    engine: Engine,
    tokens: Sequence[int],
    decoder: Decoder,
    hints: DraftHints | None = None,
    images: Iterable[Image] = (),
) -> Generator[Outcome, None, None]:
    hints = hints or DraftHints()
    sequence = engine.reopen(hints.scope)
    try:
        reused = engine.begin(sequence, tokens, decoder, hints, images=images)
        # Where the next prompt may part from this one, for a model that cannot simply go back there.
        mark = len(tokens) - UNSETTLED
        if not engine.traits.needs_checkpoints or mark - reused < _WORTH_A_CHECKPOINT:
            mark = 0
        while sequence.decoder is not None:
            rows = mark - sequence.evaluated if sequence.evaluated < mark else engine.traits.n_batch
            (outcome,) = engine.step([Work(sequence, rows)])
            if outcome.prompt_rows and sequence.evaluated == mark:
                engine.checkpoint(sequence)
                del sequence.checkpoints[:-2]
            yield outcome
            if outcome.error:
                raise outcome.error
            if outcome.starved:
                raise MemoryFullError("Other sequences have filled the shared context.")
    finally:
        engine.set_aside(sequence)
