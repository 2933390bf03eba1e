"""From the settings and the loaded models to the drafters that have a model."""

import logging
from collections.abc import Callable

from speculative.drafters.base import ModelDrafter
from speculative.drafters.draft_model import DraftModelDrafter, check_vocabulary
from speculative.drafters.model_guess import DraftLimits
from speculative.drafters.mtp import MtpDrafter, check_head
from speculative.drafters.settings import SpeculationSettings
from speculative.errors import LoadError
from speculative.llama.context import Context
from speculative.llama.model import Model
from speculative.llama.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Makes a drafter's context with the target's sizes and no snapshots; as the MTP head of a target, if one is given.
MakeContext = Callable[[Model, Context | None], Context]


def model_drafters(
    settings: SpeculationSettings,
    target: Context,
    make_context: MakeContext,
    *,
    draft: Model | None,
    head: Model | None,
) -> list[ModelDrafter]:
    """`draft` is a small model, and `head` the model whose MTP head was loaded: the target's, or one of its own."""
    if not settings.spec_draft_n_max:
        return []
    limits = DraftLimits(settings.spec_draft_n_max, settings.spec_draft_n_min, settings.spec_draft_p_min)
    drafters: list[ModelDrafter] = []

    if draft:
        check_vocabulary(Vocabulary(target.model), Vocabulary(draft))
        drafters.append(DraftModelDrafter(make_context(draft, None), limits, target.traits.n_vocab))
    elif settings.wants("draft-simple"):
        raise LoadError("--spec-type draft-simple needs a draft model (-md) that is not an MTP assistant.")

    if head:
        check_head(target.model, head)
        try:
            drafters.append(MtpDrafter(make_context(head, target), limits))
        except LoadError as error:
            # Some files have a head for which llama.cpp has no graph.
            if settings.wants("draft-mtp") or head is not target.model:
                raise
            log.warning("Not using the model's MTP head. %s", error)
    elif settings.wants("draft-mtp"):
        raise LoadError(
            f"--spec-type draft-mtp needs an MTP head or an assistant (-md): {target.model.path.name} has no head."
        )
    return drafters
