"""What a saved state depends on: it may be loaded only by an engine of the same identity."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from speculative.fit.plan import Plan
from speculative.llama.header import parts_of, read_header
from speculative.llama.params import rope_values

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def fingerprint(path: Path) -> str:
    """From the content, so that a moved file keeps it. Hashing all of a large model would take a minute.

    The samples tell a fine-tune from its base, which have the same size and often the same metadata.
    """
    header = read_header(path)
    digest = hashlib.sha256(repr((sorted(header.metadata.items()), sorted(header.tensors.items()))).encode())
    for part in parts_of(path, header):
        size = part.stat().st_size
        with part.open("rb", buffering=0) as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def identity_of(plan: Plan, model: Path, model_drafters: Iterable[str]) -> dict[str, str]:
    """Sizes that fitting may change between starts are left out: a state loads into any context with room."""
    sizes, names = plan.sizes, ",".join(model_drafters)
    identity = {
        "model": fingerprint(model),
        "flash attention": sizes.flash_attn,
        "KV cache types": f"{sizes.type_k},{sizes.type_v}",
        "separate KV caches": str(sizes.streams),
        "rope": ",".join(map(str, rope_values(plan).values())),
        "model drafters": names,
    }
    if names:
        identity["draft KV cache types"] = f"{plan.draft_sizes.type_k},{plan.draft_sizes.type_v}"
        if plan.settings.spec_draft_model:
            identity["draft model"] = fingerprint(plan.settings.spec_draft_model)
    return identity
