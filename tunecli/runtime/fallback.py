"""Runs the nodes that have no generated code."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tunecli.artifact.plan import OPAQUE, Fallback, HostBuffer
from tunecli.errors import InputError, UnsupportedError
from tunecli.ops.task import numpy_type
from tunecli.runtime.termination import check_termination


class FallbackRunner:
    """Raises UnsupportedError if nothing that is installed can be trusted with the step."""

    def __init__(self, step: Fallback, buffers: Mapping[str, HostBuffer]) -> None:
        # Imported here so that a model without fallbacks loads without onnx.
        from tunecli.runtime.fallback_engines import open_engine

        self.step = step
        self._buffers = buffers
        self._engine = open_engine(step.model, for_reference=step.for_reference)

    def run(self, arrays: dict[str, Any]) -> None:
        """Read the step's inputs from `arrays`, and add its outputs."""
        step = self.step
        try:
            with np.errstate(all="ignore"):
                results = self._engine.run([arrays[name] for name in step.inputs])
        except Exception as error:
            check_termination()
            raise InputError(
                f"{self._node} failed in {self._engine.name} "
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
        # Always a copy: an engine may hand back a view of an input or of its own constants.
        array = np.array(result, numpy_type(buffer.dtype), order="C")
        promised = array.shape if buffer.shape is None else buffer.shape
        fixed = (
            pair for pair in zip(promised, array.shape, strict=True) if isinstance(pair[0], int)
        )
        if len(promised) != array.ndim or any(size != found for size, found in fixed):
            raise UnsupportedError(
                f"{self._node} gave shape {list(array.shape)} where the model's types promise "
                f"{list(promised)}; check the shapes that the model declares"
            )
        return array
