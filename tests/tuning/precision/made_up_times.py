"""A machine on which a precision's errors are measured, and its times are made up."""

from dataclasses import replace

from tests.simulation import SimulatedMachine
from tunecli.tuning.precision import bench, bench_worker

SAVINGS_S = {"int8": 0.2, "int16": 0.1, "int4": 0.12, "int6": 0.1, "cache8": 0.05}


def simulate(monkeypatch):
    machine, call = SimulatedMachine(monkeypatch), SimulatedMachine.call
    real_measure, compare = bench.Bench.measure, bench.Bench.compare

    def in_process(function, arguments, deadline, keep=False):
        if not function.endswith(":serve"):
            return call(machine, function, arguments, deadline)
        machine.now += 1
        return bench_worker.serve(*arguments) if machine.now < deadline else None

    def made_up(timing):
        savings_s = {layer: SAVINGS_S[name] for layer, name in timing.formats.items()}
        times_s = (1 - sum(savings_s.values()),) * 7
        by_layer = {layer: savings_s[layer] for layer in timing.savings_s}
        return bench.Timing(timing.formats, times_s, (1.0,) * 7, by_layer)

    def measure(*arguments):
        measured = real_measure(*arguments)
        return replace(measured, timing=made_up(measured.timing))

    monkeypatch.setattr(bench_worker, "_bench", None)
    monkeypatch.setattr(bench, "_BURST_S", 0)
    monkeypatch.setattr(bench.Bench, "measure", measure)
    monkeypatch.setattr(bench.Bench, "compare", lambda *given: [*map(made_up, compare(*given))])
    machine.call = in_process
    return machine
