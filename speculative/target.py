"""How the engine reaches a model. llama.cpp, the replay benchmark and scripted tests each implement it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from speculative.adapters import AdapterSet
from speculative.decoder import Logits
from speculative.sequence import Blob
from speculative.tiles import TileRows, text_only

Hidden = NDArray[np.float32]


@dataclass(frozen=True)
class Traits:
    """The sizes and the kind of a target's memory, as they really came out."""

    n_vocab: int
    # Cells in all, and the most that one sequence can hold. They are equal when the cache is unified.
    n_ctx: int
    n_ctx_seq: int
    n_seq: int = 1
    unified: bool = True
    # The most rows in one pass. With a sliding window, it must not be more than one micro-batch.
    n_batch: int = 2048
    n_ubatch: int = 512
    # The most rows with logits in one pass.
    n_outputs: int = 256
    # Whether any layer is recurrent, and how many tokens its snapshots can undo.
    recurrent: bool = False
    n_rs_seq: int = 0
    # The sliding window, or 0.
    n_swa: int = 0
    # Whether any layer attends. If none does, a token takes no cell.
    attends: bool = True
    # Whether `Target.share` can work.
    shares_cells: bool = False
    # Whether several devices work on the micro-batches of one pass at once, so that a prompt wants whole batches.
    pipelined: bool = False
    # Whether several sequences can share a pass.
    shares_passes: bool = True

    @property
    def n_chunk(self) -> int:
        """The rows of a prompt that are best read in one pass."""
        return self.n_batch if self.pipelined else self.n_ubatch

    @property
    def pools_cells(self) -> bool:
        """Whether the cells that one sequence takes are lost to the others."""
        return self.unified and self.attends

    @property
    def needs_checkpoints(self) -> bool:
        """Whether going back far takes a checkpoint that was made on the way."""
        return self.recurrent or self.n_swa > 0


@dataclass(frozen=True)
class Span:
    """One sequence's rows in a pass: `tokens` from cell `start`, with logits for the last `outputs`."""

    seq: int
    start: int
    tokens: list[int]
    outputs: int
    # If the tokens are stand-ins, their rows. The span is then alone in its pass. Without this, stand-ins count as
    # evaluated but are left out, as a drafter that cannot read images wants.
    tile: TileRows | None = None
    # The spans of a pass have one set.
    adapters: AdapterSet = ()

    @property
    def rows(self) -> int:
        return len(self.tokens if self.tile else text_only(self.tokens))


@dataclass(frozen=True)
class Rows:
    """A span's results, valid until the next pass."""

    # A row for each output.
    logits: Logits
    # If a drafter needs them: a row for each token, or only for each output.
    hidden: Hidden | None = None
    # If the device has picked each row's leading tokens: their ids. `logits` then holds only theirs.
    tokens: NDArray[np.int32] | None = None


class Target(Protocol):
    @property
    def traits(self) -> Traits: ...

    def evaluate(self, spans: list[Span]) -> list[Rows]:
        """Run one pass to its end. Raises MemoryFullError with nothing changed, or EvaluationError."""

    def length(self, seq: int) -> int:
        """The cells in memory."""

    def oldest(self, seq: int) -> int:
        """The first position that a sliding window still holds."""

    def trim(self, seq: int, length: int) -> bool:
        """Forget every position from `length` on. False means that nothing changed. Zero always works."""

    def save(self, seq: int, *, partial: bool, brief: bool = False) -> Blob:
        """The whole state, or with `partial` only the recurrent state and the sliding window.

        A `brief` one may stay on the device. It is valid only until the next such one of this sequence.
        """

    def load(self, seq: int, state: Blob, *, partial: bool) -> bool:
        """After False, the sequence's memory is undefined until it is trimmed to zero."""

    def share(self, source: int, destination: int) -> bool:
        """Let an empty sequence use the cells of another, with no copy. False where that is not exact."""

    def close(self) -> None: ...
