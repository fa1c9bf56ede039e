from itertools import groupby

import pytest

from tunecli.comparison import latency


class Machine:
    """Stands in for the `time` module. After a run, threads spin for 50 ms."""

    def __init__(self):
        self.now = self.used = self.spinning_until = 0.0
        self.runs = []

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.used

    def sleep(self, seconds):
        self.used += min(seconds, max(0.0, self.spinning_until - self.now))
        self.now += seconds

    def runtime(self, name, seconds):
        def run():
            switched = self.runs[-1:] != [name]
            assert not (switched and self.now < self.spinning_until)
            self.now += seconds * (10 if switched else 1)
            self.spinning_until = self.now + 0.05
            self.runs.append(name)

        return run


def test_runtimes_take_turns_on_an_idle_machine_and_cold_runs_are_not_counted(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(latency, "time", machine)
    runs = {"fast": machine.runtime("fast", 0.001), "slow": machine.runtime("slow", 0.004)}
    latencies = latency.interleave(runs, seconds=3)
    assert latencies["fast"].p99_s == pytest.approx(0.001)
    assert latencies["slow"].median_s == pytest.approx(0.004)
    assert len(list(groupby(machine.runs))) > 6 and 2.5 < machine.now < 3.1


def test_a_model_slower_than_the_time_allowed_still_gets_three_samples(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(latency, "time", machine)
    assert latency.interleave({"a": machine.runtime("a", 2.0)}, seconds=1)["a"].samples == [2.0] * 3
