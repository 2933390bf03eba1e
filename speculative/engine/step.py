"""The step: draft, verify, accept, roll back. No speculation is an empty draft, so there is no other loop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from speculative.decoder import Logits
from speculative.engine.drafting import Drafting
from speculative.engine.memory import Memory
from speculative.engine.passes import Lane, into_passes
from speculative.engine.work import SAMPLED, Outcome, Totals, Work
from speculative.errors import BackendError, EvaluationError, MemoryFullError, OutOfStepError
from speculative.policy.base import Clock, Copy, Draft, PassShape
from speculative.rollback import Rollback, choose_rollback
from speculative.sequence import Blob, Sequence
from speculative.target import Rows, Span, Target
from speculative.verify import Verdict, verify


@dataclass(frozen=True)
class Stepper:
    target: Target
    memory: Memory
    drafting: Drafting
    totals: Totals
    clock: Clock

    def step(self, work: list[Work]) -> list[Outcome]:
        """In the order in which the passes ran."""
        failed, limited = [], []
        for item in work:
            try:
                limited.append(_up_to_an_edge(_within_limits(item, self.target.traits.n_outputs)))
            except Exception as error:
                failed.append(Outcome(item.sequence, error=error))
        return [*failed, *self._run_all(self.drafting.lanes(limited))]

    def _run_all(self, lanes: list[Lane]) -> Iterator[Outcome]:
        for together in into_passes(lanes, self.target.traits):
            yield from self._run(together)

    def _run(self, lanes: list[Lane]) -> list[Outcome]:
        """One pass, rolled back before the next: llama.cpp keeps its snapshots and windows no longer."""
        try:
            states_before = [self._state_before(lane) for lane in lanes]
        except (MemoryError, EvaluationError):
            # Only a draft needs that copy.
            return list(self._run_all([replace(lane, draft=Draft()) for lane in lanes]))
        try:
            results = self._evaluate(lanes)
        except MemoryFullError:
            return self._run_smaller(lanes) or [Outcome(lanes[0].sequence, starved=True)]
        except (MemoryError, EvaluationError) as error:
            untouched = isinstance(error, MemoryError) and all(map(self._stands_still, lanes))
            untouched |= isinstance(error, OutOfStepError)
            if untouched and (outcomes := self._run_smaller(lanes)):
                return outcomes
            outcomes = [self._failed(lane, error) for lane in lanes]
            if isinstance(error, EvaluationError):
                self._check_backend(lanes[0].sequence)
            return outcomes
        outcomes = []
        for lane, rows, state_before in zip(lanes, results, states_before, strict=True):
            try:
                outcomes.append(self._settle(lane, rows, state_before))
            except (MemoryError, EvaluationError) as error:
                outcomes.append(self._failed(lane, error))
        return outcomes

    def _run_smaller(self, lanes: list[Lane]) -> list[Outcome]:
        """Shorten the drafts, then let each sequence try alone. Empty if the pass cannot be smaller."""
        if any(lane.draft.tokens for lane in lanes):
            return list(self._run_all([replace(lane, draft=_halved(lane.draft)) for lane in lanes]))
        return [outcome for lane in lanes for outcome in self._run([lane])] if len(lanes) > 1 else []

    def _stands_still(self, lane: Lane) -> bool:
        return self.target.length(lane.sequence.id) == lane.sequence.evaluated

    def _failed(self, lane: Lane, error: Exception) -> Outcome:
        """Its memory can no longer be trusted."""
        self.memory.clear(lane.sequence)
        return Outcome(lane.sequence, error=error)

    def _check_backend(self, empty: Sequence) -> None:
        """After one failed pass, Metal fails all. Only a new process can then serve, so the engine must say so."""
        try:
            self.target.evaluate([Span(empty.id, 0, [0], 1)])
        except (MemoryError, MemoryFullError):
            pass
        except EvaluationError as error:
            raise BackendError(f"The device fails even a pass of one token: {error}") from None
        finally:
            self.target.trim(empty.id, 0)

    def _state_before(self, lane: Lane) -> Blob | None:
        if choose_rollback(self.target.traits, len(lane.draft.tokens)) is Rollback.CHECKPOINT:
            started = self.clock()
            state = self.target.save(lane.sequence.id, partial=True, brief=True)
            self.drafting.copied(Copy.SAVE, self.clock() - started)
            return state
        return None

    def _evaluate(self, lanes: list[Lane]) -> list[Rows]:
        spans = [lane.span() for lane in lanes]
        started = self.clock()
        results = self.target.evaluate(spans)
        seconds = self.clock() - started
        self.totals.passes += 1
        self.totals.pass_sequences += len(spans)
        self.totals.pass_seconds += seconds
        shape = PassShape(
            rows=sum(len(span.tokens) for span in spans),
            outputs=sum(span.outputs for span in spans),
            sequences=len(spans),
            depth=sum(span.start for span in spans),
        )
        self.drafting.passed(shape, seconds)
        return results

    def _settle(self, lane: Lane, rows: Rows, state_before: Blob | None) -> Outcome:
        sequence = lane.sequence
        assert sequence.decoder is not None
        prompt_rows = 0 if sequence.generating else lane.known
        if sequence.generating:
            self.totals.replayed += lane.known - bool(lane.outputs)

        scored = lane.scored
        logits = rows.logits[scored:]
        verdict = _score(sequence, rows.logits[:scored]) or verify(logits, lane.draft.tokens, sequence.decoder)
        sequence.tokens += verdict.tokens
        self._keep(lane, lane.known + verdict.accepted, rows, state_before)

        if prompt_rows and not verdict.tokens:
            self.drafting.read(sequence)
        self.drafting.settle(lane, verdict)
        sources = (lane.draft.source,) * verdict.accepted + (SAMPLED,) * (len(verdict.tokens) - verdict.accepted)
        context_full = len(sequence.tokens) >= self.target.traits.n_ctx_seq
        finish = verdict.finish or ("length" if context_full else None)
        return Outcome(sequence, verdict.tokens, sources, prompt_rows, finish, error=verdict.error)

    def _keep(self, lane: Lane, kept: int, rows: Rows, state_before: Blob | None) -> None:
        """Leave in memory the lane's first `kept` rows, or none of them if they have to be replayed."""
        sequence = lane.sequence
        if kept < lane.rows:
            rollback = choose_rollback(self.target.traits, len(lane.draft.tokens))
            if rollback is Rollback.CHECKPOINT or not self.memory.trim_pass(sequence, sequence.evaluated + kept):
                self.totals.rollbacks[Rollback.CHECKPOINT.value] += 1
                started = self.clock()
                self.memory.undo_pass(sequence, state_before)
                self.drafting.copied(Copy.LOAD, self.clock() - started)
                return
            self.totals.rollbacks[rollback.value] += 1
        hidden = None if rows.hidden is None else rows.hidden[: len(rows.hidden) - (lane.rows - kept)]
        tile = lane.tile
        self.memory.advance(sequence, kept, hidden)
        if tile and sequence.evaluated == tile.cells.stop:
            tile.encoding = None


