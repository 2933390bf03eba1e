"""The seam between the engine and its caller: who picks tokens, and who says when to stop."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Decoder(Protocol):
    """Belongs to the caller, so a request keeps its random state and its parsers when it is preempted.

    The engine calls `pick` and then `accept` exactly once for each emitted token, in order. A decoder
    never sees a rejected draft token, so it never has to undo anything.
    """

    def pick(self, logits: Logits) -> int:
        """Choose the next token with one random draw. The row is read-only, and valid only during the call."""

    def accept(self, token: int) -> str | None:
        """Advance by the token just picked. Return a finish reason to end the sequence."""

    def remaining(self) -> int | None:
        """The most tokens that may still be emitted, if there is a limit."""

    def forced(self) -> list[int]:
        """The tokens that a grammar leaves as the only way on. Changes nothing."""

    def allowed(self, draft: Sequence[int]) -> int:
        """How many leading draft tokens a grammar permits. Changes nothing."""


class Foreseeable(Protocol):
    """A decoder may also have this method. Drafters then guess its random draws better."""

    def foresee(self, ahead: int, tokens: NDArray[np.integer], logits: Logits) -> Logits:
        """A drafter's logits for some tokens, as the draw `ahead` tokens from now will shift them. Changes nothing."""


class Scorer(Protocol):
    """Reads the logits of a prompt's own rows, as many at a time as a pass has outputs. It sees each row once."""

    def position(self) -> int | None:
        """The row that it needs next, which predicts the token after that position. None once it has had all."""

    def score(self, logits: Logits) -> None:
        """Rows from that position on, up to the prompt's last but one. They are valid only during the call."""
