"""Asks a model for one tool call, read and steered as the server would, and says whether it was clean."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from server.chat.format import ChatFormat, Prepared
from server.errors import RequestError
from server.events import CallArguments, CallStart, Event, Finished, Text, Usage
from server.request import Conversation, GenerationRequest, Message, Tool
from server.settings.chat import ChatSettings
from speculative import DraftHints, Engine, Work

_CITY = "Oslo"
_QUESTION = Message("user", f"What is the weather in {_CITY} right now?")
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = Tool("get_weather", "Get the current weather in a city.", _PARAMETERS)
_ANSWER_TOKENS, _THOUGHT_TOKENS = 96, 512


@dataclass(frozen=True)
class TrialCall:
    thinking: bool
    clean: bool
    detail: str


def trial_calls(engine: Engine, settings: ChatSettings) -> Iterator[TrialCall]:
    """Without thinking, and with it if the model can think."""
    chat = ChatFormat(engine.vocabulary, settings.model_copy(update={"reasoning_format": "auto"}))
    for thinking in (False, True)[: 1 + chat.thinks]:
        conversation = Conversation((_QUESTION,), (_TOOL,), thinking=thinking, reasoning_budget=_THOUGHT_TOKENS)
        try:
            prepared = chat.prepare(GenerationRequest("", conversation))
        except RequestError as error:
            yield TrialCall(thinking, clean=False, detail=error.message)
            continue
        room = min(engine.traits.n_ctx_seq - len(prepared.tokens), _ANSWER_TOKENS + _THOUGHT_TOKENS * chat.thinks)
        fault = _fault(*_reply(engine, prepared, room)) if room > 0 else "the context is too short to try"
        yield TrialCall(thinking, fault is None, fault or f"one call, in the {chat.dialect_name} dialect")


def _reply(engine: Engine, prepared: Prepared, max_tokens: int) -> tuple[list[Event], int]:
    """Its events, and how often the model was overruled."""
    decoder = prepared.decoder(replace(engine.sampling, temperature=0.0), max_tokens)
    events: list[Event] = []
    sequence, finish = engine.reopen(DraftHints().scope), None
    try:
        engine.begin(sequence, prepared.tokens, decoder, DraftHints())
        while finish is None:
            (outcome,) = engine.step([Work(sequence, engine.traits.n_batch)])
            if outcome.error:
                raise outcome.error
            events += decoder.drain(outcome.sources)
            finish = "length" if outcome.starved else outcome.finish
    finally:
        engine.set_aside(sequence)
    return events + decoder.finish(finish, Usage()), decoder.overruled


def _fault(events: list[Event], overruled: int) -> str | None:
    calls = sum(isinstance(event, CallStart) for event in events)
    arguments = "".join(event.text for event in events if isinstance(event, CallArguments))
    if any(isinstance(event, Finished) and event.reason == "length" for event in events):
        return "the reply did not end"
    if not calls:
        text = "".join(event.text for event in events if isinstance(event, Text))
        return f"the model made no call, and wrote {json.dumps(text[:80])}"
    if calls > 1:
        return f"the model made {calls} calls, where one was due"
    if _CITY not in arguments:
        return f"the call's arguments were {json.dumps(json.loads(arguments))[:80]}"
    return f"the grammar overruled the model at {overruled} tokens: try another --tool-dialect" if overruled else None
