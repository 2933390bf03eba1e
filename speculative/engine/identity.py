"""What a saved state depends on. It is stored with the state, to be compared with a later engine's."""

from collections.abc import Iterable

from speculative.engine.model_files import ModelFiles
from speculative.fit.plan import Plan
from speculative.llama.params import rope_values
from speculative.llama.runtime import llama_version


def identity_of(plan: Plan, model: ModelFiles, draft: ModelFiles | None, followers: Iterable[str]) -> dict[str, str]:
    """Sizes that fitting may change between starts are left out: a state loads into any context with room."""
    sizes, names = plan.sizes, ",".join(followers)
    identity = {
        "model": model.file_digest,
        "model tensors": model.tensor_digest,
        "llama.cpp": llama_version(),
        "flash attention": sizes.flash_attn,
        "KV cache types": f"{sizes.type_k},{sizes.type_v}",
        "separate KV caches": str(sizes.streams),
        "rope": ",".join(map(str, rope_values(plan).values())),
        "model drafters": names,
    }
    if overrides := plan.settings.metadata_overrides:
        identity["metadata overrides"] = repr(sorted(overrides.items()))
    if names:
        identity["draft KV cache types"] = f"{plan.follower_sizes.type_k},{plan.follower_sizes.type_v}"
        if draft and not plan.has_small_drafter:
            identity |= {"draft model": draft.file_digest, "draft model tensors": draft.tensor_digest}
    return identity
