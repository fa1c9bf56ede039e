"""Runs the nodes that have no generated code in ONNX's reference evaluator."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tunecli.artifact.plan import OPAQUE, Fallback, HostBuffer, numpy_type
from tunecli.errors import InputError, UnsupportedError


class FallbackRunner:
    def __init__(self, step: Fallback, buffers: Mapping[str, HostBuffer]) -> None:
        # Imported here so that a model without fallbacks loads without onnx.
        import onnx
        from onnx.reference import ReferenceEvaluator

        self.step = step
        self._buffers = buffers
        self._evaluator = ReferenceEvaluator(onnx.load_from_string(step.model))

    def run(self, arrays: dict[str, Any]) -> None:
        """Read the step's inputs from `arrays`, and add its outputs."""
        step = self.step
        names = zip(self._evaluator.input_names, step.inputs, strict=True)
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, {own: arrays[name] for own, name in names})
        except Exception as error:
            raise InputError(
                f"{self._node} failed in ONNX's reference evaluator "
                f"({type(error).__name__}: {error}); check the model's inputs"
            ) from error
        for name, result in zip(step.outputs, results, strict=True):
            arrays[name] = self._conform(result, self._buffers[name])

    @property
    def _node(self) -> str:
        return f"node {self.step.label!r} ({', '.join(self.step.op_types)})"

    def _conform(self, result: Any, buffer: HostBuffer) -> Any:
        if buffer.dtype == OPAQUE:
            return result
        # Always a copy: the evaluator may hand back a view of an input or of its own constants.
        array = np.array(result, numpy_type(buffer.dtype), order="C")
        if buffer.shape is not None and array.shape != buffer.shape:
            raise UnsupportedError(
                f"{self._node} gave shape {list(array.shape)} where the model's types promise "
                f"{list(buffer.shape)}; check the shapes that the model declares"
            )
        return array
