"""Inputs for a model that is timed or compared without any."""

import math
from collections.abc import Mapping

import numpy as np

from tunecli.artifact.plan import OPAQUE, Plan
from tunecli.errors import InputError
from tunecli.ops.task import Array, numpy_type
from tunecli.sizes import substitute, typical
from tunecli.targets.cpu.cores import memory_bytes


def example_inputs(
    plan: Plan, rng: np.random.Generator, sizes: Mapping[str, int] | None = None
) -> Mapping[str, Array]:
    """Finite inputs: standard normal floats, indices in range, and masks that hide nothing.

    An open axis that `sizes` leaves out has its typical size.
    """
    chosen = {symbol.name: symbol.typical for symbol in plan.symbols} | dict(sizes or {})
    return {name: _example(name, plan, rng, chosen) for name in plan.inputs}


def _example(name: str, plan: Plan, rng: np.random.Generator, sizes: Mapping[str, int]) -> Array:
    buffer = plan.buffers[name]
    if buffer.shape is None or buffer.dtype == OPAQUE:
        raise InputError(
            f"input {name!r} is no numeric tensor, so it cannot be made up; give it with --inputs"
        )
    dtype, shape = numpy_type(buffer.dtype), substitute(buffer.shape, sizes)
    if min(shape, default=0) < 0 or 8 * math.prod(shape) > memory_bytes():
        raise InputError(f"input {name!r} cannot have the shape {list(shape)}; give other sizes")
    if name in plan.index_limits:
        limit = max(typical(substitute(plan.index_limits[name], sizes)), 1)
        return np.asarray(rng.integers(limit, size=shape), dtype)
    if "mask" in name.lower():
        return np.ones(shape, dtype)
    if dtype.kind in "biu":
        # Both are valid as an index into almost anything.
        return np.asarray(rng.integers(2, size=shape), dtype)
    return np.asarray(rng.standard_normal(shape, np.float32), dtype)
