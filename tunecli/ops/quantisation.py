"""How floats are rounded to a narrow format. Kernels take the same float32 steps, bit for bit."""

import numpy as np

from tunecli.ops.task import Array, numpy_type

TOPS = {"uint8": 255, "uint16": 4095}
"""The largest stored activation. Twelve bits leave room in an int32 sum for precise weights."""
ROW_STEPS = 254
"""Across a row's range. One is to spare, so that rounding cannot leave a byte."""
ROW_NORM, COLUMN_NORM = 32000, 65000
"""The L2 norms of an int16 product's rows and columns, whose product bounds every sum."""
LEAST_SPREAD = 1e-15
"""A row that spreads less counts as this, so that its gain is finite."""
MIXED_SPACING = 16
"""Between the channels that `mixed` combines, so that no vector has to be shuffled."""


def to_float_format(x: Array, precision: str) -> Array:
    """The nearest values of bfloat16, float16 or tf32. The last is held in float32."""
    if precision != "tf32":
        return x.astype(numpy_type(precision))
    bits = np.asarray(x, np.float32).view(np.uint32)
    return np.where(np.isnan(x), x, ((bits + 0x1000) & ~np.uint32(0x1FFF)).view(np.float32))


def steps_from_zero(scaled: Array, zero: Array, dtype: str) -> Array:
    """A scaled value as `dtype` stores it, less the zero point."""
    return np.clip(np.rint(scaled), -zero, TOPS[dtype] - zero)


def by_tensor(x: Array, dtype: str) -> Array:
    """`x` after a round trip through its own range, as in DynamicQuantizeLinear."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(TOPS[dtype]) or np.float32(1)
    zero = np.rint(np.clip(-low / scale, 0, TOPS[dtype]))
    return steps_from_zero(x / scale, zero, dtype).astype(np.float64) * scale


def hadamard(x: Array, count: int, spacing: int = 1) -> Array:
    """Hadamard transforms of `count` evenly spaced channels each, along the last axis.

    They share an outlier out among those channels. Transforming twice multiplies by `count`, and so
    does the product of two transformed operands.
    """
    for stage in range(count.bit_length() - 1):
        first, second = np.moveaxis(x.reshape(-1, 2, spacing << stage), 1, 0)
        x = np.stack([first + second, first - second], 1).reshape(x.shape)
    return x


def mixed(x: Array, count: int) -> Array:
    return hadamard(x, count, MIXED_SPACING)


def by_rows(x: Array, precision: str) -> Array:
    """`x` after a round trip in which each row has a scale of its own."""
    if precision == "int16":
        steps, spread = ROW_NORM, np.sqrt(np.square(x).sum(-1, keepdims=True))
    else:
        steps = ROW_STEPS
        spread = x.max(-1, keepdims=True, initial=0) - x.min(-1, keepdims=True, initial=0)
    gain = np.float32(steps) / np.maximum(spread, np.float32(LEAST_SPREAD))
    return np.rint(x * gain).astype(np.float64) / gain
