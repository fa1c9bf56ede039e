"""Checks and times a compiled model against ONNX Runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunecli.comparison.latency import Latency, interleave
from tunecli.comparison.outputs import Agreement, agreement
from tunecli.errors import ModelError, UsageError
from tunecli.runtime.model import Model

_FATAL_ONLY = 4


@dataclass(frozen=True)
class Comparison:
    outputs: dict[str, Agreement]
    ours: Latency
    theirs: Latency
    provider: str
    version: str

    @property
    def matches(self) -> bool:
        return all(output.matches for output in self.outputs.values())

    @property
    def speedup(self) -> float:
        return self.theirs.median_s / self.ours.median_s


def compare_with_onnxruntime(
    model: Model,
    path: Path,
    inputs: Mapping[str, Any],
    seconds: float,
    rtol: float | None = None,
    atol: float = 0.0,
) -> Comparison:
    """ONNX Runtime gets the same threads, or the GPU if the model and its build both have one."""
    try:
        import onnxruntime
    except ImportError as error:
        raise UsageError(
            "--compare needs ONNX Runtime, which is not installed; run `pip install onnxruntime`"
        ) from error
    if not path.is_file():
        raise ModelError(f"there is no file {path}; --compare takes the model's ONNX file")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # Its errors arrive as exceptions too.
    options.intra_op_num_threads = model.threads or 0
    gpu = ["CUDAExecutionProvider"] if model.target.kind == "cuda" else []
    available = onnxruntime.get_available_providers()
    providers = [name for name in (*gpu, "CPUExecutionProvider") if name in available]
    names = [output.name for output in model.get_outputs()]
    ours = model.run(names, inputs)
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=providers)
        theirs = session.run(names, dict(inputs))
    except Exception as error:  # Its exceptions have no common base of their own.
        raise ModelError(
            f"ONNX Runtime cannot run {path} on these inputs ({str(error).strip()}); "
            "--compare takes the ONNX file that the model was compiled from"
        ) from error
    latencies = interleave(
        {"ours": lambda: model.run(names, inputs), "theirs": lambda: session.run(names, inputs)},
        seconds,
    )
    return Comparison(
        outputs={
            name: agreement(got, expected, rtol, atol)
            for name, got, expected in zip(names, ours, theirs, strict=True)
        },
        ours=latencies["ours"],
        theirs=latencies["theirs"],
        provider=session.get_providers()[0],
        version=onnxruntime.__version__,
    )
