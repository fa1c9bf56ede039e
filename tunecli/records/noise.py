"""Which of several things that were timed in turn is really the fastest."""

import math
from collections.abc import Sequence
from statistics import median

_LEAST_GAIN = 0.01
_LEAST_ROUNDS = 5
_BLIND_GAIN = 0.1
"""The gain that is asked for where the rounds are too few to show the noise."""


def pick_winner(samples_s: Sequence[Sequence[float]]) -> int:
    """The place of the fastest among those that beat the first, or else of the first."""
    incumbent_s = samples_s[0]
    gains = {
        place: median(_gains(times_s, incumbent_s))
        for place, times_s in enumerate(samples_s)
        if beats(times_s, incumbent_s) and median(times_s) < median(incumbent_s)
    }
    return max(gains, key=gains.__getitem__, default=0)


def beats(challenger_s: Sequence[float], incumbent_s: Sequence[float]) -> bool:
    """Judged on each round's ratio, in which the machine's drift cancels. Times are positive."""
    gains = _gains(challenger_s, incumbent_s)
    if len(gains) < _LEAST_ROUNDS:
        return min(gains, default=0.0) > _BLIND_GAIN
    gain = median(gains)
    # The standard error of a median, from a deviation that one wild sample cannot move.
    error = 1.86 * median(abs(one - gain) for one in gains) / math.sqrt(len(gains))
    return gain > max(_LEAST_GAIN, 2 * error)


def _gains(challenger_s: Sequence[float], incumbent_s: Sequence[float]) -> list[float]:
    return [math.log(old / new) for new, old in zip(challenger_s, incumbent_s, strict=False)]
