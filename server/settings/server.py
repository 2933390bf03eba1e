"""The server's settings and the library's, as one object."""

from server.settings.cache import CacheSettings
from server.settings.chat import ChatSettings
from server.settings.http import HttpSettings
from server.settings.models import SourceSettings
from server.settings.router import RouterSettings
from server.settings.slots import SlotSettings
from speculative import EmbedderSettings
from speculative.internal import SamplingSettings


class ServerSettings(
    RouterSettings, CacheSettings, SlotSettings, ChatSettings, HttpSettings, EmbedderSettings, SourceSettings
):
    """An argument beats its env var."""


# Defaults for what a request may set, and names. Presets that differ only in these share one loaded model.
PER_REQUEST = frozenset(
    (
        *SamplingSettings.model_fields,
        *(name for name in ChatSettings.model_fields if name.startswith("reasoning")),
        *("chat_template_kwargs", "system_prompt", "reverse_prompt", "prefill_assistant", "n_predict", "alias", "tags"),
    )
)
