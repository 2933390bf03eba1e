"""Every drafter that `--spec-type` can name. A new one is a file in `drafters/` and a line here.

The lines name their code and do not import it, so that reading the settings loads neither NumPy nor llama.cpp.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Registration:
    # The module whose `make(materials)` gives the drafter, or None if the loaded models have nothing for it.
    module: str
    # The attribute of `SpeculationSettings` that holds its longest draft.
    n_max: str = "spec_lookup_n_max"
    # Whether `auto` includes it.
    automatic: bool = True
    has_model: bool = False
    # If it was trained on the target's layers: a name that takes its files too, as in llama-server.
    family: str | None = None


def _trained(module: str, n_max: str, family: str) -> Registration:
    return Registration(f"speculative.drafters.{module}", n_max, has_model=True, family=family)


# In the order in which the fixed policy asks them, which is llama-server's.
DRAFTERS = {
    "prediction": Registration("speculative.drafters.prediction"),
    "grammar": Registration("speculative.drafters.grammar"),
    "lookup": Registration("speculative.drafters.lookup", "longest_lookup"),
    "ngram-mod": Registration("speculative.drafters.ngram_mod", "spec_ngram_mod_n_max", automatic=False),
    "draft-simple": Registration("speculative.drafters.draft_model", "longest_model_draft", has_model=True),
    "draft-eagle3": _trained("eagle3", "spec_draft_n_max", "draft-eagle3"),
    "draft-mtp": Registration("speculative.drafters.mtp", "spec_draft_n_max", has_model=True),
    "draft-dflash": _trained("dflash", "longest_block", "draft-dflash"),
    "draft-dspark": _trained("dspark", "longest_block", "draft-dflash"),
    "draft-dflash2": _trained("dflash2", "longest_block", "draft-dflash"),
}
# The drafters that read the target's layers, each with its family.
TRAINED = {name: drafter.family for name, drafter in DRAFTERS.items() if drafter.family}
