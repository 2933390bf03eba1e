"""Settings for prompts and replies."""

from pathlib import Path
from typing import Any, Literal

from pydantic import DirectoryPath

from speculative.internal import Settings, setting


class ChatSettings(Settings):
    """Chat templates, reasoning, tool calls and grammars."""

    chat_template: str | None = setting(None, "Jinja source, or `chatml`, to use in place of the model's template.")
    chat_template_file: Path | None = setting(None, "A Jinja file to use in place of the model's template.")
    chat_template_kwargs: dict[str, Any] = setting({}, "Variables for the template, as a JSON object.")
    system_prompt: str = setting("", "The system text of a conversation that begins with none.", flags=("-sys",))
    reverse_prompt: tuple[str, ...] = setting(
        (), "A stop string for requests that have none, one for each flag.", flags=("-r",), verbatim=True
    )
    prefill_assistant: bool = setting(True, "Continue a trailing assistant message, rather than answer after it.")
    skip_chat_parsing: bool = setting(False, "Return reasoning and tool calls as the plain text that the model wrote.")
    tokenizer_cache: int = setting(2**23, "Characters of messages whose tokens are kept for later requests.", ge=0)
    media_path: DirectoryPath | None = setting(None, "A folder whose images a request may name, as file://NAME.")
    special: bool = setting(False, "Spell out control tokens in replies.", flags=("-sp",))

    reasoning: Literal["on", "off", "auto"] = setting(
        "auto", "Whether a model that can think does so. `auto` is on, except on Messages.", flags=("-rea",)
    )
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = setting(
        "auto",
        "Where thoughts go: `reasoning_content` (auto, deepseek), `content` (none), or both (deepseek-legacy).",
        env="LLAMA_ARG_THINK",
    )
    reasoning_effort: str = setting("default", "The effort level given to the template, such as low or high.")
    reasoning_budget: int = setting(
        -1, "The most tokens of reasoning in a reply; -1 is unlimited.", env="LLAMA_ARG_THINK_BUDGET", ge=-1
    )
    reasoning_budget_message: str | None = setting(
        None,
        "Text that ends reasoning when its budget runs out. Unset, a sentence says that the answer comes now.",
        env="LLAMA_ARG_THINK_BUDGET_MESSAGE",
    )
    reasoning_preserve: bool = setting(True, "Ask the template to keep the reasoning of earlier turns.")

    tool_dialect: str = setting("auto", "How the model writes tool calls, such as hermes. `auto` asks its template.")
    stream_tool_arguments: bool = setting(
        False, "Stream a call's arguments as they form. Some harnesses then run a call that was cut off."
    )

    spm_infill: bool = setting(False, "Put the suffix before the prefix in an infill prompt, as some models expect.")

    max_schema_depth: int = setting(64, "The deepest nesting of objects and arrays in a JSON schema.", ge=1, le=100)
    max_grammar_bytes: int = setting(2**20, "The largest grammar or schema, or all tools' schemas together.", ge=1)
    max_grammar_seconds: float = setting(10.0, "The longest that a request's grammar may take to compile.", gt=0)
    max_check_seconds: float = setting(2.0, "The CPU time that checking a reply against its schema may take.", gt=0)
