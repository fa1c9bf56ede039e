"""A template with known timings, and a machine that measures it on a clock of its own."""

import json
import math
import time
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunecli.measure.protocol import Candidate, Measurement
from tunecli.records.types import Failure, ModelTiming
from tunecli.schedules.template import Features, Template
from tunecli.targets.parse import parse_target

MATMUL = "matmul:m=64,k=64,n=64"


class Toy(Template):
    """Its estimate knows of registers and caches, and nothing of unrolling, order or prefetch."""

    name = "toy"
    exclusive = True

    def supports(self, task, target):
        return task.kind == "matmul"

    def knobs(self, task, target):
        return {
            "rows": list(range(1, 15)),
            "vectors": [1, 2, 3, 4],
            "depth": [16, 32, 64, 128, 256, 512],
            "unroll": [1, 2, 4, 8],
            "order": ["rows", "columns", "depth"],
            "prefetch": [False, True],
        }

    def rejects(self, task, config, target):
        return "too many registers" if config["rows"] * config["vectors"] > 28 else None

    def features(self, task, config, target):
        loads = 1 / config["rows"] + 1 / config["vectors"]
        return Features(
            estimate_s=task.flops * 1e-10 * (1 + loads + 8 / config["depth"]),
            loads_per_fma=loads,
            register_use=config["rows"] * config["vectors"] / 32,
            l1_footprint=config["depth"] * config["vectors"] / 512,
        )

    def emit(self, k, task, config, target):
        raise NotImplementedError("it is only ever simulated")


def true_time_s(task, config):
    registers = config["rows"] * config["vectors"]
    factors = (
        1 + 0.6 * (1 / config["rows"] + 1 / config["vectors"]) + 8 / config["depth"],
        1 + 0.03 * max(0, registers - 20),
        1 + 0.25 * max(0, math.log2(config["depth"] * config["vectors"] / 512)),
        1 + 0.07 * abs(math.log2(config["unroll"] * registers / 64)),
        {"rows": 1.15, "columns": 1.0, "depth": 1.3}[config["order"]],
        1.0 if config["prefetch"] == (config["depth"] > 32) else 1.12,
        1 + 0.02 * zlib.crc32(repr(sorted(config.items())).encode()) / 2**32,
    )
    return task.typical.flops * 1e-10 * math.prod(factors)


def toy_plugin(folder, body=""):
    """A plugin file for a subclass of `Toy` with these methods."""
    path = Path(folder) / "toy.py"
    lines = "".join(f"    {line}\n" for line in (body.strip() or "pass").splitlines())
    path.write_text(
        "from tests.simulation import Toy\nfrom tunecli.plugin import register\n"
        f"@register\nclass Mine(Toy):\n{lines}"
    )
    return path


def layers_model(path, widths=(64, 256, 256, 256, 8), seed=0, rows=16):
    """Matmuls in a row. By default they are three tasks, and the heaviest has weight 2."""
    rng = np.random.default_rng(seed)
    shapes = list(pairwise(widths))
    weights = [
        numpy_helper.from_array(rng.normal(0, shape[0] ** -0.5, shape).astype("float32"), f"w{at}")
        for at, shape in enumerate(shapes)
    ]
    nodes = [
        helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"])
        for at in range(len(shapes))
    ]
    first, last = (
        helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, [rows, widths[at]])
        for at in (0, len(shapes))
    )
    graph = helper.make_graph(nodes, "layers", [first], [last], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    return path


def lines_of(log, kind):
    lines = map(json.loads, Path(log).read_text().splitlines())
    return [line for line in lines if line["type"] == kind]


def tried(log):
    return [(one["task"], tuple(sorted(one["config"].items()))) for one in lines_of(log, "trial")]


class SimulatedMachine:
    """A `Measurer`. Time passes only when it works, so a test of a budget waits for nothing."""

    wanted = 16

    def __init__(self, monkeypatch):
        self.now = 1000.0
        self.build_s = self.run_s = 0.0
        self.machine = {"cpu": {"model": "Example 1", "name": "example"}}
        self.rng = np.random.default_rng(0)
        self.noise = 0.005
        self.slowness = lambda: 1.0
        """How much slower than usual the machine is at this moment."""
        self.luck = lambda config: 1.0
        """Scales a trial's samples, and not those of a second timing."""
        self.status = lambda task, config, again: "ok"
        self.model = lambda finalists: ModelTiming(default_times_s=(2.0,), tuned_times_s=(1.0,))
        self.peer, self.peak_flops = None, 1e11
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        for module in ("start", "resume"):
            monkeypatch.setattr(f"tunecli.tuning.{module}.open_measurer", self._open)

    def _open(self, target, threads, options, stop, cluster):
        self.target, self.options, self.stop = parse_target(target, threads), options, stop
        return self

    def start(self, weight_bytes):
        self.now += 0.5

    def measure(self, candidates, deadline):
        for candidate in candidates:
            if self.now >= deadline or self.stop.is_set():
                return
            self.now += 0.08
            self.build_s += 0.05
            self.run_s += 0.03
            task, config = candidate.task, candidate.config
            yardstick = self._samples(task, candidate.yardstick, 3) if candidate.yardstick else ()
            times = tuple(one * self.luck(config) for one in self._samples(task, config, 3))
            yield self._result(candidate, times, yardstick, again=False)

    def compare(self, task, configs, duration_s, deadline):
        rounds = []
        for _ in range(9):
            self.now += (duration_s + 0.05 * len(configs)) / 9
            rounds.append([self._samples(task, config, 1)[0] for config in configs])
        if self.now > deadline:
            self.now = max(deadline, self.now - duration_s)
            return []
        return [
            self._result(Candidate(task, config), times, (), again=True)
            for config, times in zip(configs, zip(*rounds, strict=True), strict=True)
        ]

    def call(self, function, arguments, deadline, keep=False):
        if function.endswith("measure_peaks"):
            return {"float32": self.peak_flops}, []
        if function.endswith("time_peer"):
            self.now += 1
            return self.peer
        _, _, finalists, seconds, *_ = arguments
        self.now += seconds + 1
        return self.model(finalists)

    def close(self):
        pass

    def _samples(self, task, config, count):
        if not self.options.timed:
            return ()
        jitter = np.exp(self.rng.normal(0, self.noise, count))
        return tuple((true_time_s(task, config) * self.slowness() * jitter).tolist())

    def _result(self, candidate, times, yardstick, again):
        status = self.status(candidate.task, candidate.config, again)
        if status != "ok":
            error = Failure("run", f"{status} on purpose", 'Traceback:\n  File "toy.py", line 1')
            return Measurement(candidate, status, error)
        if not self.options.timed:
            return Measurement(candidate, "unmeasured", checker="native")
        return Measurement(candidate, "ok", None, times, yardstick, "native", 0.1, 0.03)
