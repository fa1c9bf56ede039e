"""Timing several things in turn, so that the machine's drift falls on all of them alike."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import TypeAlias, TypeVar

Sample = TypeVar("Sample")
Sampler: TypeAlias = Callable[[], float]
Samples: TypeAlias = tuple[float, ...]
Clock: TypeAlias = Callable[[], float]

_LOSES_ABOVE = (1.5, 1.25, 1.08, 1.04, 1.0, 1.0, 0.0)
"""After each round, the ratio to the yardstick above which more samples would change nothing."""
_ROUNDS_ALONE = 5
TRIAL_S = 0.25
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 60


def time_in_turn(
    samplers: Sequence[Callable[[], Sample]],
    duration_s: float,
    clock: Clock = time.monotonic,
    *,
    least_rounds: int = _LEAST_ROUNDS,
    most_rounds: float = _MOST_ROUNDS,
) -> list[tuple[Sample, ...]]:
    """Equally many samples of each: the least rounds, and as many more as fit in the time."""
    began, rounds = clock(), []
    for samples in _rounds(samplers):
        rounds.append(samples)
        next_end_s = (clock() - began) * (1 + 1 / len(rounds))
        if len(rounds) >= least_rounds and (next_end_s > duration_s or len(rounds) >= most_rounds):
            break
    return list(zip(*rounds, strict=True))


def time_trial(
    candidate: Sampler,
    yardstick: Sampler | None,
    clock: Clock = time.monotonic,
    most_s: float = TRIAL_S,
) -> tuple[Samples, Samples]:
    """Samples of both, in turn. Only a candidate that might win gets many."""
    began, ours, theirs = clock(), [], []
    limits = _LOSES_ABOVE if yardstick else _LOSES_ABOVE[:_ROUNDS_ALONE]
    rounds = _rounds([candidate, yardstick] if yardstick else [candidate])
    for limit, (sample, *beside) in zip(limits, rounds, strict=False):
        ours.append(sample)
        theirs += beside
        # One disturbed sample can only be too slow, so a candidate is judged by its best.
        if theirs and min(ours) > limit * min(theirs):
            break
        if len(ours) > 1 and clock() - began > most_s:
            break
    return tuple(ours), tuple(theirs)


def _rounds(samplers: Sequence[Callable[[], Sample]]) -> Iterator[list[Sample]]:
    """A sample of each, without end. They take turns at going first."""
    places = range(len(samplers))
    for number in count():
        order = ((number + place) % len(samplers) for place in places)
        taken = {place: samplers[place]() for place in order}
        yield [taken[place] for place in places]
