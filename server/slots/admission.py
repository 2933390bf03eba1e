"""Whether a request starts now, and from which cached state. Pure functions over the engine's ledger of cells."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from server.cache.index import worth_copying
from speculative.internal import Ledger

# Cells that a request is expected to grow by, when deciding whether another fits beside it.
GROWTH = 256


class Tier(StrEnum):
    NONE = "none"
    # An idle slot that the request can take over.
    SLOT = "slot"
    # A slot that must be copied: it is busy, or the request has asked for another.
    FORK = "fork"
    RAM = "ram"
    DISK = "disk"


@dataclass(frozen=True)
class Offer:
    """One way to start a request. The default reads the whole prompt."""

    tier: Tier = Tier.NONE
    # The tokens that need not be evaluated, and those in the whole state that they come from.
    reach: int = 0
    length: int = 0
    # The id of the slot that holds the state, if one does.
    holder: int | None = None


AnyOffer = TypeVar("AnyOffer", bound=Offer)


def choose(offers: Iterable[AnyOffer], tokens: int, ledger: Ledger, running: Collection[int]) -> AnyOffer | None:
    """The best of the offers for which there is room now, or None: a request never waits for a better one.

    They come cheapest first, and a costlier one must gain enough to pay for its copy. `tokens` is the prompt's length.
    Idle slots do not count, since they give way.
    """
    spare, longest = spare_cells(ledger, running), ledger.room_to_restore(running)
    best = None
    for offer in offers:
        fits = _brought_in(offer, ledger) <= longest and tokens - _shared(offer, ledger, running) <= spare
        if fits and (best is None or _beats(offer, best)):
            best = offer
    return best


def spare_cells(ledger: Ledger, running: Collection[int]) -> float:
    """What one more request may take. Alone, any starts: if it is too long, it is refused and does not wait."""
    traits = ledger.traits
    if not running or not traits.pools_cells:
        return float("inf")
    growth = min(GROWTH, traits.n_ctx // 32)
    return traits.n_ctx - ledger.promised(running) - growth * (len(running) + 1)


def _brought_in(offer: Offer, ledger: Ledger) -> int:
    if offer.holder is None:
        return offer.length
    # A request can take over an idle slot as it stands.
    return ledger.fork_needs(offer.holder) if offer.tier is Tier.FORK else 0


def _shared(offer: Offer, ledger: Ledger, running: Collection[int]) -> int:
    return 0 if offer.holder is None else min(offer.reach, ledger.shared_with(offer.holder, running))


def _beats(offer: Offer, best: Offer) -> bool:
    gain = offer.reach - best.reach
    return gain > 0 if offer.tier is Tier.SLOT else worth_copying(gain, offer.length)
