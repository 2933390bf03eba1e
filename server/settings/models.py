"""Where models come from, and where they are kept."""

from pathlib import Path

from speculative.internal import Settings, setting


class SourceSettings(Settings):
    """Getting models"""

    hf_repo: str | None = setting(
        None, "A model on Hugging Face, as OWNER/REPO[:QUANT]. It is pulled if it is not here.", flags=("-hf", "-hfr")
    )
    hf_file: str | None = setting(None, "A GGUF file in that repository, in place of QUANT.", flags=("-hff",))
    mmproj_auto: bool = setting(
        True, "Get and load the projector of a model from Hugging Face, so that it reads images.", off=("--no-mmproj",)
    )
    spec_draft_hf_repo: str | None = setting(
        None,
        "A draft model on Hugging Face. A repository's MTP head is taken if it has one.",
        flags=("--spec-draft-hf", "-hfd", "-hfrd", "--hf-repo-draft"),
    )
    spec_draft_auto: bool = setting(
        True, "With no draft model given, use a head or a small model where that pays. One is fetched only for -hf."
    )
    hf_token: str | None = setting(
        None, "A Hugging Face token, for private and gated repositories.", flags=("-hft",), env="HF_TOKEN", secret=True
    )
    offline: bool = setting(False, "Use only models that are already on this machine.")
    model_store: Path | None = setting(
        None, "The folder for imported models. Unset, it is forerun/models in the user's cache folder."
    )
