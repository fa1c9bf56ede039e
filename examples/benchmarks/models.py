"""Whole models: tunecli, untuned and tuned, beside ONNX Runtime and OpenVINO.

    python examples/benchmarks/models.py resnet50.onnx minilm.onnx --dim sequence_length=128

All run in float32 on the same threads and are called from Python, in interleaved bursts. Inputs
come from MODEL.npz where that exists. Symbols named by --dim are bound in the models that have
them. A log that is already in --logs is used again rather than tuned anew.
"""

import argparse
import json
import math
import statistics
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from peers import largest_error, onnx_runtime, open_vino

import tunecli
from tunecli.comparison.latency import interleave
from tunecli.targets.cpu.peak import measure_peak_flops
from tunecli.targets.parse import parse_target
from tunecli.workloads.samples.example_inputs import example_inputs

PEERS = ("ONNX Runtime", "OpenVINO")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Result:
    name: str
    median_s: dict[str, float]
    error: float
    """tunecli's largest difference from ONNX Runtime, as a share of the output's largest value."""
    flops_per_s: float
    """Counting the direct algorithm's FLOPs, so Winograd can take it past the peak."""
    peak_flops_per_s: float
    estimated_s: float | None

    def time_s(self, runtime: str) -> float:
        return self.median_s.get(runtime, math.inf)

    def speed_up(self, runtime: str) -> float:
        return min(self.time_s(peer) for peer in PEERS) / self.time_s(runtime)


def bindings(path: Path, dims: dict[str, int]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The keywords that bind a model's shapes, and its inputs if they are stored beside it."""
    if path.with_suffix(".npz").exists():
        feeds = dict(np.load(path.with_suffix(".npz")))
        return {"input_shapes": {name: value.shape for name, value in feeds.items()}}, feeds
    inputs = onnx.load(path, load_external_data=False).graph.input
    symbols = {dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim}
    return {"dims": {name: size for name, size in dims.items() if name in symbols}}, None


def measure(path: Path, options: argparse.Namespace) -> Result:
    shapes, feeds = bindings(path, options.dims)
    common = {"target": options.target, "threads": options.threads, "library": False, **shapes}
    models, estimated_s = {"untuned": tunecli.compile(path, **common)}, None
    if options.time_budget:
        log = options.logs / f"{path.stem}.jsonl"
        if not log.exists():
            options.logs.mkdir(parents=True, exist_ok=True)
            tunecli.tune(path, output=log, time_budget=options.time_budget, **common)
        models["tuned"] = tunecli.compile(path, records=[log], **common)
        estimated_s = tunecli.report(log).estimated_s
    feeds = feeds or example_inputs(models["untuned"].artifact.plan, np.random.default_rng(0))
    # Before the peers exist, whose spinning threads would take a core from it.
    peak = measure_peak_flops(parse_target(options.target, options.threads))
    runs = {name: lambda model=model: model.run(None, feeds) for name, model in models.items()}
    runs["ONNX Runtime"] = onnx_runtime(str(path), feeds, options.threads)
    expected = runs["ONNX Runtime"]()
    try:
        runs["OpenVINO"] = open_vino(str(path), feeds, options.threads)
        if not (apart := largest_error(runs["OpenVINO"](), expected)) <= TOLERANCE:
            print(f"{path.stem}: the peers differ from each other by {apart:.1e}", file=sys.stderr)
    except RuntimeError as refusal:
        print(f"{path.stem}: OpenVINO cannot run it: {refusal}", file=sys.stderr)
    error = float(np.max([largest_error(runs[name](), expected) for name in models]))
    medians = {name: one.median_s for name, one in interleave(runs, options.seconds).items()}
    tasks = tunecli.api.list_tasks(path, target=options.target, threads=options.threads, **shapes)
    flops = sum(task.flops * weight for task, weight in tasks.tasks.items())
    return Result(path.stem, medians, error, flops / medians[list(models)[-1]], peak, estimated_s)


def print_table(results: list[Result]) -> None:
    ours = [name for name in results[0].median_s if name not in PEERS]
    runtimes = [*ours, *PEERS]
    header = ["Model", *(f"{name}, ms" for name in runtimes), *(f"{name}, x" for name in ours)]
    header += ["Of peak", "Error", "Sum of tasks, ms"]
    peak = max(result.peak_flops_per_s for result in results)
    rows = [header, ["---"] * len(header)]
    for result in results:
        rows.append(
            [
                result.name,
                *(f"{result.time_s(name) * 1e3:.2f}" for name in runtimes),
                *(f"{result.speed_up(name):.2f}" for name in ours),
                f"{result.flops_per_s / peak:.0%}",
                f"{result.error:.0e}",
                f"{result.estimated_s * 1e3:.2f}" if result.estimated_s else "",
            ]
        )
    means = (statistics.geometric_mean(one.speed_up(name) for one in results) for name in ours)
    rows.append(["Geometric mean", *[""] * len(runtimes), *(f"{m:.2f}" for m in means), "", "", ""])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    print(f"The peak is {peak / 1e9:.0f} GFLOP/s.")


def draw_chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {PEERS[0]: "#9aa0a6", PEERS[1]: "#5f6368", "untuned": "#8ab4f8", "tuned": "#1a56c4"}
    runtimes = [name for name in colours if name in results[0].median_s]
    figure = Figure(figsize=(max(8, 1.6 * len(results)), 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(runtimes)
    for number, name in enumerate(runtimes):
        places = np.arange(len(results)) + (number - (len(runtimes) - 1) / 2) * width
        label = name if name in PEERS else f"tunecli, {name}"
        heights = [result.speed_up(name) for result in results]
        bars = axes.bar(places, heights, width, color=colours[name], label=label)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(results)), [result.name for result in results])
    axes.set_ylabel("Speed over the faster peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(runtimes), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--dim", action="append", default=[], metavar="K=V")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--time-budget", type=float, default=120, help="0 leaves tuning out")
    parser.add_argument("--seconds", type=float, default=15, help="of timing, for each model")
    parser.add_argument("--logs", type=Path, default=Path("benchmark-logs"))
    parser.add_argument("--chart", type=Path, help="an image to draw")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args()
    pairs = (text.split("=") for text in options.dim)
    options.dims = {"batch_size": 1} | {name: int(size) for name, size in pairs}
    results = [measure(path, options) for path in options.models]
    print_table(results)
    if options.chart:
        draw_chart(results, options.chart)
    if options.json:
        options.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    if wrong := [result.name for result in results if not result.error <= TOLERANCE]:
        sys.exit(f"outputs differ from ONNX Runtime's: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
