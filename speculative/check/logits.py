"""Each way to undo or bring back tokens, against a plain run of the same tokens, logit by logit.

A back end rounds by the size of a pass, so runs differ even when nothing is undone. That noise is measured first.
"""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Tokens
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from speculative.check.finding import Finding
from speculative.decoder import Logits
from speculative.drafters.base import Drafter, Guess, ModelDrafter
from speculative.engine.engine import Engine
from speculative.engine.parts import Parts
from speculative.engine.work import Work
from speculative.errors import EvaluationError, InputError
from speculative.policy.fixed import FixedPolicy
from speculative.rollback import Rollback, choose_rollback, free_undo
from speculative.sequence import DraftHints, Sequence

REPLY = 24
_SHORTEST_PROMPT, _LONGEST_PROMPT = 96, 1200
_NOISE_MULTIPLE = 3
# As shares of the spread of the logits: a difference that is always rounding, and one that never is.
_ROUNDING, _MOST_NOISE = 1e-4, 0.25


class _Recital:
    """A decoder that keeps each row. It emits the given tokens, or without any the likeliest."""

    def __init__(self, tokens: Tokens[int] = ()) -> None:
        self.rows: list[Logits] = []
        self._tokens = tokens

    def pick(self, logits: Logits) -> int:
        self.rows.append(logits.copy())
        return self._tokens[len(self.rows) - 1] if self._tokens else int(logits.argmax())

    def accept(self, token: int) -> str | None:
        return None if self.remaining() else "length"

    def remaining(self) -> int:
        return REPLY - len(self.rows)

    def forced(self) -> list[int]:
        return []

    def allowed(self, draft: Tokens[int]) -> int:
        return len(draft)


class _KnowingDrafter(Drafter):
    """Drafts `length` tokens of the text. If it `errs`, it goes wrong at a place that moves from draft to draft."""

    name = "check"

    def __init__(self) -> None:
        self.text: list[int] = []
        self.length, self.errs = 0, False

    def propose(self, sequence: Sequence, limit: int) -> list[Guess]:
        known = len(sequence.tokens)
        tokens = self.text[known : known + min(limit, self.length)]
        right = (known + sequence.id) % 3 % max(1, len(tokens)) if self.errs else len(tokens)
        wrong = [self.text[0] if token != self.text[0] else max(self.text) for token in tokens[right:]]
        return [Guess(token, None, 1.0) for token in (*tokens[:right], *wrong)]


