"""The real engine and policy over a modelled clock, with drafters whose skill and cost a test chooses."""

import random
from types import SimpleNamespace

import numpy as np

from server.bench.replay_model import ModelledTarget, RecordedDecoder, cpu_curve, curve_through, flat_curve
from speculative import Engine, Work
from speculative.drafters.base import Drafter, Guess, ModelDrafter, always
from speculative.engine.parts import Parts
from speculative.policy.selection import make_policy
from speculative.settings.speculation import SpeculationSettings
from speculative.target import Traits

PASS = 0.05
_DICE = np.random.default_rng(0).random(100_003).tolist()
CURVES = {
    "flat": flat_curve,
    "cpu": cpu_curve,
    "jagged": curve_through({1: 1, 2: 1.6, 3: 2.3, 4: 1.75, 5: 2.5, 6: 3.2, 7: 3.9, 8: 3, 16: 5, 32: 10, 64: 20}),
    "steep": lambda rows: 1 + 0.6 * (rows - 1),
}


def experts_on_the_cpu(rows):
    """Each row reads further experts from RAM, until from 32 rows on they are all sent to the card."""
    return 1 + 0.35 * (rows - 1) if rows < 32 else 7 + rows / 100


def truth(position):
    """Every reply is the same: this token at this position."""
    return position * 7 % 997


class Machine(ModelledTarget):
    """`resizing` is what a pass of a new size costs more, and half of it the next. `copy` is a checkpoint's price."""

    def __init__(self, traits, curve, noise, resizing=0.0, copy=0.03, unit=PASS):
        super().__init__(traits, curve)
        self.resizing, self.copy, self.scale = resizing, copy, unit / PASS
        self.slowdown = 1.0
        self.noise = noise
        self.passes = []
        self._chance = random.Random(1)

    def price(self, spans):
        lengths = [len(span.tokens) for span in spans]
        self.passes.append(lengths)
        price = self.curve(sum(lengths))
        if self.traits.recurrent:
            sizes = [0, *sorted(set(lengths))]
            steps = zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
            price = sum(self.curve((high - low) * sum(n >= high for n in lengths)) for low, high in steps)
        latest = [sum(each) for each in self.passes[-3:]]
        price += self.resizing * (1 if len(set(latest[-2:])) > 1 else 0.5 if len(set(latest)) > 1 else 0)
        if self.noise:
            price *= self._chance.lognormvariate(0, self.noise) * (4 if self._chance.random() < 0.02 else 1)
        return price * self.slowdown

    def clock(self):
        return self.seconds * self.scale

    def save(self, seq, **kind):
        self.seconds += PASS * self.copy
        return super().save(seq, **kind)

    def load(self, seq, state, **kind):
        self.seconds += PASS * self.copy / 2
        return super().load(seq, state, **kind)


class Guesser(Drafter):
    """Right at each position with a chance of `skill`, which may be a function of the sequence. It claims `prior`."""

    def __init__(self, skill, prior=None, name="lookup", cost=0.0, n_max=63):
        self.skill, self.prior, self.name, self.cost, self.n_max = skill, prior, name, cost, n_max
        self.asked = 0
        self.machine = None

    def propose(self, sequence, limit):
        skill = self.skill(sequence) if callable(self.skill) else self.skill
        positions = range(len(sequence.tokens), len(sequence.tokens) + min(limit, self.n_max))
        self.asked += 1
        self.machine.seconds += 0 if isinstance(self, ModelDrafter) else PASS * self.cost
        salt = sum(self.name.encode()) + 1000 * sequence.id
        wrong = [_DICE[(at + 37 * salt) % len(_DICE)] >= skill for at in positions]
        return [Guess(truth(at) + miss, 0, self.prior or skill) for at, miss in zip(positions, wrong, strict=True)]


class ModelGuesser(Guesser, ModelDrafter):
    def __init__(self, skill, cost, n_max=8):
        super().__init__(skill, 0.7, "draft-simple", cost, n_max)

    def propose_all(self, limits, goes_on=always):
        whole = super().propose_all(limits)
        if self.drafts_blocks:
            self.machine.seconds += PASS * self.cost
            return whole
        drafts, going = {sequence: [] for sequence in whole}, [sequence for sequence in whole if whole[sequence]]
        while going:
            self.machine.seconds += PASS * self.cost
            for sequence in going:
                drafts[sequence].append(whole[sequence][len(drafts[sequence])])
            going = [each for each in going if len(drafts[each]) < len(whole[each])]
            if going and not goes_on({each: drafts[each] for each in going}):
                break
        return drafts

    def close(self):
        pass


class DoubtingGuesser(ModelGuesser):
    """As SmolLM2-135M before a model of another family: right about half of the time, and it knows when it is sure."""

    CHANCES = (0.15, 0.2, 0.3, 0.35, 0.5, 0.85, 0.95)

    def __init__(self, cost, backlog_row=0.0):
        super().__init__(None, cost)
        self.backlog_row, self.read = backlog_row, {}

    def begin(self, sequence):
        self.read[sequence.id] = -200 if self.backlog_row else 0

    def unread(self, sequence):
        return min(200, len(sequence.tokens) - self.read[sequence.id])

    def propose(self, sequence, limit):
        self.machine.seconds += PASS * self.backlog_row * max(0, self.unread(sequence) - 9)
        start = self.read[sequence.id] = len(sequence.tokens)
        guesses = []
        for at in range(start, start + min(limit, self.n_max)):
            kind = int(len(self.CHANCES) * _DICE[-at - 9000 * sequence.id])
            guesses.append(
                Guess(truth(at) + (_DICE[at + 9000 * sequence.id] >= self.CHANCES[kind]), kind, self.CHANCES[kind])
            )
        return guesses


class Simulation:
    def __init__(self, curve, *drafters, noise=0.0, settings=None, device=None, **traits):
        traits = Traits(1000, 1 << 20, 1 << 20, **traits)
        self.machine = Machine(traits, CURVES.get(curve, curve), noise, **device or {})
        for drafter in drafters:
            drafter.machine = self.machine
        self.policy = make_policy(SpeculationSettings(**settings or {}), traits, self.machine.clock)
        vocabulary = SimpleNamespace(check=lambda tokens: None)
        self.engine = Engine(Parts(self.machine, vocabulary, self.policy, drafters, self.machine.clock))
        self.sequences = [self.engine.open() for _ in range(traits.n_seq)]

    def run(self, tokens=600):
        """Tokens for the price of a one-row pass, until every sequence has written its share."""
        machine = self.machine
        machine.passes.clear()
        for sequence in self.sequences:
            self.engine.clear(sequence)
            self.engine.begin(sequence, [0], RecordedDecoder([truth(at) for at in range(1, 70 * tokens)]))
        started = machine.seconds
        while min(len(sequence.tokens) for sequence in self.sequences) <= tokens:
            self.engine.step([Work(sequence, 64) for sequence in self.sequences])
        assert not self.engine.totals.drafter_faults
        written = sum(len(sequence.tokens) - 1 for sequence in self.sequences)
        return written * PASS * machine.slowdown / (machine.seconds - started)


def best_fixed(curve, make_drafter, lengths=(0, 1, 2, 3, 7, 15, 31, 63), tokens=600, **options):
    """The speed of the best fixed draft length, chosen with hindsight."""
    speeds = []
    for length in lengths:
        drafter = make_drafter()
        drafter.n_max = length
        speeds.append(Simulation(curve, drafter, settings={"spec_policy": "fixed"}, **options).run(tokens))
    return max(speeds)
