"""What an embedder is made of: its pooling, its plan and its context."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from speculative.adapters import adapter_set
from speculative.engine.loading import model_path, plan_load
from speculative.engine.model_files import ModelFiles, watch
from speculative.engine.parts import Facts
from speculative.errors import LoadError
from speculative.fit.embedding import PassSizes, asked_embedder_plan, pass_sizes
from speculative.fit.plan import Plan
from speculative.fit.planner import fitted
from speculative.fit.report import embedder_lines, plan_warnings
from speculative.fit.shape import Shape
from speculative.llama.adapters import load_adapters, read_adapters
from speculative.llama.devices import survey
from speculative.llama.embedding import POOLINGS, EmbeddingContext
from speculative.llama.header import read_header, read_shape
from speculative.llama.model import Model
from speculative.llama.params import context_params, model_params
from speculative.llama.segments import SegmentRows
from speculative.llama.vocabulary import Vocabulary
from speculative.settings.embedding import EmbedderSettings, Pooling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbedderPlan:
    plan: Plan
    pooling: Pooling
    sizes: PassSizes

    @property
    def lines(self) -> list[str]:
        return [self.summary, *embedder_lines(self.plan)]

    @property
    def summary(self) -> str:
        return f"Pooling: {self.pooling}, of up to {self.sizes.longest} tokens a text"


@dataclass(frozen=True)
class EmbedderParts:
    context: EmbeddingContext
    vocabulary: Vocabulary
    pooling: Pooling
    sizes: PassSizes
    description: Mapping[str, Any]
    facts: Facts
    check_weights: Callable[[], None] = lambda: None
    on_close: Callable[[], None] = lambda: None


def own_pooling(settings: EmbedderSettings) -> Pooling | None:
    """What the file is made for. None for a model that writes."""
    header = read_header(model_path(settings))
    prefix = header.metadata.get("general.architecture")
    named = header.metadata.get(f"{prefix}.pooling_type")
    if isinstance(named, int) and 0 < named < len(POOLINGS):
        return POOLINGS[named]
    if header.metadata.get(f"{prefix}.attention.causal", True) or "output.weight" in header.tensors:
        return None
    return "rank" if _has_head(header.tensors) else "none"


def only_embeds(settings: EmbedderSettings) -> bool:
    return settings.reranking or settings.pooling == "rank" or own_pooling(settings) is not None


def plan_serving(settings: EmbedderSettings) -> Plan:
    """The plan of whichever these settings call for: an engine, or an embedder alone."""
    return plan_embedder(settings).plan if only_embeds(settings) else plan_load(settings)


def plan_embedder(settings: EmbedderSettings, *, writes: bool = False) -> EmbedderPlan:
    """As `plan_load`, it loads nothing. `writes` says that an engine has the model too."""
    path = model_path(settings)
    shape = read_shape(path, settings.metadata_overrides)
    pooling = "rank" if settings.reranking else settings.pooling or own_pooling(settings) or "none"
    if pooling == "rank":
        _check_head(path.name, shape)
    sizes = pass_sizes(settings, shape, pooling, writes=writes)
    asked = asked_embedder_plan(settings, survey(settings.rpc), shape, pooling, sizes)
    return EmbedderPlan(fitted(replace(asked, adapters=read_adapters(settings.adapter_files))), pooling, sizes)


def load_parts(settings: EmbedderSettings, loaded: Vocabulary | None) -> EmbedderParts:
    """`loaded` is that of an engine which has the weights, and whose plan has counted this context."""
    planned = plan_embedder(settings, writes=loaded is not None)
    for line in [planned.summary] if loaded else planned.lines:
        log.info("%s", line)
    if loaded:
        return _assemble(planned, loaded)
    plan, files = planned.plan, ModelFiles(model_path(settings))
    for line in plan_warnings(plan):
        log.warning("%s", line)
    vocabulary = Vocabulary(Model(files.path, model_params(plan, plan.target), plan.kernels))
    return replace(_assemble(planned, vocabulary), check_weights=watch([files], settings), on_close=vocabulary.let_go)


def _has_head(tensors: Mapping[str, int]) -> bool:
    return any(name.startswith("cls.") for name in tensors)


def _check_head(name: str, shape: Shape) -> None:
    if not _has_head(shape.tensors):
        raise LoadError(f"{name} cannot rerank: it has no head that gives a score.")
    if shape.architecture == "bert" and "cls.weight" not in shape.tensors:
        raise LoadError(
            f"{name} cannot rerank: it was converted without its pooler, so its scores would mean nothing. "
            "Import the original model with `forerun pull OWNER/REPO`."
        )


def _assemble(planned: EmbedderPlan, vocabulary: Vocabulary) -> EmbedderParts:
    plan, pooling, sizes = planned.plan, planned.pooling, planned.sizes
    model, shape = vocabulary.model, plan.target.shape
    # RoBERTa and its kin have the table too, and were trained with one type for both texts.
    typed = pooling == "rank" and "token_types.weight" in shape.tensors and vocabulary.is_wordpiece
    segments = SegmentRows(model.path, shape.n_vocab, shape.n_embd) if typed else None
    adapters = adapter_set(load_adapters(model, plan.settings.adapter_files))
    context = EmbeddingContext(model, context_params(plan), pooling, segments, adapters)
    description = {"pooling": pooling, "width": context.width, "cpu_kernels": model.kernels.name, **vars(sizes)}
    return EmbedderParts(context, vocabulary, pooling, sizes, description, Facts.of(plan))
