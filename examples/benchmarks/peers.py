"""The runtimes that tunecli is timed against, on the same threads."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Run = Callable[[], Sequence[Any]]


def onnx_runtime(model: str | bytes, feeds: Mapping[str, Any], threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def open_vino(model: str, feeds: Mapping[str, Any], threads: int, float32: bool = True) -> Run:
    """Unless held to `float32`, it takes bfloat16 where the chip has it."""
    # With its telemetry package unimportable, OpenVINO uses a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(value.shape) for name, value in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if float32 else {}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(dict(feeds), share_inputs=True, share_outputs=True).to_tuple()


def largest_error(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """Over all outputs, as a share of each one's largest value."""
    pairs = zip(outputs, expected, strict=True)
    return float(
        np.max([np.abs(got - want).max() / (np.abs(want).max() or 1) for got, want in pairs])
    )
