"""Exact speculative decoding for GGUF models. The names in `__all__` are the whole public interface."""

from typing import TYPE_CHECKING

from speculative.exports import lazy_exports

if TYPE_CHECKING:
    from speculative.decoder import Decoder, Scorer
    from speculative.engine import Engine
    from speculative.errors import InputError, LoadError, SpeculativeError
    from speculative.generation import Piece, generate
    from speculative.llama.vocabulary import Vocabulary
    from speculative.sampling import Sampler, SamplingDecoder
    from speculative.sampling_params import SamplingParams
    from speculative.sequence import Checkpoint, DraftHints, Sequence, Snapshot
    from speculative.settings import EngineSettings
    from speculative.work import Outcome, Work

__all__ = [
    "Checkpoint",
    "Decoder",
    "DraftHints",
    "Engine",
    "EngineSettings",
    "InputError",
    "LoadError",
    "Outcome",
    "Piece",
    "Sampler",
    "SamplingDecoder",
    "SamplingParams",
    "Scorer",
    "Sequence",
    "Snapshot",
    "SpeculativeError",
    "Vocabulary",
    "Work",
    "generate",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Checkpoint": "sequence",
        "Decoder": "decoder",
        "DraftHints": "sequence",
        "Engine": "engine",
        "EngineSettings": "settings",
        "InputError": "errors",
        "LoadError": "errors",
        "Outcome": "work",
        "Piece": "generation",
        "Sampler": "sampling",
        "SamplingDecoder": "sampling",
        "SamplingParams": "sampling_params",
        "Scorer": "decoder",
        "Sequence": "sequence",
        "Snapshot": "sequence",
        "SpeculativeError": "errors",
        "Vocabulary": "llama.vocabulary",
        "Work": "work",
        "generate": "generation",
    },
)
