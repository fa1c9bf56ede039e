"""A float32 layer's weight and bias as the constants of its narrow task."""

from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tunecli.graph.precision.calibration import Statistics, fixed_encoding, smoothing
from tunecli.graph.precision.covariance import Covariance
from tunecli.graph.precision.rounding import Rounder
from tunecli.graph.precision.rounding_kernel import Grid
from tunecli.graph.semantics.tensors import release
from tunecli.ops.blockwise import RotatedMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import SHORT_WEIGHT, Formats, NarrowConv, NarrowMatmul
from tunecli.ops.quantisation import COLUMN_NORM, TOPS, hadamard, mixed, to_float_format
from tunecli.ops.task import Array, numpy_type

_SCALES_TRIED = 8
_STRIP = 1008
"""The columns that are rounded at a time. Rows of a power of two would share their cache sets."""
_LOOKUP_SHARE = 0.05
"""How much an embedding's error weighs beside that of the output layer with the same table."""


def narrow_constants(
    task: NarrowConv | NarrowMatmul, weight: Array, bias: Array | None, seen: Statistics | None
) -> dict[str, Array]:
    """By operand name, for a float32 input and output. An integer task always has a bias."""
    formats, (inputs, outputs) = task.formats, task.channels
    weight = weight.astype(np.float32, copy=False)
    if not formats.integer:
        return {"weight": to_float_format(weight, formats.precision)}
    bias = np.zeros(outputs, np.float32) if bias is None else bias
    constants, gain = {}, np.ones(inputs, np.float32)
    if formats.scaling == "rows":
        mean, gain = smoothing(seen, weight)
        constants = {"x_mean": mean, "x_gain": gain}
        bias = bias + mean @ weight
    elif formats.scaling == "fixed":
        assert seen is not None
        encoding = fixed_encoding(seen, formats.levels)
        gain = encoding.gain
        constants = {"x_gain": gain, "x_zero": np.array([encoding.zero], np.int32)}

    # As [group, output, input, tap], so that one code serves every layer.
    groups = task.groups if isinstance(task, Conv) else 1
    by_output = weight if isinstance(task, Conv) else weight.T
    scaled = by_output.reshape(groups, outputs // groups, inputs // groups, -1)
    scaled = scaled / gain.reshape(groups, 1, -1, 1)
    scaled = mixed(scaled, formats.mixed) / np.float32(formats.mixed)
    scale = _weight_scales(formats, scaled.reshape(outputs, -1))
    scaled /= scale.reshape(groups, -1, 1, 1)
    covariance = seen.covariance() if seen and formats.precision == "int8" else None
    if covariance and isinstance(task, NarrowMatmul):
        rounded = _compensated(task, scaled.reshape(outputs, inputs), gain, covariance)
    else:
        rounded = np.rint(scaled)
    if formats.scaling == "fixed" and seen is not None:
        # What rounding the weights adds to the mean output is taken out of the bias.
        mean = (seen.arrays()[2] * gain).reshape(groups, -1)
        bias = bias + np.einsum("goit,gi->go", scaled - rounded, mean).reshape(-1) * scale
    integers = rounded.astype(formats.weight).reshape(by_output.shape)
    integers = integers if isinstance(task, Conv) else integers.T
    return constants | {
        "weight": integers,
        "weight_sums": task.weight_sums(integers),
        "scale": scale,
        "bias": bias.astype(np.float32),
    }


def rotated_constants(
    task: RotatedMatmul,
    weight: Array,
    bias: Array | None,
    seen: Statistics | None,
    *,
    looked_up: bool = False,
) -> dict[str, Array]:
    """By operand name. If `looked_up`, an embedding reads the columns too, and no error cancels."""
    mean, gain = smoothing(seen, weight)
    if looked_up:
        # A channel that the output layer hardly uses is worth as much as any to the embedding.
        gain = np.ones_like(gain)
    # Signs at random keep a pattern in the channels from landing on one coefficient.
    gain = gain * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), task.k)
    transform = hadamard(np.eye(task.block, dtype=np.float32), task.block)

    def rotated(rows: Array) -> Array:
        padded = np.pad(rows, ((0, -len(rows) % task.block), (0, 0)))
        # On a busy machine, threads that meet after each small product take far longer than one.
        with _thread_pools().limit(limits=1, user_api="blas"):
            return (transform @ padded.reshape(-1, task.block, rows.shape[1])).reshape(padded.shape)

    covariance = seen.covariance() if seen else None
    if covariance and looked_up:
        covariance = covariance.widened(_LOOKUP_SHARE)
    grid = Grid(-task.middle, task.middle - 1, _reaches(task.middle))
    rounder = Rounder(grid, covariance.transformed(gain, rotated) if covariance else ())
    codes = np.empty((task.depth, task.n), np.uint8)
    scales = np.empty((task.blocks, task.n), numpy_type("bfloat16"))
    offsets = np.zeros(task.n, np.float32) if bias is None else bias.astype(np.float32)
    for start in range(0, task.n, _STRIP):
        strip = slice(start, start + _STRIP)
        part = weight[:, strip].astype(np.float32)
        offsets[strip] += mean @ part
        levels, scales[:, strip] = rounder(rotated(part / (gain[:, None] * task.block)))
        codes[:, strip] = levels.view(np.uint8) + np.uint8(task.middle)
    release(weight)
    bias = offsets.astype(task.dtype)
    return {"x_mean": mean, "x_gain": gain, "weight": codes, "scales": scales, "bias": bias}


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


def _reaches(middle: int) -> tuple[float, ...]:
    """A block's peak goes to the negative side, which has one more level."""
    return tuple(-(middle + np.linspace(-0.4 * middle**0.5, 0.9, _SCALES_TRIED)))


def _compensated(task: NarrowMatmul, steps: Array, gain: Array, covariance: Covariance) -> Array:
    """The integers for `[n, k]` weights that are in units of their scales."""
    largest = _largest_weight(task.formats)
    groups = covariance.transformed(gain, lambda rows: mixed(rows.T, task.formats.mixed).T)
    return Rounder(Grid(-largest, largest), groups)(steps.T)[0].T


def _largest_weight(formats: Formats) -> int:
    return SHORT_WEIGHT if formats.short_weights else int(np.iinfo(formats.weight).max)


def _weight_scales(formats: Formats, rows: Array) -> Array:
    """For each output channel, the finest step with which no input overflows an int32 sum."""
    sizes, depth = np.abs(rows), rows.shape[1]
    scale = sizes.max(1) / _largest_weight(formats)
    if formats.precision == "int16" and formats.scaling == "rows":
        norms = np.sqrt(np.einsum("ok,ok->o", sizes, sizes, dtype=float))
        scale = np.maximum(scale, norms / COLUMN_NORM)
    elif formats.precision == "int16":
        # Rounding may add a half to each weight.
        scale = np.maximum(
            scale, sizes.sum(1, float) / ((2**31 - 1) / TOPS[formats.levels] - depth)
        )
    return np.where(scale < np.finfo(np.float32).tiny, 1, scale).astype(np.float32)
