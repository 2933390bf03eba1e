"""The program that compiles a grammar on trial. It imports next to nothing, and so starts quickly."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from server import confined

_BYTES = LLTokenizer("byte")
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)


def takes_a_step(lark: str) -> bool:
    matcher = LLMatcher(_BYTES, lark, log_level=0, limits=_LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()
    return not matcher.is_error()


if __name__ == "__main__":
    confined.answer(takes_a_step)
