"""A prompt, ready for the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: tuple[int, ...]
    # Token counts, ascending, at which a later prompt is likely to part from this one.
    boundaries: tuple[int, ...] = ()
