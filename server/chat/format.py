"""One model's way of writing conversations: the package's entry point."""

import logging
import re
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from server.chat.prompt.images import ImageReader
from server.chat.prompt.opening import Opening
from server.chat.prompt.prompter import Prompt, Prompter
from server.chat.reply.decoder import ReplyDecoder, ReplySetup
from server.chat.reply_setup import ReplySetups
from server.chat.syntax.arguments.base import to_json
from server.chat.syntax.grammars.schema import check_depth
from server.errors import RequestError
from server.request import Conversation, GenerationRequest, is_scope_of
from server.settings.chat import ChatSettings
from speculative import Engine, InputError, Sampler, SamplingParams, Vocabulary, text_only
from speculative.internal import GrammarError, TooLargeError

logger = logging.getLogger(__name__)

_DESCRIBED = re.compile('"description": "[^"]')


@dataclass(frozen=True, kw_only=True)
class Prepared(Prompt):
    setup: ReplySetup

    def decoder(self, sampling: SamplingParams, max_tokens: int | None) -> ReplyDecoder:
        """Each choice needs its own."""
        setup, constraints = self.setup, self.setup.constraints
        if sampling.ignore_eos:
            banned = (*constraints.banned, *constraints.turn_openers)
            setup = replace(setup, constraints=replace(constraints, banned=banned))
        return ReplyDecoder(setup, Sampler(setup.vocabulary, sampling, text_only(self.tokens)), max_tokens)


class ChatFormat:
    """Thread-safe. Its methods can take a while, so call them off the event loop. They raise `RequestError`."""

    def __init__(self, vocabulary: Vocabulary, settings: ChatSettings, engine: Engine | None = None) -> None:
        """It reads images only with an `engine` that has a projector."""
        self._vocabulary = vocabulary
        self._settings = settings
        self._prompter = Prompter(vocabulary, settings, ImageReader(engine, settings.media_path))
        self._setups = ReplySetups(vocabulary, settings, self._prompter.markers)
        traits = self._prompter.traits
        self.template_source = self._prompter.template.source
        self.dialect_name = traits.dialect.name
        # What the template itself can show, under llama-server's names.
        self.capabilities = {
            "supports_string_content": not traits.content_as_parts,
            "supports_typed_content": traits.content_as_parts,
            "supports_system_role": traits.system,
            "supports_tools": traits.lists_tools,
            "supports_tool_calls": traits.writes_calls,
            "supports_parallel_tool_calls": traits.parallel_calls,
            "supports_object_arguments": traits.writes_calls and traits.arguments != "text",
            "supports_preserve_reasoning": traits.reasoning_key is not None,
            "supports_reasoning_effort": bool(traits.switches.efforts),
        }
        self.thinks = traits.thinks
        thoughts = f"thoughts start with {traits.thinking.open}" if traits.thinks else "it has no thoughts"
        logger.info("Chat template: tool calls use the %s dialect, and %s.", self.dialect_name, thoughts)

    def with_defaults(self, settings: ChatSettings) -> "ChatFormat":
        """For settings that differ only in what a request may set. The two share their caches."""
        other = copy(self)
        other._prompter, other._setups = copy(self._prompter), copy(self._setups)
        other._settings = other._prompter.settings = other._setups.settings = settings
        return other

    def render(self, request: GenerationRequest) -> Prompt:
        return self._render(request)[0]

    def prepare(self, request: GenerationRequest) -> Prepared:
        prompt, opening = self._render(request)
        request = replace(request, stop=request.stop or tuple(filter(None, self._settings.reverse_prompt)))
        setup = self._setups.make(request, opening, str(request.scope))
        return Prepared(**vars(prompt), setup=replace(setup, scored=prompt.tokens if request.score_prompt else ()))

    def forget(self, owner: str) -> None:
        """Drop the messages and grammars that it has kept for an owner."""
        self._prompter.forget(partial(is_scope_of, owner))
        self._setups.grammars.compiled.forget(partial(is_scope_of, owner))

    def _render(self, request: GenerationRequest) -> tuple[Prompt, Opening | None]:
        if not isinstance(request.input, Conversation):
            return self._raw_prompt(request.input), None
        for tool in request.input.tools:
            try:
                check_depth(tool.parameters, self._settings.max_schema_depth)
            except GrammarError as error:
                raise RequestError(
                    f"Cannot use the schema of the tool {tool.name!r}: {error}.", param="tools"
                ) from None
        prompt, opening = self._prompter.prompt(request.input, str(request.scope), self._format_instructions(request))
        if not prompt.tokens:
            raise RequestError("The chat template made an empty prompt of these messages.", param="messages")
        return prompt, opening

    def _format_instructions(self, request: GenerationRequest) -> str:
        """A grammar gives the answer its shape, but only the prompt can tell the model what the fields are for."""
        schema = request.output_format and request.output_format.schema
        try:
            check_depth(schema or {}, self._settings.max_schema_depth)
        except GrammarError as error:
            raise RequestError(
                f"Cannot make a grammar from `response_format`: {error}.", param="response_format"
            ) from None
        text = to_json(schema)
        # One that is too large is about to be refused, and is not worth tokenising.
        if len(text) > self._settings.max_grammar_bytes or not _DESCRIBED.search(text):
            return ""
        return f"Write your answer as JSON that follows this schema:\n{text}"

    def _raw_prompt(self, given: str | tuple[int, ...]) -> Prompt:
        """Raw text is the client's own template, so its special tokens count."""
        try:
            if isinstance(given, str):
                prompt = Prompt(given, self._tokenize_raw(given))
            else:
                prompt = Prompt(self._vocabulary.detokenize(given), given)
        except TooLargeError:
            raise
        except InputError as error:
            raise RequestError(str(error), param="prompt") from None
        if not given or not prompt.tokens:
            raise RequestError("The prompt is empty.", param="prompt")
        return prompt

    def _tokenize_raw(self, text: str) -> tuple[int, ...]:
        """A text that spells the BOS token gets no second one."""
        vocabulary = self._vocabulary
        tokens = vocabulary.tokenize(text, add_special=True, parse_special=True)
        doubled = vocabulary.add_bos and tokens[:2] == [vocabulary.bos] * 2
        return tuple(tokens[1:] if doubled else tokens)
