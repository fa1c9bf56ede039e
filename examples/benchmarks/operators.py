"""Single operators: tuned kernels beside ONNX Runtime, interleaved.

Both get the same one-node model with constant weights, and are called from Python again and again,
so both have warm caches and both pay for converting a convolution's layout.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers import largest_error, onnx_runtime

import tunecli
from tunecli.comparison.latency import interleave
from tunecli.workloads.operator_spec import parse_spec, spec_network
from tunecli.workloads.samples.example_inputs import example_inputs

OPERATORS = (
    "matmul:m=128,k=384,n=1536",
    "matmul:m=197,k=768,n=3072",
    "matmul:m=1024,k=1024,n=1024",
    "matmul:m=127,k=509,n=251",
    "matmul:m=1,k=2048,n=1000",
    "conv2d:h=224,w=224,ci=3,co=64,k=7,stride=2,pad=3",
    "conv2d:h=56,w=56,ci=64,co=64,k=3,pad=1",
    "conv2d:h=7,w=7,ci=512,co=512,k=3,pad=1",
    "conv2d:h=56,w=56,ci=64,co=256,k=1",
    "conv2d:h=112,w=112,ci=32,co=32,k=3,pad=1,groups=32",
)


def speed_up(spec: str, options: argparse.Namespace) -> float:
    common = {"threads": options.threads, "library": False}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.jsonl")
        summary = tunecli.tune(spec, output=log, time_budget=options.time_budget, **common)
        model = tunecli.compile(spec, records=[log], **common)
    feeds = example_inputs(model.artifact.plan, np.random.default_rng(0))
    runs = {
        "ours": lambda: model.run(None, feeds),
        "peer": onnx_runtime(
            spec_network(parse_spec(spec)).model().SerializeToString(), feeds, options.threads
        ),
    }
    if not largest_error(runs["ours"](), runs["peer"]()) <= 1e-4:
        sys.exit(f"{spec}: the output differs from ONNX Runtime's")
    ours, peer = (one.median_s for one in interleave(runs, options.seconds).values())
    template = summary.tasks[0].config["template"]
    print(f"| `{spec}` | {template} | {ours * 1e6:.0f} | {peer * 1e6:.0f} | {peer / ours:.2f} |")
    return peer / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=OPERATORS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--time-budget", type=float, default=15)
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each operator")
    options = parser.parse_args()
    print(
        "| Operator | Template | tunecli, µs | ONNX Runtime, µs | Speed-up |\n|---|---|---|---|---|"
    )
    ratios = [speed_up(spec, options) for spec in options.operators]
    print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
