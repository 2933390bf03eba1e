"""What a pass costs here and now, learnt from the passes themselves.

    log seconds = log of a typical CPU's curve + level + sum of weight * feature

The level follows the machine's speed and load. The features bend the curve, so a pass of one size also teaches the
price of sizes that were never tried. A Kalman filter tracks both: it credits each error to whatever is least
certain, and lets certainty fade, so that no estimate is final.
"""

import math
import os
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from speculative.policy.base import PassShape

Seconds = NDArray[np.float64]

# Places in the state. The features that depend on the rows alone follow.
_LEVEL, _SEQUENCES, _DEPTH, _DEPTH_ROWS, _ROWS = range(5)
# What each further row adds on the typical curve.
_SLOPE = 0.25
# Sizes up to here each have a correction of their own.
_SMALL = 16
# The share of certainty that is lost in each pass.
_FADE = 1e-3
_CALIBRATION_NOISE, _LEAST_NOISE = 0.08, 0.03
# A pass that is this many deviations off is a surprise, and is believed only when it happens again.
_SURPRISE = 3.0
# Believed surprises in both directions within so many passes mean that the shape is wrong, and not just the load.
_SEESAW = 30
# How long a size must go untried, in multiples of its own price, until its extra cost is offered at half.
# Trying sizes again then costs at most about one part in this many.
_PATIENCE = 150.0
# A size that was never tried starts as if it had waited this long. One that cost what was expected waits longer.
_NEVER_TRIED, _CONFIRMED = 25.0, -200.0


def _row_features(rows: Seconds, typical: Seconds) -> list[tuple[Seconds, float]]:
    """Each feature's value by rows, and its weight's deviation before any pass."""
    octaves = np.log2(np.maximum(rows, 1))
    # From some size on, other kernels take over, or experts move from the CPU to the GPU.
    offload = os.environ.get("GGML_OP_OFFLOAD_MIN_BATCH", "").strip()
    steps = {8, 16, 32, 64, 128, max(2, int(offload)) if offload.isdecimal() else 32}
    return [
        # With a weight of -1, rows are free.
        (np.log(typical), 0.3),
        # Some kernels multiply four rows at a time, and the rest one by one.
        ((rows % 4 - 1) / typical, 0.15),
        ((rows % 4 == 0) / typical, 0.15),
        *((np.clip(octaves - octave, 0, 1), 0.12) for octave in range(8)),
        *((np.where(rows >= start, 1.0, 0.0), 0.1) for start in sorted(steps)),
        *((1.0 * (rows == size), 0.04) for size in range(2, _SMALL + 1)),
    ]


def _deepness(depth: int) -> float:
    # Attention comes to rule every size alike, so depth's effect on the shape levels off. The level takes the rest.
    return 2 * depth / (depth + 4096)


