"""Sampling an image at positions that come from the data."""

import math

from tunecli.graph.lowering.expression import (
    TRUE,
    Expr,
    apply,
    cast,
    constant,
    reduce,
    select,
    working_dtype,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, flatten, new_axes, variables
from tunecli.graph.lowering.operators.elementwise import clip
from tunecli.graph.lowering.operators.joins import reflected
from tunecli.graph.lowering.operators.resize_taps import cubic_weights
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, row_major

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

    dtype, window = working_dtype(x.dtype), (_TAPS[mode],) * len(sizes)

    def tap_of(at: Indices) -> tuple[Expr, Expr, Expr]:
        """A tap's place in a channel, its weight, and whether it lies in the image."""
        taps, pixel = at[1 : 1 + len(sizes)], at[1 + len(sizes) :]
        places, weight, inside = [], constant(1, dtype), TRUE
        for axis, (tap, size) in enumerate(zip(taps, sizes, strict=True)):
            # The grid lists its coordinates from the last axis to the first.
            unit = cast(grid((at[0], *pixel, Index(len(sizes) - 1 - axis))), x.dtype) + 1
            position = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
            position = clip(position, -_FARTHEST, _FARTHEST)
            first = apply("round" if mode == "nearest" else "floor", position)
            step = tap - (_TAPS[mode] - 1) // 2
            place = Index.of(cast(first, "int64")) + step
            if mode != "nearest":
                distance = apply("abs", position - first - cast(as_value(step), x.dtype))
                weight = (1 - distance if mode == "linear" else _cubic(distance)) * weight
            if padding_mode == "zeros":
                inside &= place.inside(size)
            elif padding_mode == "reflection":
                place = reflected(place, size) if align_corners else _mirrored(place, size)
            places.append(place.clamped(0, size - 1))
        return as_value(flatten(places, sizes)), weight, inside

    def table(part: int, dtype: str) -> Tensor:
        """Worked out once for all channels."""
        shape = (x.shape[0], *window, *grid.shape[1:-1])
        tensor = Tensor(shape, dtype, lambda at: tap_of(at)[part], nodes=call.nodes)
        return call.builder.store(tensor, row_major(len(shape)))

    places, weights, inside = table(0, "int64"), table(1, dtype), table(2, "bool")
    flat = x.reshaped((*x.shape[:2], math.prod(sizes)))

    def element(at: Indices) -> Expr:
        taps = new_axes(window)
        tap = (at[0], *taps, *at[2:])
        value = select(inside(tap), flat((*at[:2], Index.of(places(tap)))), 0)
        return reduce("add", value * weights(tap), variables(taps))

    return call.result(element)


def _mirrored(index: Index, size: int) -> Index:
    """Mirrored in the outer edges of the first and last elements, which therefore repeat."""
    folded = index % (2 * size)
    return Index.of(apply("min", as_value(folded), as_value(2 * size - 1 - folded)))


def _cubic(distance: Expr) -> Expr:
    near, far = cubic_weights(distance, _SHARPNESS)
    return select(distance <= 1, near, far)