def _within_limits(work: Work, n_outputs: int) -> Work:
    """Each row from the newest known token on emits one token at most, so rows past the limit would be wasted."""
    sequence = work.sequence
    if sequence.unscored:
        work = Work(sequence, min(work.max_rows, n_outputs))
    remaining = sequence.decoder.remaining() if sequence.decoder else None
    return Work(sequence, min(work.max_rows, sequence.backlog - 1 + remaining)) if remaining else work


def _up_to_an_edge(work: Work) -> Work:
    """A lane holds text, or a part of one tile, whose rows it waits for."""
    sequence, start = work.sequence, work.sequence.evaluated
    if not (tile := sequence.tile_from(start)):
        return work
    if start < tile.cells.start:
        return Work(sequence, min(work.max_rows, tile.cells.start - start))
    tile.encode().result()
    rest = tile.cells.stop - start
    return Work(sequence, min(work.max_rows, rest) if tile.tile.layout.causal else rest)


def _score(sequence: Sequence, logits: Logits) -> Verdict | None:
    """A verdict only if the scorer fails, which ends its request."""
    try:
        if sequence.scorer and len(logits):
            sequence.scorer.score(logits)
    except Exception as error:
        return Verdict((), 0, error=error)
    return None


def _halved(draft: Draft) -> Draft:
    return Draft(draft.source, draft.tokens[: len(draft.tokens) // 2])
