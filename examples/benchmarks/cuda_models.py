"""A whole model on a GPU, beside ONNX Runtime's CUDA provider. It needs onnxruntime-gpu.

    python examples/benchmarks/cuda_models.py minilm.onnx --dim sequence_length=128

Both take and return NumPy arrays, in interleaved bursts. ONNX Runtime gets the same fixed sizes,
and is timed with and without its CUDA graph. A float32 model runs with TF32 off on both sides, and
then with it on; only the first of those is tuned.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from models import bindings
from peers import largest_error

import tunecli
from tunecli.comparison.latency import interleave
from tunecli.errors import TunecliError
from tunecli.targets.cuda.devices import detect_target, matching_gpus
from tunecli.workloads.builtin import builtin_network
from tunecli.workloads.samples.example_inputs import example_inputs

PROVIDER = "CUDAExecutionProvider"
TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 2e-2}


def session_for(path, dims, **settings):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(str(path), options, providers=[(PROVIDER, settings)])
    if PROVIDER not in session.get_providers():
        sys.exit("ONNX Runtime has no CUDA provider here; run: pip install onnxruntime-gpu")
    return session


def replaying(session, feeds, expected, ordinal):
    """Its CUDA graph needs every input and output at one place on the GPU."""
    binding, on_gpu = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
    inputs = {name: on_gpu(array, "cuda", ordinal) for name, array in feeds.items()}
    outputs = [on_gpu(array, "cuda", ordinal) for array in expected]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(output.name, value)

    def run():
        for name, value in inputs.items():
            value.update_inplace(feeds[name])
        session.run_with_iobinding(binding)
        return [value.numpy() for value in outputs]

    run()
    return run


def compare(path, dims, model, feeds, precision, ordinal, seconds):
    settings = {"device_id": ordinal, "use_tf32": int(precision == "tf32")}
    plain = session_for(path, dims, **settings)
    runs = {"tunecli": lambda: model.run(None, feeds), "plain": lambda: plain.run(None, feeds)}
    expected = runs["plain"]()
    try:
        recording = session_for(path, dims, enable_cuda_graph=1, **settings)
        runs["graph"] = replaying(recording, feeds, expected, ordinal)
    except Exception as refusal:  # Its errors have no common class.
        print(f"ONNX Runtime has no CUDA graph for this model: {refusal}", file=sys.stderr)
    error = largest_error(runs["tunecli"](), expected)
    times = {name: one.median_s for name, one in interleave(runs, seconds).items()}
    ours = times.pop("tunecli")
    peer = min(times.values())
    figures = f"{ours * 1e3:.3f} | {peer * 1e3:.3f} | {peer / ours:.2f} | {error:.0e}"
    print(f"| {path.stem} | {precision} | {figures} |", flush=True)
    return error <= TOLERANCES[precision]


def measure(path, options, folder):
    ordinal, log = matching_gpus(detect_target())[0], folder / "run.jsonl"
    dims = {"batch_size": 1} | {
        name: int(size) for name, size in (one.split("=") for one in options.dim)
    }
    shapes, feeds = bindings(path, dims)
    common = {"target": "cuda", "library": False, **shapes}
    tunecli.tune(path, output=log, time_budget=options.time_budget, **common)
    models = {"float32": tunecli.compile(path, records=[log], fallback=False, **common)}
    feeds = feeds or example_inputs(models["float32"].artifact.plan, np.random.default_rng(0))
    if any("float16" in task.name for task in models["float32"].tasks):
        models = {"float16": models["float32"]}
    else:
        models["tf32"] = tunecli.compile(path, records=[log], precision="tf32", **common)
    print("| Model | Precision | tunecli, ms | ONNX Runtime, ms | Speed-up | Error |")
    print("|---|---|---|---|---|---|")
    agreed = [
        compare(path, shapes.get("dims", {}), model, feeds, precision, ordinal, options.seconds)
        for precision, model in models.items()
    ]
    if not all(agreed):
        sys.exit("the outputs differ from ONNX Runtime's")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", type=Path, help="the default is a seeded ResNet-18")
    parser.add_argument("--dim", action="append", default=[], metavar="K=V")
    parser.add_argument("--time-budget", type=float, default=60, help="seconds of tuning")
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each precision")
    options = parser.parse_args()
    # From version 1.21 it can use the CUDA libraries that pip installed for PyTorch.
    getattr(onnxruntime, "preload_dlls", lambda: None)()
    with tempfile.TemporaryDirectory() as folder:
        path = options.model or Path(folder, "resnet18.onnx")
        if options.model is None:
            onnx.save(builtin_network("resnet18").model(), path)
        try:
            measure(path, options, Path(folder))
        except TunecliError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
