"""Builds an engine from its settings: plan, load, and if memory runs out, plan smaller."""

import gc
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from speculative.drafters.base import Drafter, Follower, ModelDrafter
from speculative.drafters.materials import Materials, Models, Trained, make_drafters
from speculative.drafters.model_guess import CANDIDATES
from speculative.engine.identity import identity_of
from speculative.engine.model_files import ModelFiles, watch
from speculative.engine.parts import Facts, Parts
from speculative.engine.same_bits import Rounding, try_rounding
from speculative.engine.vision import Vision
from speculative.errors import EvaluationError, LoadError
from speculative.fit.plan import Plan
from speculative.fit.planner import attempts, make_plan
from speculative.fit.report import describe_plan, plan_lines, plan_warnings
from speculative.fit.trained import trained_kind
from speculative.llama.adapters import load_adapters, read_adapters
from speculative.llama.context import Context
from speculative.llama.devices import set_numa, survey
from speculative.llama.header import read_header, read_shape
from speculative.llama.model import Model
from speculative.llama.params import context_params, context_values, model_params, model_values
from speculative.llama.runtime import collected_errors
from speculative.llama.threads import ThreadPools
from speculative.llama.trained import TrainedContext
from speculative.llama.vocabulary import Vocabulary
from speculative.policy.calibration import budget_for
from speculative.policy.selection import make_policy
from speculative.sequence import Sequence
from speculative.settings.engine import EngineSettings
from speculative.settings.sampling_params import recommended_sampling
from speculative.settings.speculation import SpeculationSettings
from speculative.target import Span, Traits

log = logging.getLogger(__name__)

Built = TypeVar("Built")

_OUT_OF_MEMORY = re.compile(r"(failed|unable) to (allocate|reserve)|out ?of ?(device)?memory|bad_alloc", re.IGNORECASE)


class _DraftModelError(LoadError):
    pass


def plan_load(settings: EngineSettings) -> Plan:
    """Reads the models' headers and the devices' free memory, and loads nothing."""
    shape = read_shape(model_path(settings), settings.metadata_overrides)
    if shape.is_head_only:
        raise LoadError(f"{settings.model} is an MTP head, and cannot generate text by itself: give it with -md.")
    draft = read_shape(settings.spec_draft_model) if settings.spec_draft_model else None
    projector = read_header(settings.mmproj) if settings.mmproj else None
    return make_plan(settings, survey(settings.rpc), shape, draft, projector, read_adapters(settings.adapter_files))


def load_engine(settings: EngineSettings, assemble: Callable[[Parts], Built]) -> Built:
    """`assemble` runs passes too, so if it runs out of memory a smaller plan is tried."""
    first = plan_load(settings)
    if settings.numa:
        set_numa(settings.numa)
    for plan in attempts(first):
        for line in plan_lines(plan):
            log.info("%s", line)
        for line in plan_warnings(plan):
            log.warning("%s", line)
        with collected_errors() as errors:
            try:
                return _build(plan, assemble)
            except (LoadError, EvaluationError) as error:
                dispensable = isinstance(error, _DraftModelError) and plan.draft and settings.spec_draft_optional
                if not dispensable and not any(map(_OUT_OF_MEMORY.search, errors)):
                    raise LoadError(str(error)) from None
                # Only the text is kept: the exception's frames hold the model, whose memory the next plan needs.
                cause = str(error)
        gc.collect()
        if dispensable:
            log.warning("Going on without the draft model. %s", cause)
            return load_engine(settings.model_copy(update={"spec_draft_model": None}), assemble)
        log.warning("This plan ran out of memory. %s", cause)
    raise LoadError(f"Out of memory, and no smaller plan is left: lower -c, -np, -ub or -ngl. {cause}")


def model_path(settings: EngineSettings) -> Path:
    if settings.model is None:
        raise LoadError("No model is set: give `model`, or LLAMA_ARG_MODEL.")
    return settings.model


