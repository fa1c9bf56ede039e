"""When a calibrated activation gives up its calibrated scale for one from the call's own data.

The calibrated gains make a float a number of *steps*. A tensor's *range* is three float32, which
say how those were then stored:

0   the steps in one stored level, which is 1 unless the tensor was rescaled
1   the zero point
2   1 if the top level stands for NaN, and otherwise 0

Kernels take the same decisions in `schedules/cpu/rescaling.py`.
"""

import numpy as np

from tunecli.ops.quantisation import TOPS, steps_from_zero
from tunecli.ops.task import Array

RANGE_SIZE = 3
LEAST_USED = {"uint8": 64, "uint16": 512}
"""A tensor that spreads over fewer steps is rescaled, since rounding would lose too much of it."""
SPARE_LEVELS = 2
"""Of a rescaled tensor. One is for NaN, and one for rounding the zero point."""
MOST_STEPS, LEAST_FACTOR = 1e25, 1e-20
"""A larger value counts as NaN, like an infinity. Within these, no later gain overflows."""
CLIPPED_WEIGHT = 3.0
"""Rounding errs by 1/12 of a squared step, and clipping by about 1/4 of the squared overshoot."""


def stored_with_range(
    steps: Array, zero: Array, dtype: str, *, may_clip: bool
) -> tuple[Array, Array]:
    """The stored levels, and their range.

    With `may_clip`, a few values stay clipped where that errs less than rounding the others does.
    """
    top, lost, calibrated_zero = TOPS[dtype], ~(np.abs(steps) < MOST_STEPS), float(zero[0])
    steps = np.where(lost, 0, steps)
    levels = steps_from_zero(steps, zero, dtype) + zero
    low, high = float(steps.min(initial=0)), float(steps.max(initial=0))
    under, over = max(-low - calibrated_zero, 0), max(high + calibrated_zero - top, 0)
    clipped = np.count_nonzero(levels == 0) * under**2 + np.count_nonzero(levels == top) * over**2
    too_wide = max(under, over) > 0.5 and (not may_clip or CLIPPED_WEIGHT * clipped > steps.size)
    if not (lost.any() or too_wide or 0 < high - low < LEAST_USED[dtype]):
        return levels, np.array([1, calibrated_zero, 0])
    factor = max((high - low) / (top - SPARE_LEVELS), LEAST_FACTOR)
    new_zero = np.ceil(-low / factor)
    levels = np.where(lost, top, np.rint(steps / factor) + new_zero)
    return levels, np.array([factor, new_zero, lost.any()])


def steps_of(levels: Array, found_range: Array, dtype: str) -> Array:
    """What stored levels stand for."""
    factor, zero, marked = found_range
    steps = (levels.astype(np.float64) - zero) * factor
    return np.where(levels == TOPS[dtype], np.nan, steps) if marked else steps
