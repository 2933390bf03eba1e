"""Decides which tokens may come next: by a grammar, by the reasoning budget, or freely.

A grammar settles the form of a call. Which tool to call, and whether to call another, are the model's to say.
"""

import logging
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from server.chat.reply.spacing import guess_space
from server.chat.reply.splitter import Splitter, Turning
from speculative import Sampler, Vocabulary
from speculative.internal import GrammarError, Logits, Matcher, common_prefix, tokenize_continuation

logger = logging.getLogger(__name__)

# A model is sure of a token that is likelier than all the others together.
_SURE = 0.5


@dataclass(frozen=True)
class Constraints:
    """With nothing set, a reply is free."""

    grammar: Matcher | None = None
    # The grammar holds the whole reply, apart from its thoughts. Otherwise it starts when a call opens.
    binding: bool = False
    # An empty thought, as the grammar expects one. It stands in for the real thought, which runs free.
    empty_thought: str = ""
    # The start of the answer, if the prompt holds it.
    prefill: str = ""
    # Calls as the model writes them, to guess its white space from.
    example: str = ""
    banned: tuple[int, ...] = ()
    # Control tokens that start somebody's turn. A model that writes one is done with its own.
    turn_openers: frozenset[int] = frozenset()
    reasoning_budget: int | None = None
    # What ends a thought that is over budget; and what ends a second one, leaving no way into a third.
    thought_endings: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    # What ends a thought in which the model would end its turn.
    thought_close: tuple[int, ...] = ()


class Steering:
    """Only accepted tokens move it, so drafts cannot."""

    def __init__(self, vocabulary: Vocabulary, constraints: Constraints, splitter: Splitter) -> None:
        self._vocabulary = vocabulary
        self._splitter = splitter
        self._constraints = constraints
        self._guess_space = partial(guess_space, constraints.example)
        self._matcher = self._start(constraints.prefill) or self._start("") if constraints.binding else None
        self._free_mask = ~self._only(constraints.banned) if constraints.banned else None
        self._thought_close = constraints.thought_close
        self._dictated: deque[int] = deque()
        # For the start of a call at which a token was refused: in which call that first happened.
        self._first_refused: dict[int, int] = {}
        self._thoughts_ended = 0
        self._thinking = False
        self.reasoning_tokens = 0
        # How many tokens that the model was sure of were refused.
        self.overruled = 0
        # The turn was ended in what may have been the start of another call.
        self.broke_off = False

    @property
    def finished(self) -> bool:
        return self._matcher is not None and self._matcher.finished

    def pick(self, logits: Logits, sampler: Sampler) -> int:
        if self._dictated:
            return sampler.sample(logits, self._only([self._dictated[0]]))
        mask, ends, openers = self._mask(), self._vocabulary.end_tokens, self._constraints.turn_openers
        if mask is not None and not mask[wanted := int(logits.argmax())]:
            mask, logits = self._refusing(logits, wanted, mask), self._keeping_the_quote(logits, wanted)
        token = sampler.sample(logits, mask)
        if token in openers:
            # Ending the turn before a word of the answer would leave the client with nothing.
            done = self._thinking or self._splitter.has_answered
            others = ~self._only(openers)
            token = sampler.sample(logits, self._only(ends) if done else others if mask is None else others & mask)
        if token in ends and self._thinking and self._thought_close and not self._splitter.ends_in_call:
            # The turn would have no answer, so the thought is closed instead. That is done once, or a model that
            # opens another could never end.
            self._dictated += self._thought_close
            self._thought_close = ()
            return self._dictated[0]
        return token

    def _mask(self) -> NDArray[np.bool_] | None:
        if self._matcher:
            try:
                return self._matcher.mask()
            except GrammarError as error:
                self._give_up(error)
        return self._free_mask

    def _refusing(self, logits: Logits, wanted: int, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """What may come, when the model's likeliest token may not."""
        # A model that could not write the call that it meant tries again and again.
        call, number = self._splitter.open_call, self._splitter.calls
        again = call and self._first_refused.setdefault(hash(call), number) < number
        if self._matcher and (self._splitter.between_calls or again):
            self.broke_off = True
            return self._only(self._vocabulary.end_tokens)
        if self._matcher and self._splitter.names_another_tool(self._vocabulary.piece(wanted).decode(errors="replace")):
            self._matcher = None
            return self._only([wanted])
        self.overruled += bool(np.exp(logits - logits[wanted]).sum() < 1 / _SURE)
        return mask

    def _keeping_the_quote(self, logits: Logits, wanted: int) -> Logits:
        """A token can close a string and go on, as `.",` does. To refuse what follows must not lengthen the string."""
        text, quote, rest = self._vocabulary.piece(wanted).decode(errors="replace").partition('"')
        if not rest or len(closing := tokenize_continuation(self._vocabulary, text + quote)) != 1:
            return logits
        logits = logits.copy()
        logits[closing] = np.logaddexp(logits[closing], logits[wanted])
        return logits

    def accept(self, token: int) -> None:
        self.reasoning_tokens += self._thinking
        if self._dictated:
            self._dictated.popleft()
        if self._matcher:
            try:
                self._matcher.accept(token)
            except GrammarError as error:
                self._give_up(error)

    def turn(self, turning: Turning) -> bool:
        """False if the grammar refuses the text, which a token brought along from beyond the end of a thought."""
        constraints, was_thinking = self._constraints, self._thinking
        self._thinking = turning.to == "thought"
        if self._thinking:
            self._matcher = None
        elif constraints.binding and was_thinking:
            self._matcher = self._start(constraints.empty_thought + turning.text)
            if self._matcher is None and turning.to == "answer":
                self._matcher = self._start(constraints.empty_thought)
                return False
        elif turning.to == "call" and self._matcher is None:
            self._matcher = self._start(turning.text)
        elif turning.to == "mended call":
            self._matcher = self._start(turning.text) or self._matcher
        elif turning.to == "free" and not constraints.binding:
            self._matcher = None
        return True

    def keep_to_budget(self) -> None:
        """Call it between characters only: the ending would break one."""
        budget = self._constraints.reasoning_budget
        if self._thinking and budget is not None and self.reasoning_tokens >= budget and not self._dictated:
            self._dictated += self._constraints.thought_endings[min(self._thoughts_ended, 1)]
            self._thoughts_ended += 1

    def forced(self) -> list[int]:
        if self._dictated:
            return list(self._dictated)
        # No grammar holds such a call yet, but what one would force is still a good draft.
        likely_call = self._splitter.likely_call
        matcher = self._matcher or (self._start(likely_call) if likely_call else None)
        return matcher.forced(self._guess_space) if matcher else []

    def allowed(self, draft: Sequence[int]) -> int:
        if self._dictated:
            return common_prefix(draft, list(islice(self._dictated, len(draft))))
        return self._matcher.allowed(draft) if self._matcher else len(draft)

    def _start(self, text: str) -> Matcher | None:
        matcher = self._constraints.grammar and self._constraints.grammar.copy()
        return matcher if matcher and matcher.accept_text(text) else None

    def _give_up(self, error: GrammarError) -> None:
        if self._constraints.binding:
            raise error
        logger.warning("A tool call goes on with no grammar. %s", error)
        self._matcher = None

    def _only(self, tokens: Collection[int]) -> NDArray[np.bool_]:
        mask = np.zeros(self._vocabulary.size, np.bool_)
        mask[list(tokens)] = True
        return mask
