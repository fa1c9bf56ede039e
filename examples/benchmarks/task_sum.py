"""How close the sum of a log's task times is to the model's time, when both are measured in turn.

    python examples/benchmarks/task_sum.py resnet50.onnx run.jsonl

A log's estimate and a later timing of the model differ by the machine's drift too. Here each round
times every task alone, as tuning does, and runs the whole model between the tasks.
"""

import argparse
import math
import threading
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np

import tunecli
from tunecli.comparison.latency import interleave
from tunecli.measure.connect import open_measurer
from tunecli.measure.protocol import MeasureOptions
from tunecli.ops.codec import decode_task
from tunecli.workloads.samples.example_inputs import example_inputs

BURST_S = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("log")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    summary = tunecli.report(options.log)
    model = tunecli.compile(options.model, records=[options.log], library=False)
    run = partial(model.run, None, example_inputs(model.artifact.plan, np.random.default_rng(0)))
    tasks = {task.name: decode_task(task.definition) for task in summary.run.tasks}
    alone, whole = {name: [] for name in tasks}, []
    with closing(open_measurer("llvm", None, MeasureOptions(), threading.Event())) as measurer:
        measurer.start(summary.run.weight_bytes)
        for task in summary.tasks * options.rounds:
            (timing,) = measurer.compare(tasks[task.name], [task.config], BURST_S, math.inf)
            alone[task.name].append(median(timing.times_s))
            whole.append(interleave({"model": run}, BURST_S)["model"].median_s)
    sum_s = sum(task.weight * median(alone[task.name]) for task in summary.tasks)
    gap = sum_s / median(whole) - 1
    print(f"tasks {sum_s * 1e3:.2f} ms, model {median(whole) * 1e3:.2f} ms: {gap:+.1%}")


if __name__ == "__main__":
    main()
