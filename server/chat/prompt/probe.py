"""Finds a template's traits by rendering made-up conversations and looking at what comes out."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, get_args

from server.chat.dialects import DIALECTS, GENERIC, THINKING, Dialect
from server.chat.prompt.switches import find_switches
from server.chat.prompt.template import ChatTemplate, TemplateError
from server.chat.prompt.traits import ArgumentForm, TemplateTraits, template_messages
from server.chat.prompt.turns import Call, Turn
from server.chat.reply.splitter import ReplyShape, Splitter
from server.chat.syntax.arguments.base import from_json
from server.chat.syntax.grammars.schema import reduce_schema
from server.events import CallArguments
from speculative.internal import common_prefix

logger = logging.getLogger(__name__)

_SYSTEM, _REMINDER = Turn("system", "zqsystem"), Turn("system", "zqreminder")
_USER, _USER_AGAIN = Turn("user", "zquser"), Turn("user", "zqagain")
_ANSWER = Turn("assistant", "zqanswer")
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many."},
        "list": {"type": "array", "items": {"type": "string"}, "description": "What else."},
        "text": {"type": "string", "description": "Which."},
    },
    "required": ["count", "text"],
}
_TOOL = {"type": "function", "function": {"name": "zqtool", "description": "zqdescription", "parameters": _PARAMETERS}}
_CALLS = [
    Call(f"call_{word}_0123456789", "zqtool", {"count": 5, "list": ["x"], "text": f'zq{word} "5"\n!'})
    for word in ("a", "b")
]
_RESULTS = [Turn("tool", f'zqresult{index} "5"', call_id=call.id) for index, call in enumerate(_CALLS)]
_CALLING = Turn("assistant", calls=(_CALLS[0],))
_EXCHANGE = (_USER, _CALLING, _RESULTS[0])


def probe(
    template: ChatTemplate, variables: Mapping[str, Any], named: Dialect | None = None
) -> tuple[TemplateTraits, TemplateTraits]:
    """The template's traits; and those to fall back on, which leave it knowing nothing of tools.

    Whether it lists tools, which dialect it means and whether it writes earlier calls are found apart.
    """
    plain = _Probe(template, variables, TemplateTraits())
    if not plain.shows([_USER], "zquser"):
        if (as_parts := plain.having(content_as_parts=True)).shows([_USER], "zquser"):
            plain = as_parts
        else:
            logger.warning("The chat template does not render a user's message. Give another: --chat-template-file.")
    plain = _switches(_roles(_thoughts(plain)))
    generic = _results(plain.having(text_with_calls=True), Turn("assistant", "zqcalling"))
    if named is GENERIC:
        return generic.traits, generic.traits
    found = _written_calls(plain, [named] if named else DIALECTS) or _unwritten_calls(generic, named)
    if found is None and generic.given(tools=[_TOOL]).shows([_USER], "zqdescription"):
        logger.warning(
            "The chat template shows tools, but no dialect fits it, so the model may call them badly. "
            "If it was trained on a dialect that Forerun has, name that with --tool-dialect."
        )
    return (found or generic).traits, generic.traits


def render_tool(
    template: ChatTemplate, variables: Mapping[str, Any], traits: TemplateTraits, tool: Mapping[str, Any]
) -> str:
    """A short prompt that offers the tool. Empty if the template fails on it."""
    return _Probe(template, variables, traits).given(tools=[deepcopy(tool)]).render([_USER])


class _Probe:
    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any], traits: TemplateTraits) -> None:
        self.template = template
        self.variables = variables
        self.traits = traits

    def having(self, **traits: Any) -> "_Probe":
        return _Probe(self.template, self.variables, replace(self.traits, **traits))

    def given(self, **variables: Any) -> "_Probe":
        return _Probe(self.template, {**self.variables, **variables}, self.traits)

    def render(self, turns: Sequence[Turn]) -> str:
        messages = template_messages(turns, self.traits)
        try:
            return self.template.render({"add_generation_prompt": True, **self.variables, "messages": messages})
        except TemplateError:
            return ""

    def after_user(self, *turns: Turn) -> str:
        """What follows the first user's text, up to any answer's."""
        return self.render([_USER, *turns]).partition("zquser")[2].partition("zqanswer")[0]

    def shows(self, turns: Sequence[Turn], *texts: str) -> bool:
        """Whether the texts come out, in this order."""
        rest = self.render(turns)
        for text in texts:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True

    def shows_all(self, *turns: Turn) -> bool:
        return self.shows(turns, *(turn.content.split()[0] for turn in turns if turn.content))


def _roles(probe: _Probe) -> _Probe:
    asking, answered = probe.after_user(), probe.after_user(_ANSWER, _USER_AGAIN)
    # The two can part inside a marker, as `<think>` and `</think>` do.
    opening = asking[: common_prefix(list(map(ord, asking)), list(map(ord, answered)))].rstrip("<")
    end_of_turn = probe.given(add_generation_prompt=False).after_user()
    header = opening.removeprefix(end_of_turn).strip() or opening.strip()
    ended = probe.given(add_generation_prompt=False).render([_USER, _ANSWER]).partition("zqanswer")[2]
    between = probe.render([_USER, _ANSWER, _USER_AGAIN]).partition("zqanswer")[2].partition("zqagain")[0]
    system = probe.shows_all(_SYSTEM, _USER)
    return probe.having(
        system=system,
        system_with_results=system,
        late_system=probe.shows_all(_SYSTEM, _USER, _REMINDER, _ANSWER, _USER_AGAIN)
        and probe.shows_all(_USER, _ANSWER, _REMINDER, _USER_AGAIN)
        and probe.render([_USER, _REMINDER]).endswith(asking.removeprefix(end_of_turn)),
        repeats=probe.shows_all(_USER, _USER_AGAIN) and probe.shows_all(_USER, _ANSWER, _ANSWER, _USER_AGAIN),
        any_start=probe.shows_all(_ANSWER, _USER) and (not system or probe.shows_all(_SYSTEM)),
        header=header,
        turn_starts=(between.removeprefix(ended), header),
    )


def _thoughts(probe: _Probe) -> _Probe:
    sample = probe.given(enable_thinking=True, add_generation_prompt=False)
    thoughtful = replace(_ANSWER, reasoning="zqthought")
    conversations = [[_USER, thoughtful], [_USER, replace(_CALLING, reasoning="zqthought"), _RESULTS[0]]]
    keys = (
        key
        for key in ("reasoning_content", "thinking", "reasoning")
        if any(sample.having(reasoning_key=key).shows(turns, "zqthought") for turns in conversations)
    )
    known = probe.template.source + sample.render([_USER, thoughtful]) + probe.render([_USER])
    found = [
        each
        for each in THINKING
        if (each.open in known and each.resume.text in known) or (each.close in known and not each.resume)
    ]
    probe = probe.having(
        reasoning_key=next(keys, None),
        thinks=bool(found),
        thinking=found[0] if found else TemplateTraits.thinking,
        other_thinking=tuple(found[1:]),
    )
    needy, exchange = probe.having(needs_reasoning=True), (_USER, _ANSWER, _USER_AGAIN)
    return needy if needy.shows_all(*exchange) and not probe.shows_all(*exchange) else probe


def _switches(probe: _Probe) -> _Probe:
    def render(**variables: Any) -> str:
        return probe.given(**{"enable_thinking": True, **variables}).render([_USER])

    def with_system(text: str) -> str:
        return probe.render([Turn("system", text), _USER])

    return probe.having(switches=find_switches(probe.template, render, with_system, probe.traits.thinking.efforts))


def _written_calls(plain: _Probe, dialects: Sequence[Dialect]) -> _Probe | None:
    """If the template writes an earlier call so that one of the dialects reads it back."""
    for arguments in get_args(ArgumentForm):
        for short_ids in (False, True):
            probe = plain.given(tools=[_TOOL]).having(arguments=arguments, short_ids=short_ids)
            reply = probe.after_user(*_EXCHANGE[1:]).removeprefix(probe.after_user())
            if dialect := next((dialect for dialect in dialects if _reads_back(dialect, reply, plain.traits)), None):
                return _results(_calls(probe.having(dialect=dialect, writes_calls=True)), _CALLING)
    return None


def _unwritten_calls(generic: _Probe, named: Dialect | None) -> _Probe | None:
    """If the template at least speaks of a dialect, as when it tells the model how to write a call."""
    probe = generic.given(tools=[_TOOL])
    known = probe.template.source + probe.render([_USER])
    # Calls that no dialect has read back are in some other format, even if its tags are the same.
    writes_others = probe.shows(_EXCHANGE, "zqa ")

    def evidence(dialect: Dialect) -> int:
        if dialect.sign and dialect.sign in known:
            return len(known)
        texts = {part.strip() for frame in dialect.frames for part in frame.parts if isinstance(part, str)}
        # Punctuation is anywhere, so a dialect that has no tag of its own cannot be told in this way.
        fits = not writes_others and dialect.tag in dialect.markers and all(text in known for text in dialect.markers)
        return fits * sum(len(text) if text in known else -len(text) for text in texts | dialect.markers)

    dialect = named or max(DIALECTS, key=evidence)
    if not named and evidence(dialect) <= 0:
        return None
    return probe.having(dialect=dialect, lists_tools=probe.shows([_USER], "zqdescription"))


def _reads_back(dialect: Dialect, reply: str, traits: TemplateTraits) -> bool:
    if dialect.inline and dialect.tag not in reply:
        return False
    thinking = traits.thinking if traits.thinking.headers else None
    splitter = Splitter(ReplyShape(thinking, dialect=dialect, tools={"zqtool": reduce_schema(_PARAMETERS)}))
    # A call with no marker of its own must be the whole reply. Otherwise any JSON between unknown tags would do.
    parts = splitter.feed(reply[reply.index(dialect.tag) :] if dialect.inline else reply)
    read = [from_json(part.text) for part in parts if isinstance(part, CallArguments)]
    return read == [_CALLS[0].arguments]


def _calls(probe: _Probe) -> _Probe:
    both = Turn("assistant", calls=tuple(_CALLS))
    talking = replace(_CALLING, content="zqsaying", reasoning="zqthought")
    return probe.having(
        any_start=probe.traits.any_start and probe.shows([_CALLING, _RESULTS[0], _USER], "zqa", "zqresult0"),
        lists_tools=probe.shows([_USER], "zqdescription"),
        parallel_calls=probe.shows([_USER, both, *_RESULTS], "zquser", "zqa", "zqb", "zqresult0", "zqresult1"),
        text_with_calls=probe.shows(
            [_USER, talking, _RESULTS[0], _ANSWER, _USER_AGAIN], "zqsaying", "zqa", "zqresult0"
        ),
        any_end=probe.shows([_USER, _CALLING], "zquser", "zqa "),
    )


def _results(probe: _Probe, calling: Turn) -> _Probe:
    exchange = (_USER, calling, _RESULTS[0])
    # A result that looks just like the user's words is taken for them.
    as_user = (_USER, calling, Turn("user", _RESULTS[0].content))
    tool_role = probe.shows_all(*exchange) and probe.render(exchange) != probe.render(as_user)
    return probe.having(
        tool_role=tool_role,
        quotes_results=probe.shows(exchange, r"zqresult0 \"5\""),
        system_with_results=probe.shows_all(_SYSTEM, *exchange) if tool_role else probe.traits.system,
        user_after_result=not tool_role or probe.shows_all(*exchange, _USER_AGAIN),
    )
