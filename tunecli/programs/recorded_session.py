"""ONNX Runtime's own session and binding, which also tell a recorder of each call."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.capi import onnxruntime_inference_collection as original

from tunecli.programs.launch import RECORDING
from tunecli.programs.recorder import Recorder, recorder_for
from tunecli.session.pointers import array_at

_FOLDER = Path(os.environ[RECORDING])
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


class InferenceSession(original.InferenceSession):  # type: ignore[misc]
    _tunecli_recorder: Recorder | None = None

    def __init__(self, path_or_bytes: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(path_or_bytes, *arguments, **options)
        threads = self.get_session_options().intra_op_num_threads
        self._tunecli_recorder = recorder_for(_FOLDER, path_or_bytes, threads)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        started = time.perf_counter()
        results = super().run(output_names, input_feed, run_options)
        _record(self, input_feed, time.perf_counter() - started)
        return results

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        started = time.perf_counter()
        results = super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
        _record(self, input_dict_ort_values, time.perf_counter() - started)
        return results

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        started, feed = time.perf_counter(), dict(input_feed)

        def record_and_call(results: Any, data: Any, error: str) -> None:
            if not error:
                _record(self, feed, time.perf_counter() - started)
            callback(results, data, error)

        return super().run_async(output_names, input_feed, record_and_call, user_data, run_options)

    def io_binding(self) -> "IOBinding":
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        started = time.perf_counter()
        super().run_with_iobinding(iobinding, run_options)
        if isinstance(iobinding, IOBinding):
            _record(self, iobinding.tunecli_inputs, time.perf_counter() - started)


class IOBinding(original.IOBinding):  # type: ignore[misc]
    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self.tunecli_inputs: dict[str, Any] = {}
        """None for one that cannot be read from here."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self.tunecli_inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self.tunecli_inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        self.tunecli_inputs[name] = None
        if device_type == "cpu":
            # ONNX's numbers for types need the onnx package, which the program may not have.
            with suppress(ImportError):
                self.tunecli_inputs[name] = array_at(name, buffer_ptr, shape, element_type)

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.tunecli_inputs.clear()


def _record(session: InferenceSession, feed: Mapping[str, Any], seconds: float) -> None:
    """A call with an input that is no tensor in the host's memory is passed over."""
    if session._tunecli_recorder is None:
        return
    try:
        arrays = {name: _array(session, name, value) for name, value in feed.items()}
    except Exception:
        return
    session._tunecli_recorder.add(arrays, seconds)


def _array(session: InferenceSession, name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, original.OrtValue) and value.device_name() == "cpu":
        return value.numpy()
    if not isinstance(value, list | tuple | int | float | np.generic):
        raise TypeError(name)
    # Python's numbers take the type that the model declares, as they do in ONNX Runtime.
    declared = {tensor.name: tensor.type for tensor in session.get_inputs()}[name]
    element = declared.removeprefix("tensor(").removesuffix(")")
    return np.asarray(value, _NUMPY_NAMES.get(element, element))
