"""What a pass costs here and now, learnt from the passes themselves.

    seconds = unit * (1 + sum of weight * feature)

`unit` is a one-row pass under the present load. The features describe the curve's shape, so a pass of one size also
teaches the price of sizes that were never tried. A Kalman filter tracks both: it credits each error to whatever
is least certain, and lets certainty fade, so that no estimate is final.
"""

import math
import os
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from speculative.policy.base import PassShape

Seconds = NDArray[np.float64]

# Places in the state. The features that depend on the rows alone follow.
_UNIT, _SEQUENCES, _DEPTH, _DEPTH_ROWS, _ROWS = range(5)
# Sizes up to here each have a correction of their own.
_SMALL = 16
_CHEAPEST = 0.5
# The share of certainty that is lost in each pass.
_FADE = 1e-3
_CALIBRATION_NOISE = 0.08
_LEAST_NOISE = 0.03
# A pass that is this many deviations off is a surprise, and is believed only when it happens again.
_SURPRISE = 3.0
# How long a size must go untried, in multiples of its own price, until its extra cost is offered at half.
# Trying sizes again then costs at most about one part in this many.
_PATIENCE = 150.0


def _row_features(most_rows: int) -> list[tuple[Seconds, float, float]]:
    """Each feature's value by rows, and its weight's mean and deviation before any pass."""
    rows = np.arange(most_rows + 1.0)
    features = [
        (rows - 1, 0.25, 0.25),
        # Some kernels multiply four rows at a time, and the rest one by one.
        (rows % 4 - 1, 0.0, 0.15),
        (1.0 * (rows % 4 == 0), 0.0, 0.15),
    ]
    # From some size on, other kernels take over, or experts move from the CPU to the GPU.
    offload = os.environ.get("GGML_OP_OFFLOAD_MIN_BATCH", "").strip()
    for start in sorted({8, 16, 32, 64, 128, max(2, int(offload)) if offload.isdecimal() else 32}):
        features += [(rows * (rows >= start), 0.0, 0.03), (1.0 * (rows >= start), 0.0, 0.02 * start)]
    return features + [(1.0 * (rows == size), 0.0, 0.05 * math.sqrt(size)) for size in range(2, _SMALL + 1)]


def _deepness(depth: int) -> float:
    # Attention comes to rule every size alike, so depth's effect on the shape levels off. The unit takes the rest.
    return 4 * depth / (depth + 8192)


