"""The accept rule."""

from collections.abc import Sequence
from dataclasses import dataclass

from speculative.decoder import Decoder, Logits
from speculative.errors import InputError


@dataclass(frozen=True)
class Verdict:
    # What to emit. The first `accepted` of them are the draft's.
    tokens: tuple[int, ...]
    accepted: int
    finish: str | None = None
    # The decoder's own failure. The tokens before it stand.
    error: Exception | None = None


def verify(logits: Logits, draft: Sequence[int], decoder: Decoder) -> Verdict:
    """Sample the target at each row, and go on while the sample equals the draft.

    Row i follows `draft[:i]`, so there is one row more than draft tokens. Each emitted token is one draw from the
    target's own row after exactly the tokens before it: the draft decides how many there are, never which.
    """
    tokens: list[int] = []
    accepted = 0
    for row in logits:
        try:
            token = decoder.pick(row)
            if not 0 <= token < len(row):
                raise InputError(f"The decoder picked the token id {token}, which is out of range.")
            finish = decoder.accept(token)
        except Exception as error:
            return Verdict(tuple(tokens), accepted, error=error)
        tokens.append(token)
        foreseen = accepted < len(draft) and token == draft[accepted]
        accepted += foreseen
        if finish or not foreseen:
            return Verdict(tuple(tokens), accepted, finish)
    return Verdict(tuple(tokens), accepted)
