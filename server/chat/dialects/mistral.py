"""Mistral's three forms: Nemo's JSON list, Small 3.2's with an id, and that of Devstral and Ministral 3."""

from server.chat.dialects.dialect import Dialect, Thinking
from server.chat.dialects.json_lists import ID, json_list
from server.chat.syntax.frames import Frame, Varying

MISTRAL_LIST = json_list("mistral-list", "[TOOL_CALLS]")
MISTRAL = Dialect(
    "mistral",
    opener=Frame("[TOOL_CALLS]"),
    after_name=Frame(Varying(rf"(?:\[CALL_ID\]{ID})?\[ARGS\]", "[ARGS]")),
    separator=Frame("[TOOL_CALLS]"),
    opener_is_sure=False,
)
MISTRAL_THINKING = Thinking("[THINK]", "[/THINK]")
