"""Checks and times a compiled model against ONNX Runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.comparison.latency import Latency, interleave
from tunecli.comparison.outputs import Agreement, agreement
from tunecli.errors import ModelError, UsageError
from tunecli.runtime.fallback_engines import onnx_runtime, session_class
from tunecli.runtime.model import Model

_FATAL_ONLY = 4
_NUDGES = 3
_EXACT_INTEGERS = "session.x64quantprecision"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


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
    if (onnxruntime := onnx_runtime()) is None:
        raise UsageError(
            "--compare needs ONNX Runtime, which is not installed; run `pip install onnxruntime`"
        )
    if not path.is_file():
        raise ModelError(f"there is no file {path}; --compare takes the model's ONNX file")
    options, providers = _settings(onnxruntime, model, path)
    open_session = partial(session_class(onnxruntime), sess_options=options, providers=providers)
    names = [output.name for output in model.get_outputs()]
    ours = model.run(names, inputs)

    def run_changed(changed: bytes | str, feed: Mapping[str, Any]) -> Any:
        return open_session(changed).run(names, feed)

    try:
        session = open_session(str(path))
        theirs = session.run(names, dict(inputs))
        rounded = []
        if not all(agreement(*pair, rtol, atol).matches for pair in zip(ours, theirs, strict=True)):
            # On x86 without VNNI, its default int8 sums saturate. It is still timed as it was.
            options.add_session_config_entry(_EXACT_INTEGERS, "1")
            theirs = run_changed(str(path), inputs)
            rounded = _rounded(model, path, inputs, run_changed) if rtol is None else []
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
            name: agreement(got, expected, rtol, atol, others)
            for name, got, expected, *others in zip(names, ours, theirs, *rounded, strict=True)
        },
        ours=latencies["ours"],
        theirs=latencies["theirs"],
        provider=session.get_providers()[0],
        version=onnxruntime.__version__,
    )


def rival_session(model: Model, source: Path | bytes) -> Any:
    """ONNX Runtime's session on the model's device and threads, or None if there can be none."""
    if (onnxruntime := onnx_runtime()) is None:
        return None
    path = source if isinstance(source, Path) else Path()
    options, providers = _settings(onnxruntime, model, path)
    if model.target.provider not in providers:
        return None
    given = str(source) if isinstance(source, Path) else source
    return session_class(onnxruntime)(given, options, providers=providers)


def _settings(onnxruntime: Any, model: Model, path: Path) -> tuple[Any, list[str]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # Its errors arrive as exceptions too.
    options.intra_op_num_threads = model.threads or 0
    options.add_session_config_entry(_WEIGHTS_FOLDER, str(path.absolute().parent))
    wanted = dict.fromkeys((model.target.provider, "CPUExecutionProvider"))
    available = onnxruntime.get_available_providers()
    return options, [name for name in wanted if name in available]


def _rounded(
    model: Model,
    path: Path,
    inputs: Mapping[str, Any],
    run: Callable[[bytes, Mapping[str, Any]], Any],
) -> list[Any]:
    """The outputs under other roundings, or none where all the arithmetic is float32."""
    import onnx

    from tunecli.comparison.rounding import nudged, rounding_error

    written = onnx.load(path, format="protobuf", load_external_data=False)
    kernels = model.artifact.plan.kernels
    error = rounding_error(written, {kernel.precision for kernel in kernels})
    rng = np.random.default_rng(0)
    changed = (nudged(written, inputs, error, rng) for _ in range(_NUDGES if error else 0))
    return [run(proto.SerializeToString(), feed) for proto, feed in changed]
