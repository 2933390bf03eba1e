"""The program that compiles a grammar on trial. It imports next to nothing, and so starts quickly."""

from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from server import confined

_BYTES = LLTokenizer("byte")
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
# The first byte may be only a quote, and what is costly may lie behind it.
_STEPS = 4


def takes_first_steps(lark: str) -> bool:
    start = LLMatcher(_BYTES, lark, log_level=0, limits=_LIMITS)
    # Either choice of bytes might close the text at once, but not both.
    return not start.is_error() and all(_walks(start.deep_copy(), choose) for choose in (min, max))


def _walks(matcher: LLMatcher, choose: Callable[[list[int]], int]) -> bool:
    for _ in range(_STEPS):
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error() or not (allowed := [byte for byte in range(256) if mask >> byte & 1]):
            break
        matcher.consume_token(choose(allowed))
        if matcher.is_stopped():
            break
    return not matcher.is_error()


if __name__ == "__main__":
    confined.answer(takes_first_steps)
