"""How many samples a kernel gets, and in what order."""

import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

Sampler: TypeAlias = Callable[[], float]
Samples: TypeAlias = tuple[float, ...]
Clock: TypeAlias = Callable[[], float]

_LOSES_ABOVE = (1.5, 1.25, 1.08, 1.04, 1.0, 1.0, 0.0)
"""After each round, the ratio to the yardstick above which more samples would change nothing."""
_ROUNDS_ALONE = 5
_TRIAL_S = 0.25
_FEWEST_FINAL_ROUNDS = 3
_MOST_FINAL_ROUNDS = 60


def time_trial(
    candidate: Sampler, yardstick: Sampler | None, clock: Clock = time.monotonic
) -> tuple[Samples, Samples]:
    """Samples of both, in turn. Only a candidate that might win gets many."""
    began, ours, theirs = clock(), [], []
    for limit in _LOSES_ABOVE if yardstick else _LOSES_ABOVE[:_ROUNDS_ALONE]:
        ours.append(candidate())
        if yardstick:
            theirs.append(yardstick())
            # One disturbed sample can only be too slow, so a candidate is judged by its best.
            if min(ours) > limit * min(theirs):
                break
        if len(ours) > 1 and clock() - began > _TRIAL_S:
            break
    return tuple(ours), tuple(theirs)


def time_in_turn(
    samplers: Sequence[Sampler], duration_s: float, clock: Clock = time.monotonic
) -> list[Samples]:
    """Equally many samples of each. The order rotates, so that none always follows another."""
    began, rounds = clock(), 0
    samples: list[list[float]] = [[] for _ in samplers]
    while rounds < _FEWEST_FINAL_ROUNDS or clock() - began < duration_s:
        for turn in range(len(samplers)):
            which = (rounds + turn) % len(samplers)
            samples[which].append(samplers[which]())
        rounds += 1
        if rounds == _MOST_FINAL_ROUNDS:
            break
    return [tuple(one) for one in samples]
