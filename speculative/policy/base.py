"""What a policy is: it runs drafters, and chooses for each sequence a draft and a length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from speculative.drafters.base import Drafter, GoesOn, Guess
from speculative.sequence import Sequence

Clock = Callable[[], float]


@dataclass(frozen=True)
class Opening:
    """A sequence that can take a draft in this step."""

    sequence: Sequence
    # The most draft tokens that its row budget, context and token limit leave.
    limit: int
    # The longest draft that is undone for free. After a rejection in a longer one, the pass is lost to memory:
    # the next pass evaluates the kept tokens again, with the newest, and carries no draft.
    free_undo: int
    # Those that may be asked, in llama-server's order of preference.
    drafters: tuple[Drafter, ...]


@dataclass(frozen=True)
class Round:
    openings: list[Opening]
    # Draft tokens in all, over the openings.
    spare_rows: int
    # Rows of prompts, replays and sequences with drafts off, which run in this step anyway.
    other_rows: int
    # Asks a drafter, and contains its failure: use it in place of `drafter.propose_all`.
    propose: Callable[[Drafter, Mapping[Sequence, int], GoesOn], dict[Sequence, list[Guess]]]
    # The rows of each replay among the other rows.
    replays: tuple[int, ...]

    @property
    def drafters(self) -> list[Drafter]:
        """Those of any opening, in their order of preference."""
        longest_first = sorted(self.openings, key=lambda opening: -len(opening.drafters))
        return list(dict.fromkeys(drafter for opening in longest_first for drafter in opening.drafters))


@dataclass(frozen=True)
class Draft:
    source: str = ""
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class PassShape:
    rows: int
    outputs: int
    sequences: int
    # Tokens in memory before the pass, summed over its sequences.
    depth: int


class Copy(Enum):
    """The two halves of a rollback by checkpoint."""

    SAVE = auto()
    LOAD = auto()


class Policy(Protocol):
    def calibrate(self, measure: Callable[[int], float]) -> None:
        """Called once, at load. `measure(rows)` runs a pass with logits for every row, and gives its seconds."""

    def choose(self, round: Round) -> list[Draft]:
        """One draft for each opening, in order. An empty one is no speculation."""

    def passed(self, shape: PassShape, seconds: float) -> None:
        """Every pass of the target is reported."""

    def copied(self, copy: Copy, seconds: float) -> None: ...

    def emitted(self, sequence: Sequence, tokens: tuple[int, ...]) -> None:
        """`tokens` are now the end of `sequence.tokens`."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence's request is over."""

    def prices(self) -> Mapping[int, float]:
        """Seconds for a pass by its rows, as now believed. Empty if the policy takes no timings."""
