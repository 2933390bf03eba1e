"""Picks a reply's tokens and turns them into events, one token at a time."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from server.chat.reply.line_limits import LineFilter
from server.chat.reply.logprobs import PromptScorer, StopHold, sampled_logprob, token_logprob
from server.chat.reply.splitter import Part, ReplyShape, Splitter, Turning
from server.chat.reply.steering import Constraints, Steering
from server.chat.syntax.stops import StopFilter
from server.events import CallEnd, Event, Finished, FinishReason, Reasoning, ReplyEvent, Text, TokenLogprob, Usage
from server.request import LineLimits
from speculative import Sampler, Vocabulary
from speculative.internal import Logits


@dataclass(frozen=True)
class Promises:
    """The schemas that a finished reply is checked against, as JSON."""

    # Whose they are.
    scope: str = ""
    answer: str | None = None
    # The start of the answer, if the prompt holds it.
    prefill: str = ""
    # Of each strict tool, by its name.
    calls: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.answer is not None or bool(self.calls)


@dataclass(frozen=True)
class ReplySetup:
    """All that is settled about a reply before its first token. The choices of a request share it."""

    vocabulary: Vocabulary
    # Tokens that add no text.
    hidden: frozenset[int]
    shape: ReplyShape = ReplyShape()  # noqa: RUF009
    constraints: Constraints = Constraints()  # noqa: RUF009
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    post_sampling: bool = False
    # The prompt, if its tokens get log probabilities too.
    scored: tuple[int, ...] = ()
    # The hidden tokens that are part of a stop string.
    stopping: frozenset[int] = frozenset()
    line_limits: LineLimits | None = None
    # Where thoughts go.
    as_reasoning: bool = True
    as_text: bool = False
    promises: Promises = field(default_factory=Promises)


class ReplyDecoder:
    """A `speculative.Decoder`. All of it advances in `accept`, so the grouping of tokens in steps changes nothing."""

    def __init__(self, setup: ReplySetup, sampler: Sampler, max_tokens: int | None) -> None:
        self._setup = setup
        self.promises = setup.promises
        self._answer = [setup.promises.prefill]
        self._sampler = sampler
        self.foresee = sampler.foresee
        self.scorer = PromptScorer(setup.vocabulary, setup.scored, setup.logprobs or 0) if setup.scored else None
        self._scores_due = self.scorer
        self._hold = StopHold(setup.stop) if setup.stop and setup.logprobs is not None else None
        self._remaining = max_tokens
        self._end_tokens = setup.vocabulary.end_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._splitter = Splitter(setup.shape)
        self._steering = Steering(setup.vocabulary, setup.constraints, self._splitter)
        self._stops = StopFilter(setup.stop, (setup.vocabulary.detokenize([token]) for token in setup.stopping))
        self._lines = LineFilter(setup.line_limits) if setup.line_limits else None
        self._in_shown_thought = False
        self._called = False
        # The events of the current token, and those of each accepted token that are yet to be drained.
        self._events: list[ReplyEvent] = []
        self._undrained: list[list[ReplyEvent]] = []
        self._read("")

    @property
    def answer(self) -> str:
        """The text so far, with its prefill, and without the thoughts that may be shown in it."""
        return "".join(self._answer)

    @property
    def overruled(self) -> int:
        return self._steering.overruled

    def pick(self, logits: Logits) -> int:
        token = self._steering.pick(logits, self._sampler)
        if self._scores_due:
            self._events.append(self._scores_due.result())
            self._scores_due = None
        # Evaluation tools take the last entry for the reply's, so after a scored prompt even an end token has one.
        if self._setup.logprobs is not None and (self.scorer or token not in self._end_tokens):
            self._events.append(self._logprob(logits, token, self._setup.logprobs))
        return token

    def accept(self, token: int) -> str | None:
        self._sampler.accept(token)
        ended = token in self._end_tokens
        if not ended:
            self._steering.accept(token)
            hidden = token in self._setup.hidden and (self._splitter.thinking or token not in self._setup.stopping)
            self._read("" if hidden else self._utf8.decode(self._setup.vocabulary.piece(token)))
        self._undrained.append(self._hold.pass_on(self._events) if self._hold else self._events)
        self._events = []
        if self._remaining is not None:
            self._remaining -= 1
        if self._lines and self._lines.reached:
            return "length"
        # A grammar that is complete allows only an end token, which is not worth a pass.
        if ended or self._stops.matched or self._steering.finished:
            return "stop"
        return "length" if self._remaining is not None and self._remaining <= 0 else None

    def remaining(self) -> int | None:
        return self._remaining

    def forced(self) -> list[int]:
        return self._steering.forced()

    def allowed(self, draft: Sequence[int]) -> int:
        return self._steering.allowed(draft)

    def drain(self, sources: Sequence[str]) -> list[ReplyEvent]:
        """The events of the tokens accepted since the last call. `sources` has one item for each of those."""
        undrained, self._undrained = self._undrained, []
        return [
            replace(event, source=source) if isinstance(event, Text | Reasoning) and event.source != source else event
            for events, source in zip(undrained, sources, strict=True)
            for event in events
        ]

    def finish(self, reason: str, usage: Usage) -> list[Event]:
        """What was held back, and then the one `Finished`."""
        cut = reason == "length"
        self._route(self._splitter.finish(self._utf8.decode(b"", final=True), cut=cut or self._steering.broke_off))
        self._release_text()
        outcome: FinishReason = (
            "length" if cut and not self._stops.matched else "tool_calls" if self._called else "stop"
        )
        held = self._hold.finish(stopped=bool(self._stops.matched)) if self._hold else []
        return [*held, *self._events, Finished(outcome, usage, self._stops.matched, self._steering.reasoning_tokens)]

    def _logprob(self, logits: Logits, token: int, alternatives: int) -> TokenLogprob:
        setup = self._setup
        if setup.post_sampling:
            entry = sampled_logprob(setup.vocabulary, self._sampler, token, alternatives)
        else:
            entry = token_logprob(setup.vocabulary, logits, token, alternatives)
        return replace(entry, spoken=False) if token in setup.hidden else entry

    def _read(self, text: str) -> None:
        self._route(self._splitter.feed(text))
        if self._splitter.thinking and not self._utf8.getstate()[0]:
            self._steering.keep_to_budget()

    def _route(self, parts: Iterable[Part]) -> None:
        off_grammar = False
        for part in parts:
            if self._stops.matched:
                return
            if isinstance(part, Text):
                if not off_grammar:
                    self._say(self._stops.feed(part.text))
            elif isinstance(part, Reasoning):
                self._events += [part] * self._setup.as_reasoning + [Text(part.text)] * self._setup.as_text
            elif isinstance(part, Turning):
                off_grammar = not self._steering.turn(part)
                self._show_thought_tag(opening=part.to == "thought")
            else:
                self._release_text()
                self._events.append(part)
                self._called |= isinstance(part, CallEnd)

    def _show_thought_tag(self, *, opening: bool) -> None:
        thinking = self._setup.shape.thinking
        if self._setup.as_text and thinking and opening != self._in_shown_thought:
            self._in_shown_thought = opening
            self._events.append(Text(thinking.open if opening else thinking.close))

    def _release_text(self) -> None:
        self._say(self._stops.flush())

    def _say(self, text: str) -> None:
        if text := self._lines.feed(text) if self._lines else text:
            self._events.append(Text(text))
            self._answer.append(text)
