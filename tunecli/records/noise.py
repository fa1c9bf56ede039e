"""Whether one of two things that were timed in turn is really the faster."""

import math
from collections.abc import Sequence
from statistics import median

_LEAST_GAIN = 0.01
_LEAST_ROUNDS = 5
_BLIND_GAIN = 0.1
"""The gain that is asked for where the rounds are too few to show the noise."""


def beats(challenger_s: Sequence[float], incumbent_s: Sequence[float]) -> bool:
    """Judged on each round's ratio, in which the machine's drift cancels. Times are positive."""
    gains = [math.log(old / new) for new, old in zip(challenger_s, incumbent_s, strict=False)]
    if len(gains) < _LEAST_ROUNDS:
        return min(gains, default=0.0) > _BLIND_GAIN
    gain = median(gains)
    # The standard error of a median, from a deviation that one wild sample cannot move.
    error = 1.86 * median(abs(one - gain) for one in gains) / math.sqrt(len(gains))
    return gain > max(_LEAST_GAIN, 2 * error)
