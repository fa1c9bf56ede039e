"""Operands that are read through strides, counted in elements."""

import math

import numpy as np

from tunecli.ops.task import Array, Shape


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Shape, strides: Shape) -> int:
    """The elements from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def view(flat: Array, shape: Shape, strides: Shape) -> Array:
    """The values that a view of a flat operand holds, with floats as float64."""
    steps = tuple(stride * flat.itemsize for stride in strides)
    values = np.lib.stride_tricks.as_strided(flat, shape, steps, writeable=False)
    return values.astype(flat.dtype if flat.dtype.kind == "i" else np.float64)
