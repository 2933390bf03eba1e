"""The families that write a JSON list of calls after a tag, and differ only in the tags and the keys."""

from dataclasses import replace

from server.chat.dialects.dialect import JSON_ARGUMENTS, JSON_NAME, NOTHING, Dialect, Thinking
from server.chat.syntax.frames import Frame, Varying

# A model's own ids are not unique across a conversation, so they are read and dropped.
ID = "[a-zA-Z0-9_-]{1,64}"


def json_list(name: str, tag: str, closing_tag: str = "") -> Dialect:
    return Dialect(
        name,
        opener=Frame(tag, "["),
        before_name=Frame("{") + JSON_NAME,
        after_name=JSON_ARGUMENTS,
        gap=" ",
        close=Frame(Varying(rf'(?:, ?"id": ?"{ID}")?\}}', "}")),
        separator=Frame(Varying(",", ", ")),
        end=Frame("]") + (Frame(closing_tag) if closing_tag else NOTHING),
    )


NEMOTRON = json_list("nemotron-v2", "<TOOLCALL>", "</TOOLCALL>")
GRANITE = json_list("granite-3", "<|tool_call|>")
FIREFUNCTION = json_list("firefunction", "functools")
APRIEL = json_list("apriel", "<tool_calls>", "</tool_calls>")
APRIEL_THINKING = Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", wrappers=("[END FINAL RESPONSE]",))
APERTUS = replace(
    json_list("apertus", "<|tools_prefix|>", "<|tools_suffix|>"),
    before_name=Frame("{", '"'),
    after_name=Frame('"', ":"),
)
APERTUS_THINKING = Thinking("<|inner_prefix|>", "<|inner_suffix|>")
COHERE = replace(
    json_list("cohere", "<|START_ACTION|>", "<|END_ACTION|>"),
    before_name=Frame("{", '"tool_call_id"', ":", Varying(f'"{ID}"', ' "0"'), ",", ' "tool_name"', ":", ' "'),
    after_name=Frame('"', ",", ' "parameters"', ":"),
)
COHERE_THINKING = Thinking(
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    wrappers=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
)
