"""Why a model could not be had. Each message is one line, fit to show to a user."""


class ModelError(Exception):
    """A model could not be found, downloaded or imported."""


class HubError(ModelError):
    """The hub did not give a repository's files, so what is on disk is all there is."""


class UnsupportedModelError(ModelError):
    """Safetensors that the importer cannot turn into the same model."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}. Use a GGUF of this model: -hf OWNER/REPO-GGUF for a repository that has one, or -m FILE.gguf."
        )
