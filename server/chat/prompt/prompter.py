"""From a conversation to its prompt."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from server.chat.dialects import BY_NAME, GENERIC, Dialect
from server.chat.prompt.as_written import with_calls_as_written
from server.chat.prompt.boundaries import find_boundaries
from server.chat.prompt.images import ImageReader, tokenize_with_images, without_marks
from server.chat.prompt.normalise import normalise
from server.chat.prompt.opening import Opening, continue_with, find_opening
from server.chat.prompt.probe import probe, render_tool
from server.chat.prompt.switches import Switches
from server.chat.prompt.template import TemplateError, load_template
from server.chat.prompt.tokenizer import PromptTokenizer
from server.chat.prompt.tool_listing import ToolLister, as_given
from server.chat.prompt.traits import TemplateTraits, template_messages
from server.chat.prompt.turns import Turn, read_turn
from server.chat.prompt.variables import template_variables
from server.chat.syntax.markers import unguard
from server.errors import RequestError
from server.request import Conversation, Message, MessageStart
from server.settings.chat import ChatSettings
from speculative import Image, LoadError, Vocabulary

logger = logging.getLogger(__name__)

# A ban alone only makes a model write its call in other tags.
_NO_CALLS = Turn("system", "Tools are not available for this reply. Answer in plain text, without calling any.")


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: tuple[int, ...]
    # Token counts, ascending, at which a later prompt is likely to part from this one.
    boundaries: tuple[int, ...] = ()
    # Of those messages that could be found in it.
    messages: tuple[MessageStart, ...] = ()
    images: tuple[Image, ...] = ()


class Prompter:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, settings: ChatSettings, images: ImageReader) -> None:
        self._images = images
        self._vocabulary = vocabulary
        self.settings = settings
        self.template = load_template(vocabulary, settings)
        try:
            variables = template_variables(settings, Conversation(()), Switches())
            self.traits, self._fallback = probe(self.template, variables, _named_dialect(settings))
            variables = template_variables(settings, Conversation(()), self.traits.switches)
        except RequestError as error:
            raise LoadError(f"--chat-template-kwargs: {error}") from None
        self._tools = ToolLister(partial(render_tool, self.template, variables, self.traits), self.template.texts)
        thoughts = (thinking.markers for thinking in (self.traits.thinking, *self.traits.other_thinking))
        self.markers = self.traits.dialect.markers.union(GENERIC.markers, *thoughts)
        self._tokenizer = PromptTokenizer(vocabulary, self.template.source, self.markers, settings.tokenizer_cache)
        self._guard = self._tokenizer.guard()
        # A model rehearses a call with the call's own tokens. Spelt otherwise, its thought would be read again.
        self._thought_guard = self._tokenizer.guard(self.traits.dialect.markers - self.traits.thinking.markers)

    def prompt(self, conversation: Conversation, scope: str, instructions: str = "") -> tuple[Prompt, Opening]:
        """`instructions` follow the conversation's own system text."""
        guard, switches = self._guard, self.traits.switches
        prefill = bool(conversation.prefill or self.settings.prefill_assistant)
        shown, images = self._images.read(conversation.messages, scope)
        messages, begun = _split_prefill(shown, prefill=prefill)
        if not messages and not begun:
            raise RequestError("There is no message to answer.", param="messages")
        turns = [read_turn(message, guard, self._thought_guard, self.traits.thinking) for message in messages]
        variables = template_variables(self.settings, conversation, switches)
        thinking_wanted = variables["enable_thinking"]
        leading = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        default = "" if leading else self.settings.system_prompt
        added = (guard.text(default), guard.text(instructions), "" if thinking_wanted else switches.off_command)
        turns[leading:leading] = [Turn("system", text) for text in added if text]
        # A message that is continued begins as the model's turn does.
        rendered, traits = self._render(
            replace(conversation, generation_prompt=True) if begun else conversation, turns, variables, scope
        )
        rendered = with_calls_as_written(rendered, turns, traits.dialect)
        offsets = find_boundaries(rendered, turns, traits)
        opening = find_opening(rendered, traits, thinking_wanted=thinking_wanted)
        if begun:
            rendered, opening = continue_with(rendered, opening, begun, guard, conversation.prefill == "content")

        tokenize = partial(self._tokenizer.tokenize, scope=scope)
        tokens, positions = tokenize_with_images(rendered, list(offsets), images, tokenize)
        bos = self._vocabulary.bos
        start = [bos] if self._vocabulary.add_bos and bos is not None and tokens[:1] != [bos] else []
        boundaries = sorted({len(start) + position for position in positions if 0 < position < len(tokens)})
        numbers = (index + 1 - (len(turns) - len(messages)) for index in offsets.values())
        starts = tuple(
            MessageStart(len(start) + position, number, messages[number - 1].role)
            for position, number in zip(positions, numbers, strict=True)
            if number <= len(messages)
        )
        # Sent back as a raw prompt, the text gets that token again.
        text = rendered.removeprefix(self.template.bos) if self._vocabulary.add_bos else rendered
        prompt = Prompt(without_marks(unguard(text)), (*start, *tokens), tuple(boundaries), starts, (*images.values(),))
        return prompt, opening

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        self._tokenizer.forget(unwanted)

    def _render(
        self, conversation: Conversation, turns: list[Turn], variables: dict[str, Any], scope: str
    ) -> tuple[str, TemplateTraits]:
        no_calls = conversation.tool_choice == "none"

        def render(traits: TemplateTraits) -> tuple[str, TemplateTraits]:
            guard = self._guard
            # Leaving tools out costs the cached prefix, but these dialects have no opening token that could be banned.
            unwanted = no_calls and (traits.dialect is GENERIC or not traits.dialect.inline)
            listed = partial(self._tools.fitted, scope=scope) if traits.lists_tools else as_given
            tools = [] if unwanted else [guard.value(listed(tool)) for tool in conversation.tools]
            note = [_NO_CALLS] if no_calls and tools and conversation.generation_prompt else []
            shaped = normalise(
                [*turns, *note], tools, traits, keep_reasoning=variables["preserve_thinking"] is not False
            )
            given = {
                "messages": template_messages(shaped, traits),
                "add_generation_prompt": conversation.generation_prompt,
            }
            if tools and traits.lists_tools:
                given["tools"] = tools
            return self.template.render(guard.value(variables) | given), traits

        try:
            return render(self.traits)
        except TemplateError as error:
            # Some templates fail on a call that their authors did not foresee.
            try:
                result = render(replace(self._fallback, late_system=False, repeats=False, any_start=False))
            except TemplateError:
                cause = without_marks(unguard(str(error)))
                raise RequestError(f"The chat template refused the request: {cause}") from None
            logger.warning("The chat template failed on a request, which goes on in the generic dialect.")
            return result


def _named_dialect(settings: ChatSettings) -> Dialect | None:
    if settings.tool_dialect not in ("auto", *BY_NAME):
        raise LoadError(
            f"--tool-dialect is {settings.tool_dialect!r}, but must be auto or one of {', '.join(BY_NAME)}."
        )
    return BY_NAME.get(settings.tool_dialect)


def _split_prefill(messages: Sequence[Message], *, prefill: bool) -> tuple[Sequence[Message], Message | None]:
    """Harnesses send an empty assistant message last by accident, and one with text for the model to continue."""
    while messages and messages[-1] == Message("assistant", name=messages[-1].name):
        messages = messages[:-1]
    if prefill and messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        return messages[:-1], messages[-1]
    return messages, None
