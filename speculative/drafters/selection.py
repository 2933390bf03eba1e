"""From the settings to the drafters that need no model."""

import logging
from typing import TYPE_CHECKING

from speculative.drafters.base import Drafter
from speculative.drafters.grammar import GrammarDrafter
from speculative.drafters.lookup import Lookup
from speculative.drafters.ngram_mod import NgramMod
from speculative.drafters.prediction import PredictionDrafter
from speculative.drafters.settings import SpeculationSettings
from speculative.drafters.text.spelling import Spelling

if TYPE_CHECKING:
    from speculative.llama.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def text_drafters(settings: SpeculationSettings, vocabulary: "Vocabulary") -> list[Drafter]:
    """The wanted text drafters, in the order in which the fixed policy asks them."""
    drafters: list[Drafter] = []
    spelling = Spelling(vocabulary)
    if settings.wants("prediction"):
        drafters.append(PredictionDrafter(spelling, settings.spec_lookup_n_max, settings.least_text_chance))
    if settings.wants("grammar"):
        drafters.append(GrammarDrafter(settings.spec_lookup_n_max))
    if settings.wants("lookup"):
        limits = settings.lookup_limits
        if settings.lookup_aliases:
            log.info(
                "%s is served by lookup: matches of %d tokens or more, drafts of up to %d",
                ", ".join(settings.lookup_aliases),
                limits.shortest_match,
                limits.longest_draft,
            )
        drafters.append(Lookup(spelling, limits, settings.spec_lookup_ram << 20))
    if settings.wants("ngram-mod"):
        drafters.append(
            NgramMod(settings.spec_ngram_mod_n_match, settings.spec_ngram_mod_n_min, settings.spec_ngram_mod_n_max)
        )
    return drafters
