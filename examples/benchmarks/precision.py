"""Lowered precision, with the error beside every time.

    python examples/benchmarks/precision.py tuned minilm.onnx resnet50.onnx --max-error 3%
    python examples/benchmarks/precision.py tuned minilm.onnx --max-error 6% --beside int8.onnx
    python examples/benchmarks/precision.py quantised resnet50.onnx minilm.onnx

Inputs come from MODEL.samples/, which samples.py writes. The last third is shown to no tuner and no
quantiser, and errors are measured on it: the L2 distance from ONNX Runtime's float32 outputs, over
their norm. The peers have their default settings, so OpenVINO takes bfloat16 if the chip has it.

`tuned` uses a log that is already in --logs again. `quantised` has ONNX Runtime's quantiser write
each model in three ways, and runs the files untuned.
"""

import argparse
import logging
import statistics
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from peers import Run, onnx_runtime, open_vino

import tunecli
from tunecli.comparison.latency import interleave

PEERS = ("ONNX Runtime", "OpenVINO")
FIRST_PER_CHANNEL_OPSET = 13
Sample = dict[str, np.ndarray]


class Case:
    """A float32 model's samples. Every runtime reads its inputs from `feed`."""

    def __init__(self, model: Path, threads: int) -> None:
        self.model, self.threads = model, threads
        files = sorted(model.with_suffix(".samples").glob("*.npz"))
        samples = [dict(np.load(file)) for file in files]
        self.seen, self.unseen = samples[: -len(samples) // 3], samples[-len(samples) // 3 :]
        self.feed = dict(self.unseen[0])
        self.shapes = {name: value.shape for name, value in self.feed.items()}
        self.expected = self.outputs(onnx_runtime(str(model), self.feed, threads))

    def outputs(self, run: Run) -> list[np.ndarray]:
        results = []
        for sample in self.unseen:
            self.feed.update(sample)
            results.append([np.array(output).ravel() for output in run()])
        return [np.concatenate(output) for output in zip(*results, strict=True)]

    def error(self, run: Run) -> float:
        pairs = zip(self.outputs(run), self.expected, strict=True)
        return max(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs)

    def compiled(self, path: Path, **options: Any) -> Run:
        common = {"threads": self.threads, "input_shapes": self.shapes, "library": False}
        return partial(
            tunecli.compile(path, fallback=False, **common, **options).run, None, self.feed
        )

    def peers(self, path: Path) -> dict[str, Run]:
        runs = {PEERS[0]: onnx_runtime(str(path), self.feed, self.threads)}
        try:
            runs[PEERS[1]] = open_vino(str(path), self.feed, self.threads, float32=False)
        except RuntimeError:
            print(f"{path.name}: OpenVINO cannot run it", file=sys.stderr)
        return runs


@dataclass(frozen=True)
class Row:
    name: str
    times_s: Mapping[str, float]
    errors: Mapping[str, float]
    layers: str = ""

    @classmethod
    def of(
        cls, name: str, case: Case, runs: dict[str, Run], seconds: float, layers: str = ""
    ) -> "Row":
        errors = {runtime: case.error(run) for runtime, run in runs.items()}
        times_s = {runtime: one.median_s for runtime, one in interleave(runs, seconds).items()}
        row = cls(name, times_s, errors, layers)
        cells = (f"{one}: {times_s[one] * 1e3:.2f} ms, {errors[one]:.2%}" for one in runs)
        print(f"| {name} | {' | '.join(cells)} | {row.speed_up:.2f}x | {layers} |", flush=True)
        return row

    @property
    def speed_up(self) -> float:
        """Over the faster peer on the same file."""
        return min(self.times_s.get(peer, np.inf) for peer in PEERS) / self.times_s["tunecli"]


def tuned(case: Case, options: argparse.Namespace) -> Iterator[Row]:
    log = options.logs / f"{case.model.stem}.{options.max_error.rstrip('%')}.jsonl"
    if not log.exists():
        budgets = {"max_error": options.max_error, "time_budget": options.time_budget}
        common = {"threads": case.threads, "library": False, "output": log}
        tunecli.tune(case.model, samples=case.seen, **budgets, **common)
    runs = {
        "tunecli": case.compiled(case.model, records=[log]),
        "float32": case.compiled(case.model),
    }
    runs |= case.peers(case.model)
    if options.beside:
        runs |= {
            f"{peer} on {options.beside.name}": run
            for peer, run in case.peers(options.beside).items()
        }
    counts = tunecli.report(log).precision.layers
    layers = ", ".join(f"{count} {name}" for name, count in counts.items())
    yield Row.of(case.model.stem, case, runs, options.seconds, layers)


def quantised(case: Case, options: argparse.Namespace) -> Iterator[Row]:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.samples = iter(case.seen[:8])

        def get_next(self) -> Sample | None:
            return next(self.samples, None)

    logging.disable(logging.WARNING)
    imports = onnx.load(case.model, load_external_data=False).opset_import
    opset = next(one.version for one in imports if not one.domain)
    static = partial(quantization.quantize_static, calibration_data_reader=Reader())
    unsigned = partial(
        static,
        calibration_data_reader=Reader(),
        activation_type=quantization.QuantType.QUInt8,
        per_channel=opset >= FIRST_PER_CHANNEL_OPSET,
    )
    ways = {"qdq": static, "qdq-uint8": unsigned, "dynamic": quantization.quantize_dynamic}
    for way, quantise in ways.items():
        path = options.logs / f"{case.model.stem}.{way}.onnx"
        if not path.exists():
            quantise(case.model, path)
        runs = {"tunecli": case.compiled(path), **case.peers(path)}
        yield Row.of(path.stem, case, runs, options.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["tuned", "quantised"])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--max-error", default="3%")
    parser.add_argument("--beside", type=Path, help="a quantised file for the peers to run too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--time-budget", type=float, default=120)
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each row")
    parser.add_argument("--logs", type=Path, default=Path("benchmark-logs"))
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    measure = tuned if options.what == "tuned" else quantised
    rows = [row for path in options.models for row in measure(Case(path, options.threads), options)]
    print(f"Geometric mean: {statistics.geometric_mean(row.speed_up for row in rows):.2f}x")


if __name__ == "__main__":
    main()
