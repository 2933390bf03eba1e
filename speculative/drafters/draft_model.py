"""Drafts with a small model of any vocabulary, which sees only the end of the conversation.

It reads nothing until it is asked for a draft, and then at most half of its window. So it delays no first token, a
long prompt costs it no more than a short one, and it has no state to store.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from speculative.drafters.base import GoesOn, Guess, ModelDrafter, always
from speculative.drafters.materials import Materials
from speculative.drafters.model_guess import DraftLimits, Leaders, unlikely_for_all
from speculative.drafters.translation import Continuation, Translation, translation_between
from speculative.errors import LoadError
from speculative.llama.context import Context
from speculative.llama.vocabulary import Vocabulary
from speculative.prefix import UNSETTLED, common_prefix
from speculative.sequence import Blob, Sequence
from speculative.target import Span

# In another vocabulary, a guess may take several of the model's tokens. A draft gets so many beyond one for each.
_SPARE_PASSES = 2
# A character has at most this many bytes.
_CHARACTER = 4


@dataclass
class _Window:
    # The model's own tokens for the target's first `seen`, or for the end of them.
    seen: int = 0
    tokens: list[int] = field(default_factory=list)
    # What its memory holds: some of those, and then its last draft.
    held: list[int] = field(default_factory=list)
    # A recurrent model cannot forget its guesses, so it goes back to this length and state.
    checkpoint: tuple[int, Blob] = (0, b"")


class DraftModelDrafter(ModelDrafter):
    name = "draft-simple"

    def __init__(self, context: Context, translation: Translation, limits: DraftLimits) -> None:
        self._context = context
        self._traits = traits = context.traits
        self._translation = translation
        self._limits = limits
        cells = traits.n_ctx // traits.n_seq
        self.n_max = min(limits.n_max, cells // 2)
        self._size = cells - self.n_max - _SPARE_PASSES
        self._windows = [_Window() for _ in range(traits.n_seq)]

    def begin(self, sequence: Sequence) -> None:
        self._windows[sequence.id] = _Window()
        self._context.trim(sequence.id, 0)

    end = begin

    def unread(self, sequence: Sequence) -> int:
        window = self._windows[sequence.id]
        return min(len(sequence.tokens), self._size // 2) if self._starts_anew(sequence) else _unseen(sequence, window)

    def propose_all(self, limits: Mapping[Sequence, int], goes_on: GoesOn = always) -> dict[Sequence, list[Guess]]:
        most = {each: min(limits[each], self.n_max) for each in sorted(limits, key=lambda each: each.id)}
        drafts = {each: draft for each in most if most[each] and (draft := self._continuation(each))}
        inputs = {each: self._catch_up(each.id, draft.context, len(drafts)) for each, draft in drafts.items()}
        unlikely = unlikely_for_all((draft.context for draft in drafts.values()), self._traits.n_vocab)
        while inputs:
            spans = [Span(each.id, len(self._windows[each.id].held), tokens, 1) for each, tokens in inputs.items()]
            for sequence, rows in zip(list(inputs), self._context.evaluate(spans, None, unlikely), strict=True):
                held, draft = self._windows[sequence.id].held, drafts[sequence]
                held += inputs.pop(sequence)
                token = draft.take(Leaders.of(rows).foreseen(sequence, len(draft.guesses), self._translation.in_target))
                passes = 1 + len(held) - len(draft.context)
                if token is not None and passes - _SPARE_PASSES <= len(draft.guesses) < most[sequence]:
                    inputs[sequence] = [token]
            if inputs and not goes_on({each: drafts[each].guesses for each in inputs}):
                break
        return {
            each: self._limits.complete(drafts[each].guesses[: most[each]]) if each in drafts else [] for each in limits
        }

    def close(self) -> None:
        self._context.close()

    def _starts_anew(self, sequence: Sequence) -> bool:
        window = self._windows[sequence.id]
        unseen = _unseen(sequence, window)
        return not window.seen or unseen > self._size // 2 or len(window.tokens) + unseen > self._size

    def _continuation(self, sequence: Sequence) -> Continuation | None:
        window, translation, tokens = self._windows[sequence.id], self._translation, sequence.tokens
        anew = self._starts_anew(sequence)
        # For a new window, this only finds out whether the text ends inside a character.
        kept, unseen = ([], tokens[-_CHARACTER:]) if anew else (window.tokens, tokens[window.seen :])
        own = translation.extended(kept, unseen)
        if own is None:
            return None
        window.tokens = translation.opening(tokens, self._size // 2) if anew or len(own) > self._size else own
        window.seen = len(tokens)
        return translation.continuation(window.tokens, tokens) if window.tokens else None

    def _catch_up(self, seq: int, tokens: list[int], sharing: int) -> list[int]:
        """Bring its memory near the end of `tokens`, and return the rest, for a pass that so many sequences share."""
        window, recurrent = self._windows[seq], self._traits.recurrent
        self._go_back(seq, min(common_prefix(window.held, tokens), len(tokens) - 1))
        # A recurrent model is saved before the last tokens, which may be split in another way next time.
        rest = min(UNSETTLED if recurrent else len(tokens), self._traits.n_batch // sharing)
        while chunk := tokens[len(window.held) : max(0, len(tokens) - rest)][: self._traits.n_batch]:
            self._context.evaluate([Span(seq, len(window.held), chunk, 0)])
            window.held += chunk
        if recurrent and window.checkpoint[0] != len(window.held):
            window.checkpoint = len(window.held), self._context.save(seq, partial=True)
        return tokens[len(window.held) :]

    def _go_back(self, seq: int, length: int) -> None:
        window = self._windows[seq]
        if self._traits.recurrent:
            saved, state = window.checkpoint
            length = saved if 0 < saved <= length and self._context.load(seq, state, partial=True) else 0
            window.checkpoint = length, state
        self._context.trim(seq, length)
        del window.held[length:]


def _unseen(sequence: Sequence, window: _Window) -> int:
    return len(sequence.tokens) - window.seen


def make(materials: Materials) -> ModelDrafter | None:
    models, settings = materials.models, materials.settings
    if models and models.draft:
        limits = replace(DraftLimits.of(settings), n_max=settings.longest_model_draft)
        translation = translation_between(materials.vocabulary, Vocabulary(models.draft), limits)
        return DraftModelDrafter(models.make_context(models.draft, None), translation, limits)
    if settings.wants(DraftModelDrafter.name):
        raise LoadError("--spec-type draft-simple needs a draft model (-md) that can write text by itself.")
    return None
