"""Every setting of the server. Each package declares its own."""

from server.api.settings import ApiSettings
from server.cache.settings import CacheSettings
from server.chat.settings import ChatSettings
from server.models.settings import SourceSettings
from server.slots.settings import SlotSettings
from speculative.settings import EngineSettings


class ServerSettings(CacheSettings, SlotSettings, ChatSettings, ApiSettings, EngineSettings, SourceSettings):
    """An argument beats its env var."""
