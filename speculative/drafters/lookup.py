"""Drafts from text that the model has seen or written: the prompt, its other spellings, and earlier replies."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

from speculative.drafters.base import Drafter, Guess
from speculative.drafters.materials import Materials
from speculative.drafters.text.copier import Copier, weigh
from speculative.drafters.text.index import WINDOW, Origin
from speculative.drafters.text.library import Conversation, Library
from speculative.drafters.text.records import Records
from speculative.drafters.text.spelling import Spelling
from speculative.drafters.text.vote import Candidate, vote
from speculative.sequence import Sequence
from speculative.settings.speculation import LookupLimits

log = logging.getLogger(__name__)

# Lists are looked for in what is new in the prompt, within these bounds.
_LIST_TOKENS = (1024, 8192)
_RECORD_MERIT = 4.0
_BYTES_PER_TOKEN = 4
# A line that ends inside a JSON string that is some key's value.
_OPEN_STRING = re.compile(rb'": ?"(?:[^"\\]|\\.)*+\\?\Z')
_KEY_BYTES = 4


@dataclass
class _Request:
    conversation: Conversation
    copier: Copier
    records: Records
    # How much of the sequence `take` has seen.
    taken: int
    # The reply's last line, shortened to what decides whether it is in a string.
    line: bytes = b""
    in_string: bool = False

    def take(self, text: bytes) -> None:
        self.records.take(text)
        line = (self.line + text).rpartition(b"\n")[2]
        self.in_string = _OPEN_STRING.search(line) is not None
        escaping = (len(line) - len(line.rstrip(b"\\"))) % 2
        self.line = b'":"' + b"\\" * escaping if self.in_string else line[-_KEY_BYTES:]


class Lookup(Drafter):
    name = "lookup"

    def __init__(self, spelling: Spelling, limits: LookupLimits, most_bytes: int) -> None:
        self._spelling = spelling
        self._limits = limits
        self.library = Library(spelling, most_bytes)
        self._requests: dict[int, _Request] = {}

    def begin(self, sequence: Sequence) -> None:
        conversation, new = self.library.borrow(sequence.hints.scope, sequence.tokens)
        recent = sequence.tokens[-min(max(new, _LIST_TOKENS[0]), _LIST_TOKENS[1]) :]
        records = Records(self._spelling.lines(recent))
        self._requests[sequence.id] = _Request(conversation, Copier(self._spelling), records, len(sequence.tokens))
        conversation.respell_some()

    def read(self, sequence: Sequence) -> None:
        self._requests[sequence.id].conversation.respell_some()

    def propose(self, sequence: Sequence, limit: int) -> list[Guess]:
        request, tokens, limits = self._requests[sequence.id], sequence.tokens, self._limits
        limit = min(limit, limits.longest_draft)
        if limit < 1:
            return []
        request.conversation.respell_some()
        request.conversation.take_reply(tokens)
        request.take(self._spelling.text(tokens[request.taken :]))
        request.taken = len(tokens)

        candidates = request.copier.candidates(request.conversation.index, tokens, limit, request.in_string)
        longest = max([each.length for each in candidates], default=0)
        candidates += self._from_earlier_replies(request, tokens[-WINDOW:], limit, longest)
        if text := request.records.ahead()[: limit * _BYTES_PER_TOKEN]:
            draft = self._spelling.tokens_after(self._spelling.text(tokens[-8:]), text)
            candidates.append(Candidate(draft, Origin.RECORD, WINDOW, WINDOW, _RECORD_MERIT))
        if limits.shortest_match > 1:
            candidates = [each for each in candidates if each.length >= min(limits.shortest_match, WINDOW)]
        return vote(candidates, tokens[-1], limit, limits.least_chance, self._spelling)

    def end(self, sequence: Sequence) -> None:
        conversation = self._requests.pop(sequence.id).conversation
        conversation.take_reply(sequence.tokens)
        self.library.give_back(conversation, sequence.prompt_length)

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        self.library.forget(unwanted)

    def _from_earlier_replies(self, request: _Request, tail: list[int], limit: int, to_beat: int) -> list[Candidate]:
        """Only longer matches count: the conversation's own replies are among them, and would vote twice."""
        index = self.library.replies(request.conversation.scope)
        if index is None or to_beat >= WINDOW // 2:
            return []
        placed = weigh(index, index.matches(tail, to_beat + 1), tail, limit, request.in_string)
        return [candidate for _, candidate in placed]


def make(materials: Materials) -> Drafter:
    settings, limits = materials.settings, materials.settings.lookup_limits
    if settings.lookup_aliases:
        log.info(
            "%s is served by lookup: matches of %d tokens or more, drafts of up to %d",
            ", ".join(settings.lookup_aliases),
            limits.shortest_match,
            limits.longest_draft,
        )
    return Lookup(materials.spelling, limits, settings.spec_lookup_ram << 20)
