"""Between a request and tokens: messages become a prompt, and a reply becomes text, reasoning and tool calls."""

from typing import TYPE_CHECKING

from speculative.exports import lazy_exports

if TYPE_CHECKING:
    from server.chat.decoder import ReplyDecoder
    from server.chat.format import ChatFormat, Prepared
    from server.chat.prompt import Prompt
    from server.chat.settings import ChatSettings

__all__ = ["ChatFormat", "ChatSettings", "Prepared", "Prompt", "ReplyDecoder"]
__getattr__ = lazy_exports(
    __name__,
    {
        "ChatFormat": "format",
        "ChatSettings": "settings",
        "Prepared": "format",
        "Prompt": "prompt",
        "ReplyDecoder": "decoder",
    },
)
