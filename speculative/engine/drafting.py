"""Runs the drafters and the policy for the engine, so that a failure in them costs only speed."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile

from speculative.drafters.base import Drafter, Follower, GoesOn, Guess
from speculative.engine.memory import Memory
from speculative.engine.passes import Lane
from speculative.engine.work import Totals, Work
from speculative.policy.base import Copy, Draft, Opening, PassShape, Policy, Round
from speculative.rollback import free_undo
from speculative.sequence import Sequence
from speculative.target import Traits
from speculative.tiles import is_stand_in
from speculative.verify import Verdict

log = logging.getLogger(__name__)


class Drafting:
    def __init__(self, drafters: list[Drafter], policy: Policy, memory: Memory, traits: Traits, totals: Totals):
        self._drafters = drafters
        self._policy = policy
        self._memory = memory
        self._traits = traits
        self._totals = totals
        # For each running request, the drafters that have not failed in it.
        self._active: dict[int, list[Drafter]] = {}

    def begin(self, sequence: Sequence) -> None:
        self._active[sequence.id] = list(self._drafters) if sequence.hints.enabled else []
        self._tell(sequence, lambda drafter: drafter.begin(sequence))

    def read(self, sequence: Sequence) -> None:
        self._tell(sequence, lambda drafter: drafter.read(sequence))

    def end(self, sequence: Sequence) -> None:
        self._tell(sequence, lambda drafter: drafter.end(sequence))
        del self._active[sequence.id]
        with self._policy_contained():
            self._policy.forget(sequence)

    def lanes(self, work: list[Work]) -> list[Lane]:
        """A lane for each item: its backlog, and the policy's draft where it can take one."""
        known = {item.sequence: min(item.sequence.backlog, item.max_rows, self._traits.n_batch) for item in work}
        openings = [opening for item in work if (opening := self._opening(item))]
        spare_rows = max(0, min(self._traits.n_outputs, self._traits.n_batch) - len(work))
        replays = tuple(rows for sequence, rows in known.items() if sequence.generating and rows > 1)
        drafts = self._choose(Round(openings, spare_rows, sum(known.values()) - len(openings), self._propose, replays))
        return [Lane(sequence, rows, drafts.get(sequence, Draft())) for sequence, rows in known.items()]

    def passed(self, shape: PassShape, seconds: float) -> None:
        with self._policy_contained():
            self._policy.passed(shape, seconds)

    def copied(self, copy: Copy, seconds: float) -> None:
        with self._policy_contained():
            self._policy.copied(copy, seconds)

    def settle(self, lane: Lane, verdict: Verdict) -> None:
        """Count what a draft came to, and let the drafter and the policy learn from it."""
        sequence, draft = lane.sequence, lane.draft
        if draft.tokens:
            self._totals.drafts += 1
            self._totals.accepted_by_position.update(range(verdict.accepted))
            for counts in (sequence.counts, self._totals.tokens):
                counts.drafted[draft.source] += len(draft.tokens)
                counts.accepted[draft.source] += verdict.accepted
            self._tell(
                sequence, lambda drafter: drafter.verified(sequence, len(draft.tokens), verdict.accepted), draft.source
            )
        if verdict.tokens and self._active[sequence.id]:
            with self._policy_contained():
                self._policy.emitted(sequence, verdict.tokens)

    def _opening(self, work: Work) -> Opening | None:
        sequence, traits = work.sequence, self._traits
        # A replay carries no draft, or each further rejection would lengthen the backlog.
        if sequence.backlog != 1 or not self._active[sequence.id]:
            return None
        following = self._memory.following(sequence)
        active = self._active[sequence.id]
        drafters = tuple(each for each in active if each in following or not isinstance(each, Follower))
        limit = min(work.max_rows, traits.n_ctx_seq - len(sequence.tokens), traits.n_outputs, traits.n_batch) - 1
        return Opening(sequence, limit, free_undo(traits), drafters) if drafters and limit > 0 else None

    def _choose(self, round: Round) -> dict[Sequence, Draft]:
        if not round.openings:
            return {}
        with self._policy_contained():
            chosen = zip(round.openings, self._policy.choose(round), strict=True)
            return {each.sequence: Draft(draft.source, draft.tokens[: each.limit]) for each, draft in chosen}
        return {}

    def _propose(
        self, drafter: Drafter, limits: Mapping[Sequence, int], goes_on: GoesOn
    ) -> dict[Sequence, list[Guess]]:
        asked = {sequence: limit for sequence, limit in limits.items() if drafter in self._active[sequence.id]}
        try:
            proposals = drafter.propose_all(asked, goes_on) if asked else {}
        except Exception as error:
            if len(asked) > 1:
                # Only the sequence that is at fault should lose its drafter.
                return {each: self._propose(drafter, {each: limit}, goes_on)[each] for each, limit in limits.items()}
            self._fail(drafter, next(iter(asked)), error)
            proposals = {}
        return {each: self._usable(drafter, each, proposals.get(each, [])[:limit]) for each, limit in limits.items()}

    def _usable(self, drafter: Drafter, sequence: Sequence, guesses: list[Guess]) -> list[Guess]:
        # Text drafters copy from the prompt, and a copy may run into an image.
        guesses = list(takewhile(lambda guess: not is_stand_in(guess.token), guesses))
        if not guesses or not sequence.decoder:
            return []
        tokens = [guess.token for guess in guesses]
        if min(tokens) < 0 or max(tokens) >= self._traits.n_vocab:
            self._fail(drafter, sequence, ValueError("it drafted a token id that is out of range"))
            return []
        try:
            return guesses[: sequence.decoder.allowed(tokens)]
        except Exception:
            log.exception("Drafts are off for this request: its decoder cannot check them")
            self._totals.drafter_faults["decoder"] += 1
            self._active[sequence.id] = []
            return []

    def _tell(self, sequence: Sequence, call: Callable[[Drafter], None], name: str | None = None) -> None:
        for drafter in self._active[sequence.id]:
            if name in (None, drafter.name):
                try:
                    call(drafter)
                except Exception as error:
                    self._fail(drafter, sequence, error)

    def _fail(self, drafter: Drafter, sequence: Sequence, error: Exception) -> None:
        self._active[sequence.id] = [other for other in self._active[sequence.id] if other is not drafter]
        # A follower that has kept its place goes on following the target, for the next request.
        if not isinstance(drafter, Follower) or drafter in self._memory.following(sequence):
            log.warning("%s is off for this request: %r", drafter.name, error)
            self._totals.drafter_faults[drafter.name] += 1

    @contextmanager
    def _policy_contained(self) -> Iterator[None]:
        """The policy serves every request, so its fault costs only this step's drafts."""
        try:
            yield
        except Exception:
            self._totals.drafter_faults["policy"] += 1
            # It may fail at every step.
            if (faults := self._totals.drafter_faults["policy"]).bit_count() == 1:
                log.exception("The policy that chooses drafts has failed (fault %d)", faults)
