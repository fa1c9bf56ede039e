"""How far apart the latencies of separate tunings of one model are, timed interleaved.

python examples/benchmarks/repeatability.py resnet18.onnx [--tunings 3]
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tunecli
from tunecli.comparison.latency import interleave
from tunecli.workloads.samples.example_inputs import example_inputs

WIDEST_SPREAD = 0.05


def tuned_model(seed: int, options: argparse.Namespace) -> tunecli.Model:
    common = {"threads": options.threads, "library": False}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.jsonl")
        tunecli.tune(
            options.workload, output=log, time_budget=options.time_budget, seed=seed, **common
        )
        return tunecli.compile(options.workload, records=[log], **common)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload")
    parser.add_argument("--tunings", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--time-budget", type=float, default=120)
    parser.add_argument("--seconds", type=float, default=20, help="of timing")
    options = parser.parse_args()
    models = {f"seed {seed}": tuned_model(seed, options) for seed in range(options.tunings)}
    feeds = example_inputs(models["seed 0"].artifact.plan, np.random.default_rng(0))
    runs = {name: partial(model.run, None, feeds) for name, model in models.items()}
    medians = {name: one.median_s for name, one in interleave(runs, options.seconds).items()}
    for name, median_s in medians.items():
        print(f"{name}  {median_s * 1e3:.2f} ms")
    spread = max(medians.values()) / min(medians.values()) - 1
    print(f"the slowest is {spread:.1%} behind the fastest")
    sys.exit(spread > WIDEST_SPREAD)


if __name__ == "__main__":
    main()
