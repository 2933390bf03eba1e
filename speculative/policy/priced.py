"""Drafts only what pays: weighs the chance of each guess against the measured price of its row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from speculative.drafters.base import Drafter, Guess, ModelDrafter, always
from speculative.policy.acceptance import Acceptance
from speculative.policy.accounts import Account, ModelAccount, TextAccount
from speculative.policy.base import Clock, Copy, Draft, Opening, PassShape, Round
from speculative.policy.calibration import time_passes
from speculative.policy.prices import PriceCurve, Seconds
from speculative.policy.resizing import Resizing
from speculative.policy.sharing import Layout, Step, layout_of
from speculative.policy.worth import ExpectedGain, PassCosts, expected_gain, further_gains, renewed_gain
from speculative.prefix import common_prefix
from speculative.sequence import Sequence
from speculative.target import Traits

# Beside a long chunk of a prompt, a draft's rows cost what they would beside one of this length.
_LONG_CHUNK = 64
_QUOTE_ROUNDS = 8
_RECENT = 0.2
_REPORTED_ROWS = (*range(1, 17), 24, 32, 48, 64, 128)


@dataclass(frozen=True)
class _Proposal:
    drafter: Drafter
    asked: int
    guesses: list[Guess]
    tokens: list[int]
    chances: list[float]
    gain: ExpectedGain
    saving: float
    # Of a model's: the best length if all its drafts had to have one.
    steady: int


@dataclass(frozen=True)
class _Ask:
    """One opening while the drafters are asked."""

    opening: Opening
    costs: PassCosts
    # For each model drafter, the length to ask for and the seconds that a token then costs.
    offers: Mapping[Drafter, tuple[int, float]]
    proposals: list[_Proposal]


class PricedPolicy:
    def __init__(self, traits: Traits, clock: Clock, longest_draft: int, model_n_min: int, budget: float) -> None:
        self._traits = traits
        self._clock = clock
        self._longest = longest_draft
        self._model_n_min = model_n_min
        self._budget = budget
        self._layout = layout_of(traits)
        self._curve = PriceCurve(traits.n_outputs + traits.n_seq + _LONG_CHUNK + 4)
        self._acceptance = Acceptance()
        self._text_accounts: dict[str, TextAccount] = {}
        self._model_accounts: dict[str, ModelAccount] = {}
        self._resizing = Resizing()
        self._copies = {copy: Account() for copy in Copy}
        self._unscored: dict[int, list[_Proposal]] = {}
        self._uneven = False
        self._depth = 0
        self._quote: Step | None = None
        self._quote_age = 0
        # By how many sequences draft: what each pays under that quote.
        self._shares: dict[int, Seconds] = {}
        # How many usually do.
        self._drafting = 1.0

    def calibrate(self, measure: Callable[[int], float]) -> None:
        traits = self._traits
        most_rows = min(traits.n_outputs, traits.n_ctx_seq, traits.n_batch, traits.n_seq * (self._longest + 1))
        self._curve.calibrate(time_passes(measure, most_rows, self._budget, self._resizing))

    def choose(self, round: Round) -> list[Draft]:
        if not round.openings or (self._curve.needs_plain_pass and not round.other_rows):
            return [Draft()] * len(round.openings)
        step = self._step(round)
        proposals = self._gather(round, step)
        best = [max(each, key=lambda proposal: proposal.saving, default=None) for each in proposals]
        worths = [_worth(proposal) for proposal in best]
        lengths = step.lengths(worths, round.replays)
        if self._resizing.seconds and not round.other_rows:
            # A model's drafts vary with its doubts. The size to stay at is the one that suits them on the whole.
            steady = (each.steady if each and each.steady else own for each, own in zip(best, lengths, strict=True))
            self._resizing.wanted(len(lengths) + sum(steady))
            prices = step.prices + self._resizing.surcharges(np.arange(len(step.prices)))
            lengths = replace(step, prices=prices).lengths(worths)
        self._drafting += _RECENT * (np.count_nonzero(lengths) - self._drafting)
        self._uneven = self._layout is Layout.MICRO_BATCHES and len(set(lengths)) > 1
        return [_draft(*each) for each in zip(best, lengths, proposals, strict=True)]

    def passed(self, shape: PassShape, seconds: float) -> None:
        size = (shape.rows, shape.sequences) if shape.rows == shape.outputs else None
        seconds = self._resizing.observe(shape.rows, size, seconds)
        # Rows with no logits, and passes that llama.cpp splits, have other prices than the curve's.
        if size and not self._uneven:
            self._curve.observe(shape, seconds, self._resizing.seconds)
            self._depth = shape.depth
        if shape.rows > shape.sequences:
            self._quote = None
        self._uneven = False

    def copied(self, copy: Copy, seconds: float) -> None:
        self._copies[copy].timed(seconds)

    def emitted(self, sequence: Sequence, tokens: tuple[int, ...]) -> None:
        for proposal in self._unscored.pop(sequence.id, []):
            source = proposal.drafter.name
            right = self._acceptance.score(sequence.id, source, proposal.guesses, tokens)
            if account := self._model_accounts.get(source):
                account.scored(sequence.id, right, fell_short=right < min(proposal.asked, len(tokens)))

    def forget(self, sequence: Sequence) -> None:
        self._unscored.pop(sequence.id, None)
        self._acceptance.forget(sequence.id)
        for account in self._model_accounts.values():
            account.forget(sequence.id)

    def prices(self) -> Mapping[int, float]:
        seconds = self._curve.expected(depth=self._depth)
        most_rows = self._traits.n_outputs if self._curve.known else 0
        return {rows: float(seconds[rows]) for rows in _REPORTED_ROWS if rows <= most_rows}

    def _step(self, round: Round) -> Step:
        """Plain passes say little about the curve's shape, so one quote serves several of them."""
        other_rows = min(round.other_rows, _LONG_CHUNK + round.other_rows % 4)
        sizes = (len(round.openings), other_rows, round.spare_rows)
        step = self._quote
        self._quote_age += 1
        if not step or self._quote_age >= _QUOTE_ROUNDS or sizes != (step.sequences, step.other_rows, step.spare_rows):
            prices = self._curve.hopeful(sizes[0], sum(opening.sequence.evaluated for opening in round.openings))
            step = self._quote = Step(self._layout, prices, *sizes, longest=min(self._longest, round.spare_rows))
            self._quote_age, self._shares = 0, {}
        return step

    def _gather(self, round: Round, step: Step) -> list[list[_Proposal]]:
        """Ask the drafters that are worth their time. Models come last: text may leave them nothing to add."""
        save = self._copies[Copy.SAVE].seconds
        # A replay is a pass of another size, and the one after it too.
        load = (self._copies[Copy.LOAD].seconds or save) + 2 * self._resizing.seconds
        # A model has a draft for every sequence.
        everyone = any(isinstance(drafter, ModelDrafter) for drafter in round.drafters)
        drafting = step.sequences if everyone else min(step.sequences, max(1, int(self._drafting + 0.5)))
        if drafting not in self._shares:
            self._shares |= {count: step.share(count) for count in {1, drafting}}
        asks = []
        for opening in round.openings:
            passes = self._shares[drafting][: opening.limit + 1]
            costs = PassCosts(passes, opening.free_undo, save, load, alone=self._shares[1])
            offers: dict[Drafter, tuple[int, float]] = {
                drafter: self._account(drafter).offer(opening.sequence.id, min(len(passes) - 1, drafter.n_max), costs)
                for drafter in opening.drafters
                if isinstance(drafter, ModelDrafter)
            }
            if offers:
                costs = replace(costs, drafted_token=min(seconds for _, seconds in offers.values()))
            asks.append(_Ask(opening, costs, offers, []))
            self._unscored[opening.sequence.id] = asks[-1].proposals
        for drafter in sorted(round.drafters, key=lambda drafter: isinstance(drafter, ModelDrafter)):
            open_to_it = [ask for ask in asks if drafter in ask.opening.drafters and len(ask.costs.passes) > 1]
            if isinstance(drafter, ModelDrafter):
                self._ask_model(round, drafter, open_to_it)
            else:
                self._ask_text(round, drafter, open_to_it)
        return [[proposal for proposal in ask.proposals if proposal.tokens] for ask in asks]

    def _account(self, drafter: ModelDrafter) -> ModelAccount:
        if drafter.name not in self._model_accounts:
            self._model_accounts[drafter.name] = ModelAccount(self._model_n_min, drafter.drafts_blocks)
        return self._model_accounts[drafter.name]

    def _ask_text(self, round: Round, drafter: Drafter, asks: list[_Ask]) -> None:
        account = self._text_accounts.get(drafter.name) or self._text_accounts.setdefault(drafter.name, TextAccount())
        for ask in asks:
            if account.should_run(ask.costs):
                sequence, limit, started = ask.opening.sequence, len(ask.costs.passes) - 1, self._clock()
                if guesses := round.propose(drafter, {sequence: limit}, always)[sequence]:
                    self._appraise(ask, drafter, limit, guesses)
                account.timed(self._clock() - started)
                account.offered(ask.proposals[-1].saving if guesses else 0.0)

    def _ask_model(self, round: Round, drafter: ModelDrafter, asks: list[_Ask]) -> None:
        account, by_sequence = self._account(drafter), {ask.opening.sequence: ask for ask in asks}
        limits = {each: limit for each, ask in by_sequence.items() if (limit := self._limit(drafter, ask))}
        if not limits:
            return
        asked, count, unread = dict(limits), len(limits), sum(map(drafter.unread, limits))
        # When it first had a guess, and how many.
        firsts: list[tuple[float, int]] = []

        def goes_on(drafts: Mapping[Sequence, list[Guess]]) -> bool:
            if not firsts and any(drafts.values()):
                firsts.append((self._clock(), max(map(len, drafts.values()))))
            if min(map(len, drafts.values())) < account.shortest:
                return True
            gains = (
                self._further_gains(round, drafter, by_sequence[each], limits[each], drafts[each]) for each in drafts
            )
            totals = map(sum, zip_longest(*gains, fillvalue=0.0))
            if any(gain > more * count * account.further for more, gain in enumerate(totals, 1)):
                return True
            # They are as long as was wanted, so they have not fallen short.
            asked.update({each: len(guesses) for each, guesses in drafts.items()})
            return False

        started = self._clock()
        drafts = round.propose(drafter, limits, goes_on)
        ended = self._clock()
        # One that stopped by itself also made the token that it left out.
        made = max(min(asked[each], max(len(drafts[each]) + 1, self._model_n_min)) for each in limits)
        first, early = firsts[0] if firsts else (ended, made)
        account.drafted((first - started) / count, unread / count, (ended - first) / count, made - early)
        for sequence in limits:
            self._appraise(by_sequence[sequence], drafter, asked[sequence], drafts[sequence])

    def _further_gains(
        self, round: Round, drafter: ModelDrafter, ask: _Ask, limit: int, guesses: list[Guess]
    ) -> list[float]:
        request, passes, sequences = ask.opening.sequence.id, ask.costs.passes[: limit + 1], len(round.openings)
        if self._resizing.seconds and not round.other_rows:
            passes = passes + self._resizing.surcharges(sequences * np.arange(1, limit + 2)) / sequences
        chances = self._acceptance.chances(request, drafter.name, guesses)
        return further_gains(chances, self._account(drafter).rate(request), ask.costs.token, passes.tolist())

    def _limit(self, drafter: ModelDrafter, ask: _Ask) -> int:
        """The most guesses to let it make. Within that, its own doubts decide."""
        account, sequence, costs = self._account(drafter), ask.opening.sequence, ask.costs
        (length, seconds), unread = ask.offers[drafter], drafter.unread(sequence)
        if not length:
            return 0
        in_hand = min((float(each.gain.token_cost(costs).min()) for each in ask.proposals), default=costs.passes[0])
        if seconds >= in_hand:
            return account.retry_length(sequence.id, costs, unread)
        if not account.affords(sequence.id, in_hand - seconds, unread):
            return 0
        return max(length, min(len(costs.passes) - 1, drafter.n_max, costs.free_undo))

    def _appraise(self, ask: _Ask, drafter: Drafter, asked: int, guesses: list[Guess]) -> None:
        tokens = [guess.token for guess in guesses]
        chances = self._acceptance.chances(ask.opening.sequence.id, drafter.name, guesses)
        for other in ask.proposals:
            # A token is at least as likely as the surer of two drafters says.
            agreed = common_prefix(tokens, other.tokens)
            chances[:agreed] = map(max, chances[:agreed], other.chances)
        gain = (renewed_gain if isinstance(drafter, ModelDrafter) else expected_gain)(chances, ask.costs)
        steady = ask.offers[drafter][0] if isinstance(drafter, ModelDrafter) and not drafter.drafts_blocks else 0
        ask.proposals.append(_Proposal(drafter, asked, guesses, tokens, chances, gain, gain.saving(ask.costs), steady))


def _worth(proposal: _Proposal | None) -> Seconds:
    if proposal is None:
        return np.zeros(1)
    # Padding can reach a cheaper size, or the other sequences' length. A model drafter's flags bound its drafts.
    longest = proposal.drafter.n_max if isinstance(proposal.drafter, ModelDrafter) else len(proposal.gain.worth)
    return proposal.gain.worth[: longest + 1]


def _draft(best: _Proposal | None, length: int, proposals: list[_Proposal]) -> Draft:
    if best is None or not length:
        return Draft()
    tokens = best.tokens[:length]
    # The credit goes to the first drafter that proposed all of it.
    source = next(each.drafter.name for each in proposals if each.tokens[: len(tokens)] == tokens)
    return Draft(source, (*tokens, *tokens[-1:] * (length - len(tokens))))
