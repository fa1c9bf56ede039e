"""Sampling an image at positions that come from the data."""

import math

from tunecli.graph.lowering.expression import TRUE, Expr, apply, cast, reduce, select, within
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.operators.elementwise import clip
from tunecli.graph.lowering.operators.joins import reflected
from tunecli.graph.lowering.operators.resize_taps import cubic_weights
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_SHARPNESS = -0.75
_FARTHEST = 2.0**30
"""Positions are cut off here, so that they are integers whatever the grid holds."""


@lowers("GridSample", limits="integers")
def grid_sample(
    call: Call, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    x, grid = call.stored(0), call.stored(1)
    sizes = x.shape[2:]
    call.require(mode in _TAPS and padding_mode in ("zeros", "border", "reflection"))
    call.require(x.size and x.dtype.startswith("float"))
    call.assume_elements(math.prod(sizes))
    call.require((grid.shape[0], grid.shape[-1]) == (x.shape[0], len(sizes)))

    def element(at: Indices) -> Expr:
        taps, places, weights, inside = new_axes([_TAPS[mode]] * len(sizes)), [], [], TRUE
        for axis, (tap, size) in enumerate(zip(taps, sizes, strict=True)):
            # The grid lists its coordinates from the last axis to the first.
            unit = cast(grid((at[0], *at[2:], Index(len(sizes) - 1 - axis))), x.dtype) + 1
            position = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
            position = clip(position, -_FARTHEST, _FARTHEST)
            first = apply("round" if mode == "nearest" else "floor", position)
            step = tap - (_TAPS[mode] - 1) // 2
            place = Index.of(cast(first, "int64")) + step
            if mode != "nearest":
                distance = apply("abs", position - first - cast(as_value(step), x.dtype))
                weights.append(1 - distance if mode == "linear" else _cubic(distance))
            if padding_mode == "zeros":
                inside &= place.inside(size)
            elif padding_mode == "reflection":
                place = reflected(place, size) if align_corners else _mirrored(place, size)
            places.append(place.clamped(0, size - 1))
        value = within(inside, x((*at[:2], *places)), 0)
        for weight in weights:
            value *= weight
        return reduce("add", value, variables(taps))

    return call.result(element)


def _mirrored(index: Index, size: int) -> Index:
    """Mirrored in the outer edges of the first and last elements, which therefore repeat."""
    folded = index % (2 * size)
    return Index.of(apply("min", as_value(folded), as_value(2 * size - 1 - folded)))


def _cubic(distance: Expr) -> Expr:
    near, far = cubic_weights(distance, _SHARPNESS)
    return select(distance <= 1, near, far)
