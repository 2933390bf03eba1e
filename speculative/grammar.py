"""Grammars that constrain what a decoder may pick."""

from speculative.llama.vocabulary import Vocabulary

# No vocabulary merges this character with what follows it.
_LEAD_IN = "\x02"


def tokenize_continuation(vocabulary: Vocabulary, text: str, *, parse_special: bool = False) -> list[int]:
    """Tokens for text that follows other text, so without the space that SentencePiece puts in front."""
    lead_in = len(vocabulary.tokenize(_LEAD_IN))
    return list(vocabulary.tokenize(_LEAD_IN + text, parse_special=parse_special)[lead_in:])
