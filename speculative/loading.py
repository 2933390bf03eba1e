"""Builds an engine from its settings."""

import time

from speculative.drafters.model_selection import model_drafters
from speculative.drafters.selection import text_drafters
from speculative.engine import Engine
from speculative.errors import LoadError
from speculative.llama.context import Context
from speculative.llama.model import Model
from speculative.llama.params import context_params, model_params
from speculative.llama.vocabulary import Vocabulary
from speculative.policy.selection import make_policy
from speculative.sampling_params import recommended_sampling
from speculative.settings import EngineSettings
from speculative.target import Span


def load_engine(settings: EngineSettings) -> Engine:
    if settings.model is None:
        raise LoadError("No model is set: give `model`, or LLAMA_ARG_MODEL.")
    model = Model(settings.model, model_params(settings))
    if model.is_assistant or not model.generates_text:
        raise LoadError(f"{model.path.name} ({model.architecture}) cannot generate text by itself.")
    vocabulary = Vocabulary(model)
    n_ctx = settings.ctx_size or model.n_ctx_train
    target = Context(model, context_params(settings, n_ctx))

    def make_context(of: Model, head_of: Context | None) -> Context:
        return Context(of, context_params(settings, n_ctx, draft=True), head_of=head_of)

    draft = Model(settings.spec_draft_model, model_params(settings)) if settings.spec_draft_model else None
    drafters = [*text_drafters(settings, vocabulary), *model_drafters(settings, target, draft, make_context)]
    _warm_up(target)
    return Engine(
        target,
        vocabulary,
        make_policy(settings, target.traits, time.perf_counter),
        drafters,
        sampling=recommended_sampling(vocabulary.metadata),
        identity={"model": model.path.name, "drafters": ",".join(drafter.name for drafter in drafters)},
    )


def _warm_up(target: Context) -> None:
    """The first pass pages the weights in, which must not be taken for its price."""
    target.evaluate([Span(0, 0, [0], 1)])
    target.trim(0, 0)
