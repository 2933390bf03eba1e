"""What a drafter is. A drafter's bug can cost speed, but can never change the output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from speculative.sequence import Blob, Sequence
from speculative.target import Hidden


@dataclass(frozen=True)
class Guess:
    """One drafted token."""

    token: int
    # The policy learns an acceptance rate for each kind of each drafter. It holds no text.
    kind: Hashable
    # The chance of acceptance to assume for this kind until there is evidence, given that all before it were kept.
    prior: float


# Asked after each pass of a drafter's model, with the drafts so far: whether one more pass is worth its time.
GoesOn = Callable[[Mapping[Sequence, list[Guess]]], bool]


def always(drafts: Mapping[Sequence, list[Guess]]) -> bool:
    return True


class Drafter:
    """Proposes what follows `sequence.tokens`. Text drafters rebuild their state from the tokens alone."""

    name: str

    def begin(self, sequence: Sequence) -> None:
        """The sequence has a new prompt, which may have nothing in common with the last."""

    def read(self, sequence: Sequence) -> None:
        """A chunk of the prompt was evaluated: a chance to spread long indexing over the steps."""

    def propose_all(self, limits: Mapping[Sequence, int], goes_on: GoesOn = always) -> dict[Sequence, list[Guess]]:
        """For each sequence, up to so many tokens. Its newest known token is not yet evaluated."""
        return {sequence: self.propose(sequence, limit) for sequence, limit in limits.items()}

    def propose(self, sequence: Sequence, limit: int) -> list[Guess]:
        """A drafter that gains nothing from taking sequences together implements this in place of `propose_all`."""
        raise NotImplementedError

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """This drafter's own draft was sent, and so much of it was kept."""

    def end(self, sequence: Sequence) -> None:
        """The request finished or was cancelled. `sequence.tokens` holds its prompt and reply."""

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        """Drop the text that it keeps of the finished requests of those scopes."""


class ModelDrafter(Drafter, ABC):
    """A drafter that runs a model. Each position of a draft costs a pass, which all sequences share."""

    # The longest draft that it makes.
    n_max: int
    # Whether one pass drafts all positions, so that a shorter draft saves nothing.
    drafts_blocks = False

    def unread(self, sequence: Sequence) -> int:
        """About how many rows it must evaluate before it can draft, if it lets itself fall far behind."""
        return 0

    @abstractmethod
    def close(self) -> None: ...


class Follower(ModelDrafter):
    """One that reads the target's hidden rows. The engine keeps its memory in step, and saves it with the target's."""

    # How many tokens the target must evaluate again before this drafter can go on from a trimmed position.
    overlap = 0

    @abstractmethod
    def follow(self, sequence: Sequence, start: int, hidden: Hidden | None) -> None:
        """The target evaluated and kept `tokens[start:evaluated]`, whoever drafted them.

        `hidden` has the target's rows for them, or for the last few or none if only outputs have rows.
        """

    @abstractmethod
    def in_step(self, seq: int, length: int) -> bool:
        """Whether its memory stands where the target's does."""

    @abstractmethod
    def rejoin(self, sequence: Sequence) -> None:
        """It has lost its place. Stand where the target does, from the tokens alone."""

    @abstractmethod
    def resumes(self, seq: int, length: int) -> bool:
        """Whether it can go on from `length` with no overlap."""

    @abstractmethod
    def trim(self, seq: int, length: int) -> None:
        """The target was trimmed to `length`, with the overlap allowed for. Zero forgets everything."""

    @abstractmethod
    def save(self, seq: int, *, partial: bool) -> Blob: ...

    @abstractmethod
    def load(self, seq: int, length: int, state: Blob, *, partial: bool) -> bool:
        """The target was put back to `length` tokens, from a checkpoint (`partial`) or a snapshot."""
