"""The library's front door: the only way to change model memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from collections.abc import Sequence as Tokens
from concurrent.futures import Future
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from speculative.adapters import AdapterSet, adapter_set
from speculative.decoder import Decoder, Scorer
from speculative.drafters.base import Follower, ModelDrafter
from speculative.engine.drafting import Drafting
from speculative.engine.ledger import Ledger
from speculative.engine.memory import Memory
from speculative.engine.parts import Parts
from speculative.engine.step import Stepper
from speculative.engine.work import Outcome, Totals, Work
from speculative.errors import InputError
from speculative.prefix import common_prefix
from speculative.sequence import (
    Checkpoint,
    DraftCounts,
    DraftHints,
    Sequence,
    Snapshot,
    token_ids,
)
from speculative.target import Span
from speculative.tiles import Image, place_tiles, splits_tile, text_only

if TYPE_CHECKING:
    from speculative.settings.engine import EngineSettings

_NO_HINTS = DraftHints()

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _exclusive(
    method: Callable[Concatenate["Engine", Arguments], Result],
) -> Callable[Concatenate["Engine", Arguments], Result]:
    """Two calls at once, or one after `close`, would abort the process."""

    @wraps(method)
    def call(engine: "Engine", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        if not engine._lock.acquire(blocking=False):
            raise InputError("The engine is in use: it takes one call at a time, and none from a decoder.")
        try:
            if engine._closed:
                raise InputError("The engine is closed.")
            return method(engine, *arguments, **named)
        finally:
            engine._lock.release()

    return call


class Engine:
    """Closes the gap between the known and the evaluated tokens of its sequences, one step at a time.

    It takes one call at a time, and raises InputError for a second. Any thread may read its attributes and call
    `prices`, `ledger` and `set_aside`.
    """

    def __init__(self, parts: Parts) -> None:
        target, policy, drafters, clock = parts.target, parts.policy, list(parts.drafters), parts.clock
        self.traits = target.traits
        self.vocabulary = parts.vocabulary
        # Reads image files, if the model has a projector.
        self.vision = parts.vision
        self.totals = Totals()
        self.sampling = parts.sampling
        self.adapters = parts.adapters
        self.identity = parts.identity
        self.description = parts.description
        self.facts = parts.facts
        self._target = target
        self._policy = policy
        self._clock = clock
        self._check_weights = parts.check_weights
        self._on_close = parts.on_close
        self._lock = threading.Lock()
        self._closed = False
        self._drafters = drafters
        self._model_drafters = [drafter for drafter in drafters if isinstance(drafter, ModelDrafter)]
        followers = [drafter for drafter in drafters if isinstance(drafter, Follower)]
        self._memory = Memory(target, followers, self.totals.drafter_faults)
        self._drafting = Drafting(drafters, policy, self._memory, self.traits, self.totals)
        self._stepper = Stepper(target, self._memory, self._drafting, self.totals, clock)
        self._sequences: dict[int, Sequence] = {}
        self._aside: deque[Sequence] = deque()
        if drafters:
            policy.calibrate(self._time_pass)

    @staticmethod
    def load(settings: "EngineSettings | None" = None) -> "Engine":
        """With no settings, they are read from the environment. Raises LoadError."""
        # Importing llama.cpp is slow, and a target of another kind needs none of it.
        from speculative.engine.loading import load_engine
        from speculative.settings.engine import EngineSettings

        return load_engine(settings or EngineSettings(), Engine)

    def close(self) -> None:
        """Frees the contexts and the weights. Harmless if it is closed already."""
        if not self._closed:
            self._close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def free_cells(self) -> int:
        return self.ledger().free

    def ledger(self) -> Ledger:
        """The cells as they stand now."""
        return self._memory.ledger(list(self._sequences.values()))

    def prices(self) -> Mapping[int, float]:
        """Seconds for a pass by its rows, as the policy now believes."""
        return self._policy.prices()

    @_exclusive
    def open(self) -> Sequence:
        return self._open()

    @_exclusive
    def release(self, sequence: Sequence) -> None:
        self._release(sequence)

    def set_aside(self, sequence: Sequence) -> None:
        """Release it, but leave its memory for `reopen` until a call needs a sequence or cells.

        It touches nothing now, so a finaliser may call it: on any thread, during a step, or after `close`.
        """
        self._aside.append(sequence)

    @_exclusive
    def reopen(self, scope: str = "") -> Sequence:
        """The last sequence that was set aside, with its memory, if it is of this scope. Else an empty one."""
        if self._aside and self._aside[-1].hints.scope == scope:
            return self._aside.pop()
        return self._open()

    @_exclusive
    def reusable(self, held: Sequence | Snapshot, prompt: Tokens[int]) -> int:
        """How much of the prompt `begin` would not evaluate. The last token always is, for its logits."""
        return self._memory.reachable(held, _shared_length(held, prompt))

    @_exclusive
    def begin(
        self,
        sequence: Sequence,
        prompt: Tokens[int],
        decoder: Decoder,
        hints: DraftHints = _NO_HINTS,
        scorer: Scorer | None = None,
        images: Iterable[Image] = (),
        adapters: AdapterSet | None = None,
    ) -> int:
        """Start a request. Rewinds as far as it must, and returns how many tokens are reused.

        Memory keeps no logits, so the rows that a `scorer` needs are evaluated again. `images` are all those whose
        tokens are in the prompt.
        Nothing is reused that was evaluated under other `adapters`. With None, they have the scales of the settings.
        """
        prompt = token_ids(prompt)
        self._check_prompt(prompt)
        tiles = place_tiles(prompt, images)
        if tiles and scorer:
            raise InputError("A prompt with an image cannot be scored.")
        adapters = self._checked(adapters)
        self._end(sequence)
        if adapters != sequence.adapters:
            self._clear(sequence)
            sequence.adapters = adapters
        shared, needed = _shared_length(sequence, prompt), scorer.position() if scorer else None
        self._memory.rewind(sequence, shared if needed is None else min(shared, needed))
        sequence.tokens, sequence.prompt_length = prompt, len(prompt)
        sequence.decoder, sequence.hints, sequence.counts = decoder, hints, DraftCounts()
        sequence.scorer, sequence.tiles = scorer, tiles
        self._memory.rejoin(sequence)
        self._drafting.begin(sequence)
        return sequence.evaluated

    @_exclusive
    def encoding(self, sequence: Sequence) -> Future[Any] | None:
        """Start to encode the tile that its next step reads. Returns what that step would wait for, if anything."""
        tile = self._own(sequence).tile_at(sequence.evaluated)
        return tile.encode() if tile and not tile.encode().done() else None

    @_exclusive
    def step(self, work: list[Work]) -> list[Outcome]:
        """One outcome for each item, in order. Raises ModelChangedError or BackendError, which are final."""
        for item in work:
            if self._own(item.sequence).decoder is None or item.max_rows < 1:
                raise InputError("Work needs a sequence that has begun, and at least one row.")
        if len({item.sequence for item in work}) < len(work):
            raise InputError("A sequence can be in a step only once.")
        self._release_aside()
        # Before, since reading a mapped file that was cut short kills the process; and after, for a write meanwhile.
        self._check_weights()
        outcomes = {outcome.sequence: outcome for outcome in self._stepper.step(work)}
        self._check_weights()
        for sequence, outcome in outcomes.items():
            if outcome.finish or outcome.error:
                self._end(sequence)
        return [outcomes[item.sequence] for item in work]

    @_exclusive
    def end(self, sequence: Sequence) -> None:
        """Stop its request, if it has one. What was evaluated stays, for the next `begin` to reuse."""
        self._end(sequence)

    @_exclusive
    def clear(self, sequence: Sequence) -> None:
        self._clear(sequence)

    @_exclusive
    def forget(self, unwanted: Callable[[str], bool]) -> None:
        """Have the drafters drop the text of finished requests, for each scope that is `unwanted`."""
        for drafter in self._drafters:
            drafter.forget(unwanted)

    @_exclusive
    def checkpoint(self, sequence: Sequence) -> Checkpoint | None:
        """Let a later `begin` come back to `sequence.evaluated`. None where that needs no checkpoint.

        Nothing can come back to the middle of an image's tile, so it is None there too.
        """
        length = self._own(sequence).evaluated
        if not self.traits.needs_checkpoints or not length or splits_tile(sequence.tokens, length):
            return None
        if not sequence.checkpoints or sequence.checkpoints[-1].length != sequence.evaluated:
            sequence.checkpoints.append(self._memory.checkpoint(sequence))
        return sequence.checkpoints[-1]

    @_exclusive
    def save(self, sequence: Sequence) -> Snapshot:
        return replace(self._memory.save(self._own(sequence)), adapters=sequence.adapters)

    @_exclusive
    def restore(self, sequence: Sequence, snapshot: Snapshot) -> bool:
        """False, with the sequence empty, if the state is refused or there is no room for it."""
        self._release_aside()
        self._clear(sequence)
        if snapshot.tokens and not self._memory.restore(sequence, snapshot):
            return False
        sequence.tokens, sequence.adapters = list(snapshot.tokens), snapshot.adapters
        return True

    @_exclusive
    def fork(self, source: Sequence, destination: Sequence) -> bool:
        """Give `destination` what `source` has evaluated. False, with it empty, if there is no room."""
        if self._own(source) is destination:
            raise InputError("A sequence cannot be forked onto itself.")
        self._release_aside()
        self._clear(destination)
        if source.evaluated and not self._memory.fork(source, destination):
            return False
        destination.tokens, destination.adapters = source.tokens[: source.evaluated], source.adapters
        return True

    @_exclusive
    def _close(self) -> None:
        self._closed = True
        for drafter in self._model_drafters:
            drafter.close()
        if self.vision:
            self.vision.close()
        self._target.close()
        self._on_close()

    def _open(self) -> Sequence:
        self._release_aside()
        for free in range(self.traits.n_seq):
            if free not in self._sequences:
                return self._sequences.setdefault(free, Sequence(free))
        raise InputError(f"All {self.traits.n_seq} sequences are open: release one, or raise `parallel`.")

    def _release(self, sequence: Sequence) -> None:
        self._clear(sequence)
        del self._sequences[sequence.id]

    def _release_aside(self) -> None:
        while self._aside:
            self._release(self._aside.pop())

    def _end(self, sequence: Sequence) -> None:
        if self._own(sequence).decoder is not None:
            self._drafting.end(sequence)
            for tile in sequence.tiles:
                if tile.encoding:
                    tile.encoding.cancel()
            sequence.decoder, sequence.scorer, sequence.tiles = None, None, []

    def _clear(self, sequence: Sequence) -> None:
        self._end(sequence)
        self._memory.clear(sequence)
        sequence.tokens, sequence.prompt_length = [], 0

    def _own(self, sequence: Sequence) -> Sequence:
        if self._sequences.get(sequence.id) is not sequence:
            raise InputError("The sequence is not open in this engine.")
        return sequence

    def _check_prompt(self, prompt: Tokens[int]) -> None:
        if not prompt:
            raise InputError("The prompt is empty.")
        if len(prompt) >= self.traits.n_ctx_seq:
            raise InputError(f"The prompt has {len(prompt)} tokens, and the context holds {self.traits.n_ctx_seq}.")
        self.vocabulary.check((min(text := text_only(prompt) or [0]), max(text)))

    def _checked(self, adapters: AdapterSet | None) -> AdapterSet:
        if adapters is None:
            return adapter_set(self.adapters)
        loaded = {adapter.digest: adapter for adapter in self.adapters}
        if not all(digest in loaded for digest, _ in adapters):
            raise InputError("It needs a LoRA adapter that is not loaded.")
        return adapter_set(replace(loaded[digest], scale=scale) for digest, scale in adapters)

    def _time_pass(self, rows: int) -> float:
        # Different tokens, so that a mixture of experts reads as many of them as on real text.
        count = min(rows, self.traits.n_outputs, self.traits.n_ctx_seq)
        tokens = [(997 * row + 300) % self.traits.n_vocab for row in range(count)]
        started = self._clock()
        self._target.evaluate([Span(0, 0, tokens, count)])
        seconds = self._clock() - started
        self._target.trim(0, 0)
        return seconds


def _shared_length(held: Sequence | Snapshot, prompt: Tokens[int]) -> int:
    evaluated = held.evaluated if isinstance(held, Sequence) else len(held.tokens)
    return max(0, min(common_prefix(held.tokens, prompt), evaluated, len(prompt) - 1))