class PriceCurve:
    def __init__(self, most_rows: int) -> None:
        self.most_rows = most_rows
        values, means, deviations = zip(*_row_features(most_rows), strict=True)
        self._features = np.stack(values, axis=1)
        self._weights = np.array([0.0, 0.0, 0.0, 0.0, *means])
        self._doubt = np.diag(np.square([0.5, 0.08, 0.3, 0.08, *deviations]))
        self._covariance = self._doubt.copy()
        self._unit = 0.0
        self._noise = _CALIBRATION_NOISE**2
        # By rows, and under 0 for the last pass of any size: 1 if it was a slow surprise, -1 if a quick one.
        self._surprises: dict[int, int] = {}
        # Time in units, and for each octave of sizes when a pass last cost what was expected.
        self._now = 0.0
        self._octaves = np.array([rows.bit_length() for rows in range(most_rows + 1)])
        self._confirmed = np.full(most_rows.bit_length() + 1, -_PATIENCE)

    @property
    def known(self) -> bool:
        return self._unit > 0

    def calibrate(self, seconds: Mapping[int, float]) -> None:
        """Start from the best times of some sizes on an empty context."""
        for rows in sorted(seconds):
            if seconds[rows] > 0:
                gradient, ratio = self._compare(PassShape(rows, rows, 1, 0), seconds[rows])
                self._correct(gradient, ratio - 1, (_CALIBRATION_NOISE * ratio) ** 2)
                self._confirmed[self._octaves[rows]] = self._now
        # Work may start much later, and under another load.
        self._covariance[_UNIT, _UNIT] += 0.3**2

    def expected(self, sequences: int = 1, depth: int = 0) -> Seconds:
        """Seconds by rows. No rows cost nothing."""
        return self._in_seconds(self._shape(sequences, depth))

    def hopeful(self, sequences: int, depth: int) -> Seconds:
        """The same, but sizes that have long gone untried look cheaper, so a bad estimate cannot keep itself."""
        shape = self._shape(sequences, depth)
        idle = (self._now - self._confirmed[self._octaves]) / shape
        plain = shape[min(sequences, self.most_rows)]
        return self._in_seconds(shape - np.maximum(shape - plain, 0) * idle / (idle + _PATIENCE))

    def observe(self, shape: PassShape, seconds: float) -> None:
        if not (seconds > 0 and 0 < shape.rows <= self.most_rows):
            return
        self._covariance += _FADE * (self._doubt - self._covariance)
        self._weights[1 - _SMALL :] *= 1 - _FADE
        gradient, ratio = self._compare(shape, seconds)
        self._now += seconds / self._unit / ratio
        octave = self._octaves[shape.rows]
        bound = _SURPRISE * math.sqrt(self._noise + gradient @ self._covariance @ gradient)
        error = math.log(ratio)
        surprise = int(error > bound) - int(error < -bound)
        again = surprise != 0 and surprise in (self._surprises.get(0), self._surprises.get(shape.rows))
        self._surprises[0] = self._surprises[shape.rows] = surprise
        self._noise = max(_LEAST_NOISE**2, self._noise + 0.03 * (min(error**2, 4 * self._noise) - self._noise))

        if again:
            # The load has changed, unless this size's price was an old guess anyway.
            self._covariance[_UNIT, _UNIT] += min(error**2, 1)
            if shape.rows > 1 and (self._now - self._confirmed[octave]) * self._unit * ratio > 10 * seconds:
                self._covariance += self._doubt
        elif surprise:
            # One slow pass is most likely another process. Nothing but a wrong price makes a pass quick.
            ratio = math.exp(bound / _SURPRISE if surprise > 0 else -bound)
        if surprise >= 0:
            self._confirmed[octave] = self._now
        self._correct(gradient, ratio - 1, self._noise)

    def _shape(self, sequences: int, depth: int) -> Seconds:
        weights, deepness = self._weights, _deepness(depth)
        # Unlike `@`, einsum never wakes BLAS's threads, which would spin on the cores that the model needs.
        shape: Seconds = np.einsum("rf,f->r", self._features, weights[_ROWS:])
        shape += 1 + weights[_SEQUENCES] * math.log2(sequences) + weights[_DEPTH] * deepness
        shape += weights[_DEPTH_ROWS] * deepness * self._features[:, 0]
        # However the weights extrapolate, more rows are not free.
        np.maximum(shape, _CHEAPEST + self._features[:, 0] / 256, out=shape)
        return shape

    def _in_seconds(self, shape: Seconds) -> Seconds:
        seconds = shape * (self._unit or 1.0)
        seconds[0] = 0
        return seconds

    def _compare(self, shape: PassShape, seconds: float) -> tuple[Seconds, float]:
        """How the expected price moves, relatively, with each part of the state; and the real one over it."""
        deepness = _deepness(shape.depth)
        setting = [0.0, math.log2(shape.sequences), deepness, deepness * (shape.rows - 1)]
        features = np.concatenate([setting, self._features[shape.rows]])
        price = max(1 + float(features @ self._weights), _CHEAPEST / 4)
        self._unit = self._unit or seconds / price
        gradient = features / price
        gradient[_UNIT] = 1
        return gradient, seconds / (self._unit * price)

    def _correct(self, gradient: Seconds, error: float, noise: float) -> None:
        spread = self._covariance @ gradient
        gain = spread / (gradient @ spread + noise)
        self._covariance -= np.outer(gain, spread)
        change = gain * min(error, 1.5)
        self._unit *= max(1 + float(change[_UNIT]), 0.1)
        self._weights[_UNIT + 1 :] += change[_UNIT + 1 :]
