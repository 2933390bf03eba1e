"""Reshapes a conversation into one that the template renders whole.

No step drops text, and none moves text towards the start: so each turn's prompt extends the one before.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from server.chat.dialects import THINK, Dialect
from server.chat.prompt.traits import TemplateTraits
from server.chat.prompt.turns import Turn
from server.chat.syntax.arguments.base import to_json

_EXAMPLE_CALL = ("function_name", {"argument_name": "value"})


def normalise(
    turns: Sequence[Turn], tools: Sequence[dict[str, Any]], traits: TemplateTraits, *, keep_reasoning: bool = True
) -> list[Turn]:
    leading = list(takewhile(lambda turn: turn.role == "system", turns))
    rest: Iterable[Turn] = turns[len(leading) :]
    texts = [turn.content for turn in leading]
    if tools and not traits.lists_tools:
        texts.append(tool_instructions(tools, traits.dialect))
    with_tools = bool(tools) or any(turn.role == "tool" for turn in turns)

    rest = _late_system(rest, traits)
    rest = _results_in_order(list(_stray_results(rest, traits)))
    rest = _native_calls(list(rest), traits) if traits.writes_calls else _calls_as_text(rest, traits)
    rest = _reasoning_as_text(list(rest), traits, keep_all=keep_reasoning)
    body = list(_in_turn(rest, traits))

    if (tools and not body) or not (traits.any_start or (body and body[0].role == "user")):
        body.insert(0, Turn("user"))
    if body and body[-1].calls and not traits.any_end:
        body.append(Turn("tool", call_id=body[-1].calls[0].id))
    if not texts:
        return body
    if traits.system and (traits.system_with_results or not with_tools):
        return [Turn("system", _joined(*texts)), *body]
    if body and body[0].role == "user":
        return [replace(body[0], content=_joined(*texts, body[0].content)), *body[1:]]
    return [Turn("user", _joined(*texts)), *body]


def tool_instructions(tools: Sequence[dict[str, Any]], dialect: Dialect) -> str:
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    return (
        f"You have access to the following tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call a tool, reply in exactly this format:\n{dialect.write([_EXAMPLE_CALL])}\n"
        # Without this, small models make the same call again and again.
        "You will then be given its result. Do not call it again: use the result to write your answer in a normal "
        "sentence."
    )


def _late_system(turns: Iterable[Turn], traits: TemplateTraits) -> list[Turn]:
    """Moving such a message to the top would change the whole prompt, so it joins its neighbour."""
    result: list[Turn] = []
    for turn in turns:
        # Calls and their results must stay together.
        if turn.role != "system" or (traits.late_system and not (result and result[-1].calls)):
            result.append(turn)
        elif result and (result[-1].role in ("user", "tool") or result[-1].calls):
            result[-1] = replace(result[-1], content=_joined(result[-1].content, turn.content))
        else:
            result.append(Turn("user", turn.content))
    return result


def _stray_results(turns: Iterable[Turn], traits: TemplateTraits) -> Iterator[Turn]:
    """A result that does not follow a call, or that the template has no role for, becomes the user's."""
    after_call = False
    for turn in turns:
        if turn.role != "tool":
            after_call = bool(turn.calls)
        elif not after_call:
            turn = Turn("user", f"A tool returned:\n{turn.content}")
        elif not traits.tool_role:
            turn = Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")
        yield turn


def _calls_as_text(turns: Iterable[Turn], traits: TemplateTraits) -> Iterator[Turn]:
    for turn in turns:
        if turn.calls:
            written = traits.dialect.write((call.name, call.arguments) for call in turn.calls)
            turn = replace(turn, content=f"{turn.content}\n{written}" if turn.content else written, calls=())
        yield turn


def _results_in_order(turns: list[Turn]) -> Iterator[Turn]:
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    calls: list[str] = []
    for is_result, run in groupby(turns, key=lambda turn: turn.role == "tool"):
        own = list(run)
        places = {call: index for index, call in enumerate(calls)}
        yield from sorted(own, key=lambda turn: places.get(turn.call_id, len(calls))) if is_result else own
        calls = [call.id for call in own[-1].calls]


def _native_calls(turns: list[Turn], traits: TemplateTraits) -> Iterator[Turn]:
    position = 0
    while position < len(turns):
        turn = turns[position]
        end = position + 1
        while turn.calls and end < len(turns) and turns[end].role == "tool":
            end += 1
        yield from _call_and_results(turn, turns[position + 1 : end], traits) if turn.calls else [turn]
        position = end


def _call_and_results(turn: Turn, results: list[Turn], traits: TemplateTraits) -> Iterator[Turn]:
    order = {call.id: index for index, call in enumerate(turn.calls)}
    if turn.content.strip() and not traits.text_with_calls:
        # As a turn of its own, the text would teach the model to stop after it says what it is about to do.
        if results:
            note = f"[Said before this call: {turn.content}]"
            results = [replace(results[0], content=_joined(note, results[0].content)), *results[1:]]
        else:
            yield Turn("assistant", turn.content)
    if not traits.text_with_calls:
        turn = replace(turn, content="")
    if traits.parallel_calls:
        yield from (turn, *results)
        return
    for index, call in enumerate(turn.calls):
        yield replace(turn, calls=(call,)) if index == 0 else Turn("assistant", calls=(call,))
        if call is not turn.calls[-1] and results and order.get(results[0].call_id, index) <= index:
            yield results.pop(0)
    yield from results


def _reasoning_as_text(turns: list[Turn], traits: TemplateTraits, *, keep_all: bool) -> Iterator[Turn]:
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        wanted = turn.reasoning and (keep_all or index > last_user) and (traits.text_with_calls or not turn.calls)
        if wanted and not traits.reasoning_key:
            newline = "\n" * (traits.thinking.open == THINK.open)
            thought = newline.join((traits.thinking.open, turn.reasoning, traits.thinking.close, "", ""))
            turn = replace(turn, content=thought + turn.content, reasoning="")
        yield turn


def _in_turn(turns: Iterable[Turn], traits: TemplateTraits) -> list[Turn]:
    result: list[Turn] = []
    for turn in turns:
        last = result[-1] if result else Turn("system")
        repeated = turn.role == last.role != "tool" and not (traits.repeats or last.calls or turn.calls)
        too_soon = (last.role == "tool" or last.calls) and turn.role == "user" and not traits.user_after_result
        if result and (repeated or (too_soon and last.role == "tool")):
            reasoning = _joined(last.reasoning, turn.reasoning)
            result[-1] = replace(last, content=_joined(last.content, turn.content), reasoning=reasoning)
        elif too_soon:
            result.append(Turn("tool", turn.content, call_id=last.calls[0].id))
        else:
            result.append(turn)
    return result


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
