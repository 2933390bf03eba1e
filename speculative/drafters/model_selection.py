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
    settings: SpeculationSettings, target: Context, draft: Model | None, make_context: MakeContext
) -> list[ModelDrafter]:
    """Both models must have been loaded with their MTP heads, unless `draft-mtp` is not wanted."""
    if not settings.spec_draft_n_max:
        return []
    limits = DraftLimits(settings.spec_draft_n_max, settings.spec_draft_n_min, settings.spec_draft_p_min)
    simple, mtp = settings.wants("draft-simple"), settings.wants("draft-mtp")
    draft_is_head = draft is not None and (draft.is_assistant or (mtp is True and not target.model.has_mtp_head))
    drafters: list[ModelDrafter] = []

    if draft and not draft_is_head and simple is not False:
        check_vocabulary(Vocabulary(target.model), Vocabulary(draft))
        drafters.append(DraftModelDrafter(make_context(draft, None), limits, target.traits.n_vocab))
    elif simple:
        raise LoadError("--spec-type draft-simple needs a draft model (-md) that is not an MTP assistant.")

    head = draft if draft and draft_is_head else target.model
    if head.has_mtp_head and mtp is not False:
        check_head(target.model, head)
        try:
            drafters.append(MtpDrafter(make_context(head, target), limits))
        except LoadError as error:
            # Some files announce a head for which llama.cpp has no graph.
            if mtp or draft_is_head:
                raise
            log.warning("Not using the model's MTP head. %s", error)
    elif mtp:
        raise LoadError(f"--spec-type draft-mtp needs an MTP head or an assistant (-md): {head.path.name} is neither.")
    return drafters
