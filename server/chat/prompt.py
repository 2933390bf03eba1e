"""From a conversation to its prompt."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from server.chat.boundaries import find_boundaries
from server.chat.dialects import GENERIC
from server.chat.markers import unguard
from server.chat.normalise import normalise
from server.chat.probe import probe
from server.chat.settings import ChatSettings
from server.chat.template import TemplateError, load_template
from server.chat.tokenizer import PromptTokenizer
from server.chat.traits import Traits, template_messages
from server.chat.turns import Turn, describe_tools, read_turn
from server.errors import RequestError
from server.request import Conversation
from speculative import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: tuple[int, ...]
    # Token counts, ascending, at which a later prompt is likely to part from this one.
    boundaries: tuple[int, ...] = ()


@dataclass(frozen=True)
class Opening:
    """Where a prompt leaves the reply."""

    traits: Traits
    in_thought: bool = False
    # The prompt has closed an empty thought, or has begun the answer.
    past_thought: bool = False
    thinking_wanted: bool = True
    prefill: str = ""


class Prompter:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, settings: ChatSettings) -> None:
        self._vocabulary = vocabulary
        self._settings = settings
        self.template = load_template(vocabulary, settings)
        self.traits, self._fallback = probe(self.template, template_variables(settings, Conversation(())))
        self.markers = self.traits.dialect.markers | self.traits.thinking.markers | GENERIC.markers
        self._tokenizer = PromptTokenizer(vocabulary, self.template.source, self.markers, settings.tokenizer_cache)

    def prompt(self, conversation: Conversation, scope: str) -> tuple[Prompt, Opening]:
        turns = [read_turn(message, self._tokenizer.guard, self.traits.thinking) for message in conversation.messages]
        turns, begun = _split_prefill(turns, prefill=self._settings.prefill_assistant)
        if not turns and not begun:
            raise RequestError("There is no message to answer.", param="messages")
        variables = template_variables(self._settings, conversation)
        rendered, traits = self._render(conversation, turns, variables)
        offsets = find_boundaries(rendered, turns, traits)
        opening = _opening(rendered, traits, thinking_wanted=variables["enable_thinking"] is not False)
        if begun:
            rendered, opening = _continue(rendered, opening, begun)

        tokens, positions = self._tokenizer.tokenize(rendered, offsets, scope)
        bos = self._vocabulary.bos
        start = [bos] if self._vocabulary.add_bos and bos is not None and tokens[:1] != [bos] else []
        boundaries = sorted({len(start) + position for position in positions if 0 < position < len(tokens)})
        # Sent back as a raw prompt, the text gets that token again.
        text = rendered.removeprefix(self.template.bos) if self._vocabulary.add_bos else rendered
        return Prompt(unguard(text), (*start, *tokens), tuple(boundaries)), opening

    def _render(self, conversation: Conversation, turns: list[Turn], variables: dict[str, Any]) -> tuple[str, Traits]:
        def render(traits: Traits) -> tuple[str, Traits]:
            guard = self._tokenizer.guard
            # Leaving tools out costs the cached prefix, but these dialects have no opening token that could be banned.
            unwanted = conversation.tool_choice == "none" and (traits.dialect is GENERIC or not traits.dialect.inline)
            tools = [] if unwanted else describe_tools(conversation.tools, guard)
            shaped = normalise(turns, tools, traits, keep_reasoning=variables["preserve_thinking"] is not False)
            given = {"messages": template_messages(shaped, traits), "add_generation_prompt": True}
            if tools and traits.lists_tools:
                given["tools"] = tools
            return self.template.render(guard.value(variables) | given), traits

        try:
            return render(self.traits)
        except TemplateError as error:
            # Some templates fail on a schema or a call that their authors did not foresee.
            try:
                result = render(replace(self._fallback, late_system=False, repeats=False, any_start=False))
            except TemplateError:
                raise RequestError(f"The chat template refused the request: {unguard(str(error))}") from None
            logger.warning("The chat template failed on a request, which goes on in the generic dialect.")
            return result


def template_variables(settings: ChatSettings, conversation: Conversation) -> dict[str, Any]:
    """The request's own variables come first, then its reasoning fields, then the settings."""
    variables: dict[str, Any] = {"enable_thinking": True, **_preserving(settings.reasoning_preserve)}
    variables |= _with_synonyms(settings.chat_template_kwargs)
    if settings.reasoning != "auto":
        variables["enable_thinking"] = settings.reasoning == "on"
    effort = conversation.reasoning_effort or settings.reasoning_effort
    if effort == "none":
        variables["enable_thinking"] = False
    elif effort != "default":
        variables |= {"reasoning_effort": effort, "reasoning_strength": effort}
    if conversation.thinking is not None:
        variables["enable_thinking"] = conversation.thinking
    return variables | _with_synonyms(conversation.template_kwargs)


def _preserving(keep: bool) -> dict[str, bool]:
    """Each family of templates has its own name for this."""
    dropping = dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not keep)
    return {"preserve_reasoning": keep, "preserve_thinking": keep, **dropping}


def _with_synonyms(given: Mapping[str, Any]) -> dict[str, Any]:
    keep = given.get("preserve_reasoning")
    return {**(_preserving(keep) if isinstance(keep, bool) else {}), **given}


def _split_prefill(turns: list[Turn], *, prefill: bool) -> tuple[list[Turn], Turn | None]:
    """Harnesses send an empty assistant message last by accident, and one with text for the model to continue."""
    while turns and turns[-1] == Turn("assistant", name=turns[-1].name):
        turns = turns[:-1]
    if prefill and turns and turns[-1].role == "assistant" and not turns[-1].calls:
        return turns[:-1], turns[-1]
    return turns, None


def _opening(rendered: str, traits: Traits, *, thinking_wanted: bool) -> Opening:
    end, thinking = rendered[-200:].rstrip(), traits.thinking
    return Opening(traits, end.endswith(thinking.open), end.endswith(thinking.close), thinking_wanted)


def _continue(rendered: str, opening: Opening, begun: Turn) -> tuple[str, Opening]:
    thinking = opening.traits.thinking
    # A template that sets the tags on lines of their own ends its prompt with a newline.
    newline = "\n" if rendered.endswith("\n") else ""
    in_thought = opening.in_thought or (bool(begun.reasoning) and not opening.past_thought)
    if in_thought:
        rendered += ("" if opening.in_thought else thinking.open + newline) + begun.reasoning
        if not begun.content:
            return rendered, replace(opening, in_thought=True)
        rendered += newline + thinking.close + thinking.resume.text + newline * 2
    opening = replace(opening, in_thought=False, past_thought=True, prefill=unguard(begun.content))
    return rendered + thinking.answer.text + begun.content, opening
