"""Settles how a request's reply is read and constrained."""

import json
import re
from dataclasses import replace

from server.chat.dialects import GENERIC, Dialect, Thinking
from server.chat.prompt.opening import Opening
from server.chat.reply.decoder import Promises, ReplySetup
from server.chat.reply.grammar import ReplyRules
from server.chat.reply.grammar_cache import Grammars
from server.chat.reply.splitter import ReplyShape
from server.chat.reply.steering import Constraints
from server.chat.syntax.markers import any_of
from server.errors import RequestError
from server.request import Conversation, GenerationRequest, Tool
from server.settings.chat import ChatSettings
from speculative import Vocabulary
from speculative.internal import tokenize_continuation

_EXAMPLE_CALLS = [("name", {"a": "b", "c": 1})] * 2
_MAX_NAME_LENGTH = 256
# A model whose thought is closed in mid-sentence finishes that sentence in its answer.
_OUT_OF_TIME = "\n\nTime is up, so I will give the answer now.\n"


class ReplySetups:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, settings: ChatSettings, markers: frozenset[str]) -> None:
        self._vocabulary = vocabulary
        self.settings = settings
        self._control = frozenset(filter(vocabulary.is_control, vocabulary.special_tokens.values()))
        marking = {
            token
            for spelling, token in vocabulary.special_tokens.items()
            if any(spelling in marker for marker in markers)
        }
        self._hidden = self._control - marking
        self._special = re.compile(any_of(vocabulary.special_tokens))
        self.grammars = Grammars(vocabulary, self._hidden, settings)

    def make(self, request: GenerationRequest, opening: Opening | None, scope: str) -> ReplySetup:
        """There is no opening for a raw prompt."""
        hidden = frozenset() if self.settings.special else self._hidden
        in_stops = {token for stop in request.stop for token in self._tokens_in(stop)}
        if opening and isinstance(request.input, Conversation):
            shape, constraints = self._for_chat(request, request.input, opening, scope)
            # Where a stop string or --special has a use for such a token, it is not silent.
            openers = hidden & {token for start in opening.traits.turn_starts for token in self._tokens_in(start)[:1]}
            constraints = replace(constraints, turn_openers=openers - in_stops)
        else:
            shape, constraints = ReplyShape(), Constraints()
            if request.output_format:
                grammar = self.grammars.get(ReplyRules(GENERIC, {}, output_format=request.output_format), scope)
                constraints = Constraints(grammar.start, binding=True)
        asked = request.input.reasoning_format if isinstance(request.input, Conversation) else None
        thoughts = asked or self.settings.reasoning_format
        return ReplySetup(
            self._vocabulary,
            hidden,
            shape,
            constraints,
            request.stop,
            request.logprobs,
            post_sampling=request.post_sampling,
            stopping=hidden & in_stops,
            line_limits=request.line_limits,
            as_reasoning=thoughts != "none",
            as_text=thoughts in ("none", "deepseek-legacy"),
            promises=self._promises(request, constraints, scope),
        )

    def _promises(self, request: GenerationRequest, constraints: Constraints, scope: str) -> Promises:
        tools = _callable_tools(request.input) if isinstance(request.input, Conversation) else ()
        form, grammar = request.output_format, constraints.grammar
        # Unparsed, an answer cannot be told from the calls or the thought that may stand in its text.
        if self.settings.skip_chat_parsing and (
            tools
            or not grammar
            or (constraints.empty_thought and grammar.copy().accept_text(constraints.empty_thought))
        ):
            return Promises()
        # A prefill that the grammar refuses is only a preamble: the answer then starts afresh.
        continued = constraints.prefill and grammar and grammar.copy().accept_text(constraints.prefill)
        return Promises(
            scope=scope,
            answer=json.dumps(form.schema, default=dict) if form and form.schema is not None else None,
            prefill=constraints.prefill if continued else "",
            calls={tool.name: json.dumps(tool.parameters, default=dict) for tool in tools if tool.strict},
        )

    def _for_chat(
        self, request: GenerationRequest, conversation: Conversation, opening: Opening, scope: str
    ) -> tuple[ReplyShape, Constraints]:
        dialect, thinking = opening.traits.dialect, opening.traits.thinking
        tools = _callable_tools(conversation)
        must_call = conversation.tool_choice == "required"
        output_format = None if must_call else request.output_format
        binding = must_call or output_format is not None
        # A model whose replies are runs of messages thinks whatever it is told.
        inclined = opening.traits.thinks and (opening.thinking_wanted or bool(thinking.resume))
        may_think = opening.in_thought or (not opening.past_thought and (inclined or not binding))
        shape = ReplyShape(
            thinking=thinking if may_think or not binding else None,
            starts_thinking=opening.in_thought,
            dialect=dialect if tools else None,
            formatted=output_format is not None,
            must_call=must_call,
            parallel=conversation.parallel_tool_calls,
            prefill=opening.prefill,
            stream_arguments=self.settings.stream_tool_arguments,
        )
        constraints = Constraints(
            binding=binding,
            empty_thought=thinking.open + thinking.close,
            prefill=opening.prefill if output_format else "",
            example=dialect.write(_EXAMPLE_CALLS) if tools else "",
            banned=self._call_tokens(dialect) if conversation.tools and not tools else (),
            reasoning_budget=self._budget(conversation),
            thought_close=self._thought_endings(thinking, "", may_call=bool(tools))[0],
        )
        if constraints.reasoning_budget is not None:
            own = _OUT_OF_TIME if constraints.reasoning_budget else ""
            given = conversation.reasoning_budget_message, self.settings.reasoning_budget_message, own
            message = next(each for each in given if each is not None)
            endings = self._thought_endings(thinking, message, may_call=bool(tools))
            constraints = replace(constraints, thought_endings=endings)
        if tools or binding:
            rules = ReplyRules(
                dialect,
                {tool.name: tool.parameters for tool in tools},
                parallel=conversation.parallel_tool_calls and not conversation.named_tool,
                output_format=output_format,
                thinking=thinking if may_think and binding else None,
            )
            grammar = self.grammars.get(rules, scope)
            shape, constraints = replace(shape, tools=grammar.schemas), replace(constraints, grammar=grammar.start)
        if self.settings.skip_chat_parsing:
            return ReplyShape(), constraints if binding and not opening.in_thought else Constraints()
        return shape, constraints

    def _tokens_in(self, text: str) -> list[int]:
        """The special tokens that it spells, but for those that end a turn."""
        tokens = (self._vocabulary.special_tokens[spelling] for spelling in self._special.findall(text))
        return [token for token in tokens if token not in self._vocabulary.end_tokens]

    def _call_tokens(self, dialect: Dialect) -> tuple[int, ...]:
        """A model that may not open a call reaches for the tag that is most like it."""
        known = self._vocabulary.special_tokens
        tags = (dialect.tag, dialect.closing_tag) if dialect.inline else ()
        return tuple(known[tag] for tag in tags if tag in known)

    def _budget(self, conversation: Conversation) -> int | None:
        given = conversation.reasoning_budget
        budget = self.settings.reasoning_budget if given is None else given
        return None if budget < 0 else budget

    def _thought_endings(
        self, thinking: Thinking, message: str, *, may_call: bool
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        def tokens(text: str) -> tuple[int, ...]:
            return tuple(tokenize_continuation(self._vocabulary, text, parse_special=True))

        ending = message + thinking.close + thinking.resume.text
        final = tokens(ending + thinking.answer.text)
        return tokens(ending) if may_call else final, final


def _callable_tools(conversation: Conversation) -> tuple[Tool, ...]:
    if conversation.tool_choice == "none":
        return ()
    tools = tuple(tool for tool in conversation.tools if conversation.named_tool in (None, tool.name))
    if conversation.tool_choice == "required" and not tools:
        missing = f"names {conversation.named_tool!r}" if conversation.named_tool else "requires a call"
        raise RequestError(f"`tool_choice` {missing}, but `tools` has no such tool.", param="tool_choice")
    if not all(0 < len(tool.name) <= _MAX_NAME_LENGTH and tool.name.isprintable() for tool in tools):
        raise RequestError(f"A tool's name must be 1 to {_MAX_NAME_LENGTH} printable characters.", param="tools")
    return tools
