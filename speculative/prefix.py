"""Where two token sequences part."""

from collections.abc import Sequence

# Text that is appended can change how so many of the last tokens are split.
UNSETTLED = 4
_BLOCK = 256


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    # Whole blocks are compared in C, which is many times quicker than a loop over tokens.
    for start in range(0, length, _BLOCK):
        end = min(start + _BLOCK, length)
        if tuple(first[start:end]) != tuple(second[start:end]):
            return next(at for at in range(start, end) if first[at] != second[at])
    return length
