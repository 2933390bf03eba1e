"""Where context checkpoints go, and which are dropped when there are too many.

A checkpoint is worth the tokens since the one before it, times the weight of the places that would resume from it.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

from server.cache.index import MIN_GAIN

# Prompt lengths at which a later prompt may part from this one, each with its weight.
Places = Mapping[int, float]

LIKELY = 1000.0
BOUNDARY = 1.0
# A prompt can also part where nothing foretold it.
ANYWHERE = 0.25

# Distances between checkpoints where there is no boundary: in a long message, and in a reply.
PROMPT_STRIDE = 2048
REPLY_STRIDE = 128
# One text is often sent again with another question at its end, and no boundary between the two.
QUESTION_LENGTHS = (64, 256)
# CPU kernels take rows four at a time.
ROW_GROUP = 4


def likely_places(prompt_length: int, boundaries: Sequence[int]) -> dict[int, float]:
    """The first boundaries end the tools and the system text; the last start the newest message and the reply."""
    inside = [boundary for boundary in boundaries if MIN_GAIN <= boundary < prompt_length]
    likely = [*inside[:2], *inside[-2:]]
    if not inside or prompt_length - inside[-1] > MIN_GAIN:
        # Text that is appended to a prompt can change how its last few tokens are split.
        likely.append(max(0, prompt_length - ROW_GROUP))
    questions = [prompt_length - length for length in QUESTION_LENGTHS if length < prompt_length]
    return dict.fromkeys(questions, ANYWHERE) | dict.fromkeys(inside, BOUNDARY) | dict.fromkeys(likely, LIKELY)


def plan_marks(places: Places, start: int, end: int, *, limit: int, n_ubatch: int, min_step: int = 0) -> list[int]:
    """The lengths at which to stop for a checkpoint, when a prompt is read from `start` to `end`."""
    marks = [start]
    for place in sorted(place for place in places if start < place < end):
        stride = max(PROMPT_STRIDE, n_ubatch, min_step)
        while place - marks[-1] > stride * 1.5:
            marks.append(marks[-1] + stride)
        gap = place - marks[-1]
        if places[place] >= LIKELY and gap >= MIN_GAIN:
            marks.append(place)
        elif gap >= max(MIN_GAIN if places[place] >= BOUNDARY else REPLY_STRIDE, min_step):
            marks.append(place - gap % ROW_GROUP)
    # Each stop costs an extra pass and a copy, 1 to 2% of a whole micro-batch. With fewer, middle turns go without.
    stops = max(2, 4 * (end - start) // n_ubatch)
    return thin(marks[1:], places, min(limit, stops), floor=start)


def align_marks(marks: Sequence[int], places: Places, start: int, chunk: int) -> list[int]:
    """For a machine on which each pass is costly: all but the likeliest marks move back to where a pass ends anyway."""
    aligned = [start]
    for mark in marks:
        moved = mark if places.get(mark, 0) >= LIKELY else mark - (mark - aligned[-1]) % chunk
        if moved > aligned[-1]:
            aligned.append(moved)
    return aligned[1:]


def affordable(seconds_each: float, seconds: float, wanted: int) -> int:
    """How many checkpoints can be copied in so many seconds. A large window's can take as long as a batch."""
    return min(wanted, int(seconds / seconds_each)) if seconds_each else wanted


def thin(lengths: Sequence[int], places: Places, limit: int, floor: int = 0) -> list[int]:
    """The `limit` lengths that save most work. State at `floor` is at hand without any of them."""
    kept = list(lengths)
    if len(kept) <= limit:
        return kept
    weights = [ANYWHERE] * len(kept)
    for place, weight in places.items():
        if index := bisect_right(kept, place):
            weights[index - 1] += weight
    while len(kept) > limit:
        worth = [(after - before) * w for (before, after), w in zip(pairwise([floor, *kept]), weights, strict=True)]
        least = worth.index(min(worth))
        del kept[least]
        orphaned = weights.pop(least)
        if least:
            weights[least - 1] += orphaned
    return kept
