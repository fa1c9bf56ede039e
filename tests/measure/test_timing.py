import itertools
import statistics

import pytest

from tunecli.measure.cpu import weights_residence
from tunecli.measure.protocol import MeasureOptions
from tunecli.measure.stages import Timeouts
from tunecli.measure.timing import time_in_turn, time_trial
from tunecli.ops.matmul import Matmul
from tunecli.targets.target import CpuTarget


class Machine:
    """A clock, and kernels that get slower by `drift` with every call."""

    def __init__(self, drift=1.0):
        self.now, self._slowness, self._drift = 0.0, 1.0, drift

    def clock(self):
        return self.now

    def kernel(self, seconds):
        def sample():
            self._slowness *= self._drift
            self.now += seconds * self._slowness
            return seconds * self._slowness

        return sample


@pytest.mark.parametrize(("ratio", "rounds"), [(2.0, 1), (1.3, 2), (1.1, 3), (1.02, 5), (0.9, 7)])
def test_only_a_candidate_that_might_win_gets_many_samples(ratio, rounds):
    machine = Machine()
    ours, theirs = time_trial(machine.kernel(ratio * 1e-3), machine.kernel(1e-3), machine.clock)
    assert len(ours) == len(theirs) == rounds


def test_a_slow_kernel_gets_two_samples():
    machine = Machine()
    assert time_trial(machine.kernel(1.0), None, machine.clock) == ((1.0, 1.0), ())


def test_timing_in_turn_ranks_truly_on_a_drifting_machine():
    machine = Machine(drift=1.01)
    kernels = [machine.kernel(seconds) for seconds in (1.05e-3, 1.1e-3, 1e-3)]
    samples = time_in_turn(kernels, 0.1, machine.clock)
    assert len({len(one) for one in samples}) == 1
    medians = list(map(statistics.median, samples))
    assert medians[2] < medians[0] < medians[1]


def test_timing_in_turn_takes_three_rounds_however_short_the_time():
    calls = itertools.count()
    assert time_in_turn([calls.__next__] * 2, 0.0) == [(0, 3, 4), (1, 2, 5)]


@pytest.mark.parametrize(
    ("task", "megabytes", "residence"),
    [
        (Matmul(8, 64, 64), 0.5, "as_left"),
        (Matmul(8, 64, 64), 10, "last_level"),
        (Matmul(8, 64, 64), 100, "memory"),
        (Matmul(8, 1024, 1024), 4, "as_left"),
    ],
)
def test_weights_are_as_cold_as_the_model_leaves_them(task, megabytes, residence):
    target = CpuTarget("x86_64-unknown-linux-gnu", "x86-64", (), 2, l3_bytes=32 << 20)
    assert weights_residence(task, int(megabytes * 2**20), target) == residence


def test_the_default_timeout_follows_the_task_and_a_given_one_does_not():
    small, large = Matmul(8, 8, 8), Matmul(8192, 8192, 8192)
    assert Timeouts.of(large, MeasureOptions(), False).run_s > large.flops / 1e9
    assert Timeouts.of(small, MeasureOptions(), False).run_s < 5
    given = Timeouts.of(large, MeasureOptions(build_timeout_s=2, run_timeout_s=1), False)
    assert (given.build_s, given.run_s) == (2, 1)
