"""One compiled model for every size, beside ONNX Runtime and OpenVINO on mixed traffic.

    python examples/benchmarks/open_sizes.py minilm.onnx detector.onnx

A model whose inputs are integers gets batches of 1 to 8 sentences of 4 to 160 tokens. One that
takes an image gets sides of 96 to 400 pixels; --multiple rounds them for a network that needs it.
Each runtime loads the model once, in float32, and a time is that of the whole traffic. The open
build is also timed against one that is fixed at 128 tokens or 224 pixels. With --records, a build
from that log joins in.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from peers import Run, largest_error, onnx_runtime, open_vino

import tunecli
from tunecli.comparison.latency import interleave

Feeds = dict[str, Any]
PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
TOLERANCE = 1e-4


def feeds_for(model: tunecli.Model, sizes: tuple[int, ...], rng: np.random.Generator) -> Feeds:
    """`sizes` is a batch and a length, or a batch, a height and a width."""
    feeds = {}
    for value in model.get_inputs():
        if len(sizes) == 3:
            shape = (sizes[0], value.shape[1], *sizes[1:])
            feeds[value.name] = rng.standard_normal(shape, np.float32)
        elif value.name == "input_ids":
            feeds[value.name] = rng.integers(1000, 3000, sizes)
        else:
            feeds[value.name] = np.full(sizes, int("mask" in value.name))
    return feeds


def takes_images(model: tunecli.Model) -> bool:
    return len(model.get_inputs()[0].shape) == 4


def traffic_for(model: tunecli.Model, options: argparse.Namespace) -> list[Feeds]:
    rng, traffic = np.random.default_rng(0), []
    for _ in range(options.calls):
        if takes_images(model):
            sides = rng.integers(96, 401, 2) // options.multiple * options.multiple
            open_batch = not isinstance(model.get_inputs()[0].shape[0], int)
            sizes = (rng.integers(1, 2 + open_batch), options.height or sides[0], sides[1])
        else:
            sizes = (rng.integers(1, 9), round(4 * 40 ** rng.random()))
        traffic.append(feeds_for(model, tuple(map(int, sizes)), rng))
    return traffic


def peer_call(name: str, path: Path, threads: int) -> Callable[[Feeds], Any]:
    """With no feeds at the start, a peer keeps the model's axes open."""
    current: Feeds = {}
    run: Run = PEERS[name](str(path), current, threads)
    return lambda feeds: current.update(feeds) or run()


def peak_mebibytes(name: str, path: Path, traffic: list[Feeds], threads: int) -> float:
    """Of a process that only loads the model and serves the traffic."""
    load = {
        "tunecli": "import tunecli; model = tunecli.load(sys.argv[1])",
        "ONNX Runtime": "import onnxruntime as ort; options = ort.SessionOptions();"
        f"options.intra_op_num_threads = {threads};"
        "model = ort.InferenceSession(sys.argv[1], options)",
    }[name]
    script = (
        f"import sys, numpy; {load}\n"
        "for one in sys.argv[2:]: model.run(None, dict(numpy.load(one)))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{number}.npz" for number in range(len(traffic))]
        for file, feeds in zip(files, traffic, strict=True):
            np.savez(file, **feeds)
        return int(subprocess.check_output([sys.executable, "-c", script, path, *files])) / 1024


def measure(path: Path, options: argparse.Namespace) -> float:
    """Prints a model's row, and returns its largest error."""
    common = {"threads": options.threads, "library": False, "fallback": False}
    model = tunecli.compile(path, **common)
    traffic = traffic_for(model, options)
    usual = feeds_for(
        model,
        (1, options.height or 224, 224) if takes_images(model) else (1, 128),
        np.random.default_rng(0),
    )
    shapes = {name: value.shape for name, value in usual.items()}
    builds = {"open": model, "fixed": tunecli.compile(path, input_shapes=shapes, **common)}
    at_usual = interleave(
        {name: lambda one=one: one.run(None, usual) for name, one in builds.items()},
        options.seconds / 4,
    )
    ours = {"untuned": model}
    if options.records:
        ours["tuned"] = tunecli.compile(path, records=[options.records], **common)
    calls = {name: lambda feeds, one=one: one.run(None, feeds) for name, one in ours.items()}
    calls |= {name: peer_call(name, path, options.threads) for name in PEERS}
    # Over the whole traffic, since a detector's map for one image of noise may be all but zero.
    outputs = {
        name: [
            np.concatenate(parts, None) for parts in zip(*map(calls[name], traffic), strict=True)
        ]
        for name in (*ours, "ONNX Runtime")
    }
    error = max(largest_error(outputs[name], outputs["ONNX Runtime"]) for name in ours)
    runs = {
        name: lambda call=call: [call(one) and None for one in traffic]
        for name, call in calls.items()
    }
    times = {name: one.median_s for name, one in interleave(runs, options.seconds).items()}
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "model.tcm"))
        size = saved.stat().st_size / path.stat().st_size
        files = {"tunecli": saved, "ONNX Runtime": path}
        memory = [peak_mebibytes(*one, traffic, options.threads) for one in files.items()]
    cells = [
        path.stem,
        " / ".join(f"{times[name] / len(traffic) * 1e3:.2f}" for name in ours),
        *(f"{times[name] / times['untuned']:.2f}" for name in PEERS),
        f"{at_usual['fixed'].median_s / at_usual['open'].median_s:.2f}",
        " / ".join(f"{one:.0f}" for one in memory),
        f"{size:.2f}",
        f"{error:.0e}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return error


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--calls", type=int, default=16, help="in the traffic")
    parser.add_argument("--multiple", type=int, default=1, help="of an image's sides")
    parser.add_argument("--height", type=int, help="for a network that takes only one")
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each model")
    parser.add_argument("--records", type=Path, help="a log of tuning over a range")
    options = parser.parse_args()
    header = ["Model", "ms a call" + ", untuned / tuned" * bool(options.records)]
    header += [*(f"Over {name}" for name in PEERS), "Of a fixed build"]
    header += ["MiB, tunecli / ONNX Runtime", "File over ONNX", "Error"]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    errors = {path.stem: measure(path, options) for path in options.models}
    if wrong := [name for name, error in errors.items() if not error <= TOLERANCE]:
        sys.exit(f"outputs differ from ONNX Runtime's: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