def _build(plan: Plan, assemble: Callable[[Parts], Built]) -> Built:
    settings = plan.settings
    files = ModelFiles(model_path(settings))
    draft_files = ModelFiles(settings.spec_draft_model) if plan.draft and settings.spec_draft_model else None
    model = Model(model_path(settings), model_params(plan, plan.target), plan.kernels)
    if not model.generates_text:
        raise LoadError(f"{model.path.name} ({model.architecture}) cannot generate text by itself.")
    vocabulary, adapters = Vocabulary(model), load_adapters(model, settings.adapter_files)
    sampling = settings.sampling_over(recommended_sampling(vocabulary.metadata))
    vocabulary.check(sampling.logit_bias)
    draft, head = None, model if plan.target.runs_head else None
    if plan.draft and settings.spec_draft_model:
        with _blaming_the_draft_model():
            second = Model(settings.spec_draft_model, model_params(plan, plan.draft), plan.kernels)
        draft, head = (None, second) if plan.draft.runs_head else (second, head)

    check_weights = watch([files, draft_files] if draft_files else [files], settings)

    threads = ThreadPools(*settings.pools(*map(max, plan.threads, plan.draft_threads)))

    with ExitStack() as on_failure:

        def make_context(of: Model, head_of: Context | None) -> Context:
            part = plan.draft if plan.draft and of is not model else plan.target
            context = Context(of, context_params(plan, draft=part), head_of=head_of, threads=threads)
            on_failure.callback(context.close)
            if part.placement.n_gpu_layers:
                context.pick_on_device(CANDIDATES)
            return context

        target = Context(model, context_params(plan), threads=threads, pipelined=plan.pipelined)
        on_failure.callback(target.close)
        trained = _trained(plan, draft, target, threads, on_failure) if draft else None
        models = Models(target, make_context, None if trained else draft, head, trained)
        with _blaming_the_draft_model():
            drafters = make_drafters(Materials(settings, vocabulary, models))
        with_models = [drafter for drafter in drafters if isinstance(drafter, ModelDrafter)]
        _warn_of_cut_drafts(settings, target.traits)
        _warm_up(target, with_models)
        rounding = try_rounding(plan, target, adapters)
        log.info("%s", rounding.line)
        if plan.sizes.device_checkpoints:
            target.keep_brief_states_on_device()
        parts = Parts(
            target,
            vocabulary,
            make_policy(
                settings, target.traits, time.perf_counter, budget_for(sum(plan.target.shape.tensors.values()))
            ),
            drafters,
            sampling=sampling,
            adapters=adapters,
            identity=identity_of(
                plan, files, draft_files, (each.name for each in drafters if isinstance(each, Follower))
            ),
            check_weights=check_weights,
            on_close=vocabulary.let_go,
            description=_describe(plan, drafters, rounding),
            facts=replace(Facts.of(plan), same_bits=not rounding.varies_because, own_attention=rounding.own_attention),
            vision=Vision(plan, model, target.traits.n_ubatch) if plan.projector else None,
        )
        engine = assemble(parts)
        on_failure.pop_all()
    return engine


@contextmanager
def _blaming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise _DraftModelError(str(error)) from None


def _trained(plan: Plan, model: Model, target: Context, threads: ThreadPools, on_failure: ExitStack) -> Trained | None:
    part = plan.draft
    if not part or not (kind := trained_kind(part.shape)):
        return None

    def make_context(outputs: int) -> TrainedContext:
        params = context_params(plan, draft=part)
        params.n_outputs_max_per_seq = max(1, outputs)
        context = TrainedContext(model, params, target, threads)
        on_failure.callback(context.close)
        if outputs and part.placement.n_gpu_layers:
            context.pick_on_device(CANDIDATES)
        return context

    return Trained(kind, model, part.shape, plan.draft_sizes.n_ubatch, make_context)


def _describe(plan: Plan, drafters: list[Drafter], rounding: Rounding) -> dict[str, Any]:
    """The plan, with the very values that llama.cpp was given."""
    description = describe_plan(plan)
    description["model"] |= {**model_values(plan, plan.target), "numa": plan.settings.numa}
    description["cpu_kernels"]["same_bits"] = not rounding.varies_because
    description["plan"].append(rounding.line)
    description["context"] = context_values(plan)
    description["draft_context"] = context_values(plan, draft=plan.draft or plan.target) if plan.model_drafts else None
    description["environment"] = {name: value for name, value in os.environ.items() if name.startswith("GGML_")}
    description["speculation"] = {
        "drafters": [drafter.name for drafter in drafters],
        **plan.settings.model_dump(mode="json", include=set(SpeculationSettings.model_fields)),
    }
    return description


def _warn_of_cut_drafts(settings: EngineSettings, traits: Traits) -> None:
    longest = min(traits.n_outputs, traits.n_batch) - 1
    for name in sorted(settings.model_fields_set & set(SpeculationSettings.model_fields)):
        if name.endswith(("_n_max", "_size_m")) and (asked := getattr(settings, name)) > longest:
            flag = "--" + name.replace("_", "-")
            log.warning("%s is %d, but drafts end at %d tokens: a pass can check no more.", flag, asked, longest)


def _warm_up(target: Context, drafters: list[ModelDrafter]) -> None:
    """A model's first pass pages its weights in, which must not be taken for its price.

    It can also replace a buffer, after which an RPC server dies on any older graph. The second round builds new ones.
    """
    for length in (1, 2) if drafters and target.traits.n_batch > 1 else (1,):
        sequence = Sequence(0, [0] * (length + 1), evaluated=length)
        (rows,) = target.evaluate([Span(0, 0, [0] * length, 1)])
        for drafter in drafters:
            if isinstance(drafter, Follower):
                drafter.follow(sequence, 0, rows.hidden)
            drafter.propose_all({sequence: drafter.n_max})
            drafter.end(sequence)
            if isinstance(drafter, Follower):
                drafter.trim(0, 0)
        target.trim(0, 0)
