"""Inputs for a model that is timed or compared without any."""

from collections.abc import Mapping

import numpy as np

from tunecli.artifact.plan import OPAQUE, Plan, numpy_type
from tunecli.errors import InputError
from tunecli.ops.task import Array


def example_inputs(plan: Plan, rng: np.random.Generator) -> Mapping[str, Array]:
    """Finite inputs: standard normal floats, indices in range, and masks that hide nothing."""
    return {name: _example(name, plan, rng) for name in plan.inputs}


def _example(name: str, plan: Plan, rng: np.random.Generator) -> Array:
    buffer = plan.buffers[name]
    if buffer.shape is None or buffer.dtype == OPAQUE:
        raise InputError(
            f"input {name!r} is no numeric tensor, so it cannot be made up; give it with --inputs"
        )
    dtype = numpy_type(buffer.dtype)
    if name in plan.index_limits:
        return np.asarray(rng.integers(plan.index_limits[name], size=buffer.shape), dtype)
    if "mask" in name.lower():
        return np.ones(buffer.shape, dtype)
    if dtype.kind in "biu":
        # Both are valid as an index into almost anything.
        return np.asarray(rng.integers(2, size=buffer.shape), dtype)
    return np.asarray(rng.standard_normal(buffer.shape, np.float32), dtype)
