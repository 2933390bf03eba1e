"""The settings of the router."""

from pathlib import Path

from speculative.internal import Settings, setting


class RouterSettings(Settings):
    """Several models behind one port."""

    models_dir: Path | None = setting(None, "Serve each GGUF file and each subfolder of this folder as a model.")
    models_preset: Path | None = setting(None, "An INI file with a section of settings for each model to serve.")
    models_from: tuple[str, ...] = setting(
        ("auto",),
        "Also serve the models in these stores of Ollama or LM Studio. `auto`: their usual folders; or `none`.",
    )
    models_max: int = setting(4, "The most models that are loaded at once; 0 leaves it to memory.", ge=0)
    models_autoload: bool = setting(True, "Load a model when a request names it.")
    sleep_idle_seconds: float = setting(
        -1.0, "Seconds without requests before a model leaves memory, until the next one; -1 never.", ge=-1
    )
