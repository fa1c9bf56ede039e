"""Times whole models against each other, fairly, on a machine whose speed drifts."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tunecli.measure.timing import time_in_turn

_BURST_S = 0.1
_LEAST_ROUNDS = 3
_IDLE_WINDOW_S = 0.01
_LONGEST_PAUSE_S = 0.5


@dataclass(frozen=True)
class Latency:
    rounds: tuple[tuple[float, ...], ...]
    """Each round's samples, in seconds."""

    @property
    def samples(self) -> list[float]:
        return [sample for samples in self.rounds for sample in samples]

    @property
    def median_s(self) -> float:
        return float(np.median(self.samples))

    @property
    def p99_s(self) -> float:
        return float(np.percentile(self.samples, 99))


def interleave(runs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Latency]:
    """Time each function in short bursts, in turn, for about `seconds` and three rounds at least.

    A runtime's threads spin after a run, which would take cores from the next runtime. So a burst
    waits until the process is idle, and then starts with a run that is not timed, which wakes the
    threads and fills the caches.
    """
    burst_s = min(_BURST_S, seconds / _LEAST_ROUNDS / len(runs))
    bursts = [partial(_burst, run, burst_s, len(runs) > 1) for run in runs.values()]
    if len(runs) == 1:
        next(iter(runs.values()))()
    timed = time_in_turn(bursts, seconds, time.perf_counter, most_rounds=math.inf)
    return dict(zip(runs, map(Latency, timed), strict=True))


def _burst(run: Callable[[], object], seconds: float, after_another: bool) -> tuple[float, ...]:
    if after_another:
        wait_until_idle()
        run()
    samples = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        run()
        end = time.perf_counter()
        samples.append(end - start)
        if end >= deadline:
            return tuple(samples)


def wait_until_idle() -> None:
    for _ in range(round(_LONGEST_PAUSE_S / _IDLE_WINDOW_S)):
        before = time.process_time()
        time.sleep(_IDLE_WINDOW_S)
        if time.process_time() - before < _IDLE_WINDOW_S / 10:
            return