class LogitsCheck:
    """It uses the target and the model drafters of `parts`, which must hold no sequence, and leaves them so."""

    def __init__(self, parts: Parts, text: Tokens[int]) -> None:
        traits = self._traits = parts.target.traits
        length = min(max(_SHORTEST_PROMPT, traits.n_swa + REPLY), _LONGEST_PROMPT, traits.n_ctx_seq // 2 - 2 * REPLY)
        if length < REPLY:
            raise InputError(f"A context of {traits.n_ctx_seq} tokens is too small for the check.")
        self._prompt = list(text[:length])
        self._drafter = _KnowingDrafter()
        self._models = [drafter for drafter in parts.drafters if isinstance(drafter, ModelDrafter)]
        self._engine = Engine(replace(parts, policy=FixedPolicy(), drafters=[self._drafter, *self._models]))
        self._reply: list[int] = []
        self._exact = parts.facts.same_bits

    def findings(self) -> Iterator[Finding]:
        plain = self._run(drafts=False)[0]
        self._reply = [int(row.argmax()) for row in plain]
        self._drafter.text = self._prompt + self._reply
        spread = float(np.mean(plain.std(axis=1)))

        def distance(runs: list[Logits]) -> float:
            return float(np.max([np.sqrt(np.square(rows - plain).mean(axis=1)).mean() for rows in runs])) / spread

        longest = min(self._traits.n_outputs, self._traits.n_batch, REPLY) - 1
        noise = distance(
            [rows for length in (1, 3, 8) for rows in self._run(min(length, longest), chunk=7 + 9 * length)]
        )
        bound = 0.0 if self._exact else _NOISE_MULTIPLE * noise + _ROUNDING
        passed = noise <= (0.0 if self._exact else _MOST_NOISE)
        yield Finding("logits in passes of other sizes", passed, f"{noise:.2g} of their spread from a plain run's")
        for name, run in self._ways(longest):
            faults = self._engine.totals.drafter_faults.total()
            try:
                found = distance(run())
            except EvaluationError as error:
                yield Finding(name, False, str(error))
                continue
            lost = self._engine.totals.drafter_faults.total() > faults
            detail = f"{found:.2g}, of at most {bound:.2g}" + ("; a drafter lost its place" if lost else "")
            yield Finding(name, found <= bound and not lost, detail)

    def _ways(self, longest: int) -> Iterator[tuple[str, Callable[[], list[Logits]]]]:
        traits = self._traits
        free = min(free_undo(traits), longest, 7)
        if free:
            yield f"logits after a rollback by {choose_rollback(traits, free)}", lambda: self._rejecting(free)
        if (long := free_undo(traits) + 2) <= longest:
            yield f"logits after a rollback by {Rollback.CHECKPOINT}", lambda: self._rejecting(long)
        if traits.n_seq > 1:
            yield "logits of two sequences that roll back together", lambda: self._rejecting(free or longest, 2)
        if self._models:
            yield f"logits with {', '.join(each.name for each in self._models)}", self._run
        yield f"logits after going back {'to a checkpoint' if traits.needs_checkpoints else 'in a prompt'}", self._back
        yield "logits after a restore", lambda: self._copied(fork=False)
        if traits.n_seq > 1:
            yield "logits after a fork", lambda: self._copied(fork=True)

    def _rejecting(self, length: int, count: int = 1) -> list[Logits]:
        before = self._engine.totals.rollbacks.total()
        runs = self._run(length, errs=True, count=count)
        if self._engine.totals.rollbacks.total() == before:
            raise EvaluationError("no draft was rolled back")
        return runs

    def _back(self) -> list[Logits]:
        shared = len(self._prompt) - REPLY // 2
        with self._sequences(1) as (sequence,):
            self._read(sequence, self._prompt[:shared] + self._prompt[:REPLY][::-1], shared)
            self._engine.checkpoint(sequence)
            self._step([sequence], sequence.backlog)
            return self._resume(sequence, shared)

    def _copied(self, *, fork: bool) -> list[Logits]:
        shared = len(self._prompt) - 1
        with self._sequences(min(2, self._traits.n_seq)) as sequences:
            source, destination = sequences[0], sequences[-1]
            self._read(source, self._prompt, shared)
            if fork:
                self._engine.fork(source, destination)
            else:
                self._engine.restore(destination, self._engine.save(source))
            return self._resume(destination, shared)

    def _read(self, sequence: Sequence, prompt: list[int], length: int) -> None:
        self._drafter.length = 0
        self._engine.begin(sequence, prompt, _Recital(), DraftHints(enabled=False))
        while sequence.evaluated < length:
            self._step([sequence], length - sequence.evaluated)

    def _resume(self, sequence: Sequence, held: int) -> list[Logits]:
        decoder = _Recital(self._reply)
        # A model drafter may need the last token again.
        if (reused := self._engine.begin(sequence, self._prompt, decoder)) < held - 1:
            raise EvaluationError(f"only {reused} of {held} tokens were reused")
        while sequence.decoder:
            self._step([sequence], self._traits.n_batch)
        return [np.stack(decoder.rows)]

    def _run(
        self, length: int = 0, *, errs: bool = False, drafts: bool = True, count: int = 1, chunk: int | None = None
    ) -> list[Logits]:
        """With a `length` of zero, the drafts are the models'."""
        self._drafter.length, self._drafter.errs = length, errs
        decoders = [_Recital(self._reply) for _ in range(count)]
        with self._sequences(count) as sequences:
            for sequence, decoder in zip(sequences, decoders, strict=True):
                self._engine.begin(sequence, self._prompt, decoder, DraftHints(enabled=drafts))
            while running := [sequence for sequence in sequences if sequence.decoder]:
                self._step(running, chunk or self._traits.n_ubatch)
        return [np.stack(decoder.rows) for decoder in decoders]

    def _step(self, sequences: list[Sequence], rows: int) -> None:
        for outcome in self._engine.step([Work(sequence, rows) for sequence in sequences]):
            if outcome.error or outcome.starved:
                raise EvaluationError(str(outcome.error or "the context is full"))

    @contextmanager
    def _sequences(self, count: int) -> Iterator[list[Sequence]]:
        with ExitStack() as stack:
            sequences = [self._engine.open() for _ in range(count)]
            for sequence in sequences:
                stack.callback(self._engine.release, sequence)
            yield sequences
