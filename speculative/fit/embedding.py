"""The passes of a context that embeds or ranks texts, and the sizes that it needs for them."""

from dataclasses import dataclass, replace

from speculative.fit.choices import trained_context
from speculative.fit.machine import Machine
from speculative.fit.plan import Plan, asked_plan
from speculative.fit.shape import Shape
from speculative.settings.embedding import Pooling
from speculative.settings.engine import EngineSettings

# Unless -c asks for more. The memory of a pass grows with the square of its rows.
_LONGEST_DEFAULT = 8192
_MOST_TEXTS = 64
# Of the architectures that embed, those in which a row is known to see only the rows before it.
_DECODERS = frozenset(("llama", "qwen2", "qwen3", "qwen3vl"))


@dataclass(frozen=True)
class PassSizes:
    # Tokens in one text, and in the micro-batch that must hold it unless it can be read in pieces.
    longest: int
    micro_batch: int
    # What the texts that share a pass may come to.
    rows: int
    texts: int
    in_pieces: bool


def pass_sizes(settings: EngineSettings, shape: Shape, pooling: Pooling, *, writes: bool) -> PassSizes:
    """`writes` says that the model also has an engine."""
    # A table of positions cannot be stretched.
    trained = shape.n_ctx_train if "position_embd.weight" in shape.tensors else trained_context(settings, shape)
    # Beside an engine, -c is the engine's, and so is most of the memory.
    wanted = min(settings.ctx_size or _LONGEST_DEFAULT, _LONGEST_DEFAULT) if writes else settings.ctx_size
    longest = min(trained or _LONGEST_DEFAULT, wanted or _LONGEST_DEFAULT)
    rows = min(settings.ubatch_size, longest)
    # The last row has seen all the others, so a decoder may read its text in pieces. A mean over pieces is wrong.
    in_pieces = pooling in ("last", "rank") and (writes or shape.architecture in _DECODERS)
    if writes and not in_pieces:
        longest = rows
    # Each sequence of a recurrent model has a large state.
    texts = 1 if shape.state_bytes else min(_MOST_TEXTS, rows)
    return PassSizes(longest, rows if in_pieces else longest, rows, texts, in_pieces)


def asked_embedder_plan(
    settings: EngineSettings, machine: Machine, shape: Shape, pooling: Pooling, sizes: PassSizes
) -> Plan:
    """As `asked_plan`, with this context in place of an engine's, and nothing that drafts."""
    own = {"ctx_size": sizes.longest, "batch_size": sizes.longest, "ubatch_size": sizes.micro_batch}
    own |= {"parallel": sizes.texts, "kv_unified": True, "n_rs_seq": 0, "spec_draft_n_max": 0}
    plan = asked_plan(settings.model_copy(update={**own, "spec_draft_model": None}), machine, shape)
    # llama.cpp computes a decoder's logits for every row, unless the rows are pooled.
    outputs = sizes.micro_batch if pooling == "none" and shape.keeps_memory else 0
    return replace(plan, sizes=replace(plan.sizes, n_outputs=outputs))
