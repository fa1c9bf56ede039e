"""How an untuned model's time and memory grow with its inputs, beside the growth of its work.

    python examples/benchmarks/scaling.py resnet50.onnx "x:[1,3,224,224]" "x:[10,3,224,224]"

Each argument after the model is one value of `--input-shapes`, and the first is the base. Work is
the tasks' FLOPs. Memory is the arena and the packed weights.
"""

import argparse
from functools import partial

import numpy as np

import tunecli
from tunecli.comparison.latency import interleave
from tunecli.workloads.samples.example_inputs import example_inputs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("shapes", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10, help="of timing")
    options = parser.parse_args()
    runs, sizes = {}, {}
    for shapes in options.shapes:
        common = {"input_shapes": shapes, "threads": options.threads}
        model = tunecli.compile(options.model, library=False, **common)
        plan = model.artifact.plan
        runs[shapes] = partial(model.run, None, example_inputs(plan, np.random.default_rng(0)))
        tasks = tunecli.api.list_tasks(options.model, **common).tasks
        flops = sum(task.flops * weight for task, weight in tasks.items())
        sizes[shapes] = (flops / 1e9, plan.arena_bytes / 1e6, model.artifact.weights.size / 1e6)
    latencies = interleave(runs, options.seconds)
    rows = {shapes: (*sizes[shapes], latencies[shapes].median_s * 1e3) for shapes in runs}
    print("| Inputs | GFLOP | Arena, MB | Weights, MB | Time, ms |\n|---|---|---|---|---|")
    for shapes, row in rows.items():
        pairs = zip(row, rows[options.shapes[0]], strict=True)
        cells = (f"{value:.1f} ({value / (base or 1):.1f}x)" for value, base in pairs)
        print(f"| {shapes} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
