"""Modelled cards, and the policy on each against the best fixed draft length. No real card gave these curves."""

from tests.speculative.policy.simulation import (
    DoubtingGuesser,
    Guesser,
    ModelGuesser,
    Simulation,
    best_fixed,
    experts_on_the_cpu,
)

# A pass takes 8 ms. A checkpoint that goes to the host takes two passes to save.
CARDS = {
    "flat": ("flat", {}),
    "experts move": (experts_on_the_cpu, {}),
    "dear resizing": ("flat", {"resizing": 0.4}),
    "dear checkpoints": ("flat", {"copy": 2.0}),
}
HYBRID = {"recurrent": True, "n_rs_seq": 3}
MODELS = {"dense": {}, "hybrid": HYBRID, "hybrid with four slots": {**HYBRID, "n_seq": 4}}
DRAFTERS = {
    "head": (lambda: ModelGuesser(0.75, cost=0.08, n_max=3), (0, 1, 2, 3)),
    "draft model": (lambda: ModelGuesser(0.85, cost=0.1), (0, 1, 2, 3, 5, 8)),
    # Its 30 thin layers cost a card far more than their weights suggest.
    "universal drafter": (lambda: DoubtingGuesser(cost=0.18), (0, 1, 2, 3, 5)),
    "copying": (lambda: Guesser(0.97, prior=0.9), (0, 3, 7, 15, 31, 63)),
    "guessing": (lambda: Guesser(0.5, prior=0.6), (0, 1, 2, 3, 7)),
}


def share_of_the_best(card, drafter, model, *others, tokens=2400):
    (curve, device), (make, lengths) = CARDS[card], DRAFTERS[drafter]
    options = {"device": {**device, "unit": 0.008}, **MODELS[model]}
    # Either way, some hundreds of passes.
    tokens = (5 if drafter == "copying" else 1) * tokens // options.get("n_seq", 1)
    return Simulation(curve, *others, make(), **options).run(tokens) / best_fixed(
        curve, make, lengths, tokens, **options
    )
