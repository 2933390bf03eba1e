"""The slot manager: who runs, how much, and what is kept."""

from typing import TYPE_CHECKING

from speculative.exports import lazy_exports

if TYPE_CHECKING:
    from server.slots.job import Job, Listener
    from server.slots.manager import SlotManager
    from server.slots.settings import SlotSettings

__all__ = ["Job", "Listener", "SlotManager", "SlotSettings"]
__getattr__ = lazy_exports(
    __name__, {"Job": "job", "Listener": "job", "SlotManager": "manager", "SlotSettings": "settings"}
)