class PriceCurve:
    def __init__(self, most_rows: int) -> None:
        self.most_rows = most_rows
        self.known = False
        rows = np.arange(most_rows + 1.0)
        self._typical = 1 + _SLOPE * (rows - 1)
        self._rows_share = 1 - 1 / self._typical
        values, deviations = zip(*_row_features(rows, self._typical), strict=True)
        self._features = np.stack(values, axis=1)
        self._doubt = np.diag(np.square([0.5, 0.08, 0.4, 0.25, *deviations]))
        self._covariance = self._doubt.copy()
        self._weights = np.zeros(len(self._doubt))
        self._noise = _CALIBRATION_NOISE**2
        # By rows, and under 0 for the last pass of any size: 1 if it was a slow surprise, -1 if a quick one.
        self._surprises: dict[int, int] = {}
        # The sign of the last surprise that was believed, times the passes for which it still counts.
        self._believed = 0
        # Time is counted in one-row passes, so that a change of load does not move it.
        self._now, self._plain_due = 0.0, _PATIENCE
        # Sizes whose prices go together: an octave, but among the small ones the multiples of four are apart.
        self._groups = np.array([2 * n.bit_length() + (n % 4 == 0 and n < _SMALL) for n in range(most_rows + 1)])
        # For each group, when one of its sizes was last tried.
        self._tried = np.zeros(self._groups.max() + 1)
        self._head_start = np.full(len(self._tried), _NEVER_TRIED)

    @property
    def needs_plain_pass(self) -> bool:
        """Passes with drafts cannot tell whether rows cost more or the whole machine is slower. One with none can."""
        return self._now >= self._plain_due

    def calibrate(self, seconds: Mapping[int, float]) -> None:
        """Start from the best times of some sizes on an empty context."""
        for rows in sorted(seconds):
            if seconds[rows] > 0:
                self._correct(*self._compare(PassShape(rows, rows, 1, 0), seconds[rows]), _CALIBRATION_NOISE**2)
                self._head_start[self._groups[rows]] = 0
        # Beyond them, twice the rows cost at most twice as much.
        rows = max(seconds, default=self.most_rows)
        while self.known and 2 * rows <= self.most_rows:
            features, error = self._compare(PassShape(2 * rows, 2 * rows, 1, 0), 2 * self.expected()[rows])
            self._correct(features, min(error, 0), _CALIBRATION_NOISE**2)
            rows *= 2
        # Work may start much later, and under another load.
        self._covariance[_LEVEL, _LEVEL] += 0.3**2

    def expected(self, sequences: int = 1, depth: int = 0) -> Seconds:
        """Seconds by rows. No rows cost nothing."""
        weights, deepness = self._weights, _deepness(depth)
        # Unlike `@`, einsum never wakes BLAS's threads, which would spin on the cores that the model needs.
        bend = (
            np.einsum("rf,f->r", self._features, weights[_ROWS:]) + weights[_DEPTH_ROWS] * deepness * self._rows_share
        )
        level = weights[_LEVEL] + weights[_SEQUENCES] * math.log2(sequences) + weights[_DEPTH] * deepness
        seconds: Seconds = self._typical * np.exp(bend + level)
        seconds[0] = 0
        return seconds

    def hopeful(self, sequences: int, depth: int) -> Seconds:
        """The same, but sizes that have long gone untried look cheaper, so a bad estimate cannot keep itself."""
        seconds = self.expected(sequences, depth)
        sizes, groups = seconds[1:], self._groups[1:]
        waited = np.maximum((self._now - self._tried[groups]) * sizes[0] / sizes + self._head_start[groups], 0)
        sizes -= np.maximum(sizes - seconds[min(sequences, self.most_rows)], 0) * waited / (waited + _PATIENCE)
        return seconds

    def observe(self, shape: PassShape, seconds: float, resizing: float = 0.0) -> None:
        """`resizing` is the seconds for a change of size. Trying another size takes two, and is done more seldom."""
        if not (seconds > 0 and 0 < shape.rows <= self.most_rows):
            return
        self._covariance += _FADE * (self._doubt - self._covariance)
        features, error = self._compare(shape, seconds)
        bound = _SURPRISE * math.sqrt(self._noise + features @ self._covariance @ features)
        surprise = int(error > bound) - int(error < -bound)
        believed = surprise != 0 and surprise in (self._surprises.get(0), self._surprises.get(shape.rows))
        self._surprises[0] = self._surprises[shape.rows] = surprise
        self._noise = max(_LEAST_NOISE**2, self._noise + 0.03 * (min(error**2, 4 * self._noise) - self._noise))

        length = self._typical[shape.rows] * math.exp(features[_DEPTH_ROWS:] @ self._weights[_DEPTH_ROWS:])
        self._now += length / (1 + 2 * resizing * length / seconds)
        self._believed -= (self._believed > 0) - (self._believed < 0)
        group = self._groups[shape.rows]
        if believed:
            # The load has changed, unless this size's price was an old guess anyway.
            stale = shape.rows > 1 and self._now - self._tried[group] > 20 * length
            if stale or self._believed * surprise < 0:
                self._covariance += self._doubt * min(error**2, 1)
            self._head_start[:] = _NEVER_TRIED
            self._covariance[_LEVEL, _LEVEL] += error**2
            self._believed, self._plain_due = surprise * _SEESAW, self._now
        if shape.rows == shape.sequences and (believed or not surprise):
            self._plain_due = self._now + _PATIENCE * length
        # One slow pass is most likely another process's doing, and one quick one wants a second look.
        odd = not believed and (surprise != 0 or error > _SURPRISE * math.sqrt(self._noise))
        if not odd:
            self._tried[group], self._head_start[group] = self._now, 0 if believed else _CONFIRMED
        self._correct(features, error, error**2 if odd else self._noise)

    def _compare(self, shape: PassShape, seconds: float) -> tuple[Seconds, float]:
        """A pass's features, and the logarithm of its real price over the expected one."""
        deepness = _deepness(shape.depth)
        setting = [1.0, math.log2(shape.sequences), deepness, deepness * self._rows_share[shape.rows]]
        features = np.concatenate([setting, self._features[shape.rows]])
        error = math.log(seconds / self._typical[shape.rows]) - float(features @ self._weights)
        if self.known:
            return features, error
        self.known, self._weights[_LEVEL] = True, error
        return features, 0.0

    def _correct(self, features: Seconds, error: float, noise: float) -> None:
        spread = self._covariance @ features
        gain = spread / (features @ spread + noise)
        self._covariance -= gain[:, None] * spread
        self._weights += gain * error
