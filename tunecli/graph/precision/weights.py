"""A float32 layer's weight and bias as the constants of its narrow task."""

import numpy as np

from tunecli.graph.precision.calibration import Statistics, fixed_encoding, smoothing
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import SHORT_WEIGHT, Formats, NarrowConv, NarrowMatmul
from tunecli.ops.quantisation import COLUMN_NORM, TOPS, mixed, to_float_format
from tunecli.ops.task import Array


def narrow_constants(
    task: NarrowConv | NarrowMatmul, weight: Array, bias: Array | None, seen: Statistics | None
) -> dict[str, Array]:
    """By operand name, for a float32 input and output. An integer task always has a bias."""
    formats, (inputs, outputs) = task.formats, task.channels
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


def blockwise_constants(task: BlockwiseMatmul, weight: Array) -> dict[str, Array]:
    padded = np.pad(weight, ((0, -task.k % task.block), (0, 0)))
    blocks, top = padded.reshape(-1, task.block, task.n), (1 << task.bits) - 1
    # Each block's range takes in zero, which then has a code of its own.
    low, high = blocks.min(axis=1, initial=0), blocks.max(axis=1, initial=0)
    scales = np.maximum(high / top - low / top, np.finfo(np.float32).tiny)
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(blocks / scales[:, None]) + zeros[:, None], 0, top).astype(np.uint8)
    return {
        "weight": codes.reshape(-1, task.n)[: task.k],
        "scales": scales,
        "zero_points": zeros.astype(np.uint8),
    }


def _weight_scales(formats: Formats, rows: Array) -> Array:
    """For each output channel, the finest step with which no input overflows an int32 sum."""
    sizes, depth = np.abs(rows), rows.shape[1]
    largest = SHORT_WEIGHT if formats.short_weights else np.iinfo(formats.weight).max
    scale = sizes.max(1) / largest
    if formats.precision == "int16" and formats.scaling == "rows":
        norms = np.sqrt(np.einsum("ok,ok->o", sizes, sizes, dtype=float))
        scale = np.maximum(scale, norms / COLUMN_NORM)
    elif formats.precision == "int16":
        # Rounding may add a half to each weight.
        scale = np.maximum(
            scale, sizes.sum(1, float) / ((2**31 - 1) / TOPS[formats.levels] - depth)
        )
    return np.where(scale < np.finfo(np.float32).tiny, 1, scale).astype(np.float32)
