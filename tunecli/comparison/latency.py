"""The one timer of whole models, on any target: variants of a plan, or another runtime's session.

A machine's speed drifts, so the variants take turns. A round is one turn of each, and every figure
is a median.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tunecli.measure.timing import time_in_turn
from tunecli.ops.task import Array
from tunecli.runtime.model import Model

Feed: TypeAlias = Mapping[str, Any]
Stopwatch: TypeAlias = Callable[[], Any]
"""Runs a variant once. It gives the seconds, or an array of those of each step or call."""

_BURST_S = 0.1
_LEAST_ROUNDS = 3
_IDLE_WINDOW_S = 0.01
_LONGEST_PAUSE_S = 0.5
_SHORTEST_S = 1e-9
"""A kernel that does next to nothing may read as zero on a coarse clock."""


@dataclass(frozen=True)
class Turn:
    """One variant's part of a round."""

    stopwatch: Stopwatch
    burst_s: float = 0.0
    """How long it goes on running. It always runs once."""
    cold_s: float = 0.0
    """A first run that is shorter than this only wakes the threads and fills the caches."""
    after_idle: bool = False
    """Whether to wait for another runtime's threads, which spin after a run and take the cores."""


@dataclass(frozen=True)
class Latency:
    rounds: tuple[tuple[Any, ...], ...]
    """What the stopwatch gave for each run of each round."""

    @property
    def samples(self) -> list[Any]:
        return [sample for samples in self.rounds for sample in samples]

    @property
    def by_round(self) -> Array:
        """Variants were timed next to each other at equal positions of the first axis."""
        return np.maximum([np.median(samples, axis=0) for samples in self.rounds], _SHORTEST_S)

    @property
    def median_s(self) -> float:
        return float(np.median(self.samples))

    @property
    def p99_s(self) -> float:
        return float(np.percentile(self.samples, 99))


def time_turns(
    turns: Sequence[Turn],
    seconds: float,
    least_rounds: int = _LEAST_ROUNDS,
    most_rounds: float = math.inf,
) -> list[Latency]:
    """The least rounds, and as many more as fit in the time."""
    timed = time_in_turn(
        [partial(_take, turn) for turn in turns],
        seconds,
        time.perf_counter,
        least_rounds=least_rounds,
        most_rounds=most_rounds,
    )
    return list(map(Latency, timed))


def interleave(runs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Latency]:
    """Time functions that may each have threads of their own, by the wall clock."""
    burst_s, rivals = min(_BURST_S, seconds / _LEAST_ROUNDS / len(runs)), len(runs) > 1
    if not rivals:
        next(iter(runs.values()))()
    turns = [
        Turn(partial(wall_time, run), burst_s, math.inf if rivals else 0.0, after_idle=rivals)
        for run in runs.values()
    ]
    return dict(zip(runs, time_turns(turns, seconds), strict=True))


def wall_time(run: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def step_times(model: Model, feed: Feed) -> Array:
    """The seconds of each kernel and fallback, by the device's own clock."""
    return np.array([step.time_s for step in model.profile(feed)])


def wait_until_idle() -> None:
    for _ in range(round(_LONGEST_PAUSE_S / _IDLE_WINDOW_S)):
        before = time.process_time()
        time.sleep(_IDLE_WINDOW_S)
        if time.process_time() - before < _IDLE_WINDOW_S / 10:
            return


def _take(turn: Turn) -> tuple[Any, ...]:
    if turn.after_idle:
        wait_until_idle()
    start = time.perf_counter()
    samples = [turn.stopwatch()]
    if (now := time.perf_counter()) - start < turn.cold_s:
        start, samples = now, [turn.stopwatch()]
    while time.perf_counter() - start < turn.burst_s:
        samples.append(turn.stopwatch())
    return tuple(samples)
