"""Resize, one axis at a time, through tables of positions and weights made at compile time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tunecli.graph.lowering.expression import Expr, reduce, select, working_dtype
from tunecli.graph.lowering.indices import Index, Indices, new_axes, variables
from tunecli.graph.lowering.operators.elementwise import fold
from tunecli.graph.lowering.operators.gathers import table
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, natural_order
from tunecli.ops.task import Array

_MOST_FUSED_TAPS = 4
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Stretch:
    """What becomes of one axis."""

    size: int
    resized: int
    scale: float
    start: float
    end: float

    def positions(self, mode: str, dtype: type[np.floating]) -> Array | None:
        """Where each output lies in the input, or None for an unknown mode."""
        at, scale = np.arange(self.resized, dtype=dtype), dtype(self.scale)
        last, steps = self.size - 1, max(self.resized - 1, 1)
        centred = (at + 0.5) / scale - 0.5
        along = at * (self.end - self.start) * last / steps
        if self.resized == 1:
            along += (self.end - self.start) * last / 2
        return {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (self.size - self.resized / self.scale) / 2,
            "pytorch_half_pixel": centred * (self.resized > 1),
            "align_corners": at * last / steps,
            "asymmetric": at / scale,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "tf_crop_and_resize": self.start * last + along,
        }.get(mode)


def _cubic_weight(distance: Array, sharpness: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance**2 + 1
    far = sharpness * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@lowers("Resize", static=(1, 2, 3), limits="interpolating integers")
def resize(
    call: Call,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    x, transformation = call.stored(0), coordinate_transformation_mode
    call.require(x.size and mode in ("nearest", "linear", "cubic") and nearest_mode in _ROUNDINGS)
    call.require(mode == "nearest" or x.dtype.startswith("float"))
    stretches = _stretches(call, axes, keep_aspect_ratio_policy)
    order, fused, outside = natural_order(x), 1, {}
    for axis in reversed(order):
        stretch = stretches.get(axis)
        if stretch is None:
            continue
        # Which neighbour is nearest can hang on rounding, which ONNX Runtime does in float32.
        positions = stretch.positions(
            transformation, np.float32 if mode == "nearest" else np.float64
        )
        call.require(positions is not None)
        assert positions is not None
        if transformation == "tf_crop_and_resize":
            beyond = (positions < 0) | (positions > stretch.size - 1)
            outside[axis] = call.builder.constant(beyond)
        if np.array_equal(positions, np.arange(stretch.size)):
            continue
        if mode == "nearest":
            x = _pick(
                call, x, axis, np.clip(_ROUNDINGS[nearest_mode](positions), 0, stretch.size - 1)
            )
            continue
        squeeze = min(stretch.scale, 1) if antialias else 1
        reach = math.ceil((1 if mode == "linear" else 2) / squeeze)
        places = np.floor(positions)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(places - positions[:, None]) * squeeze
        weights = (
            np.maximum(1 - distance, 0)
            if mode == "linear"
            else _cubic_weight(distance, cubic_coeff_a)
        )
        if exclude_outside:
            weights *= (places >= 0) & (places < stretch.size)
        totals = weights.sum(axis=1, keepdims=True)
        weights /= np.where(totals == 0, 1, totals)
        if fused > 1 and fused * 2 * reach > _MOST_FUSED_TAPS:
            x, fused = call.reusable(x), 1
        x = _blend(call, x, axis, np.clip(places, 0, stretch.size - 1), weights)
        # Along the contiguous axis each lane loads for itself, which is worth doing only once.
        fused *= _MOST_FUSED_TAPS if axis == order[-1] else 2 * reach

    def element(at: Indices) -> Expr:
        value = x(at)
        for axis, beyond in outside.items():
            value = select(beyond([at[axis]]), extrapolation_value, value)
        return value

    call.require(x.shape == call.output_shape)
    return call.result(element)


def _stretches(call: Call, named: tuple[int, ...], policy: str) -> dict[int, _Stretch]:
    shape, resized = call.shape(), call.output_shape
    axes = [call.axis(axis) for axis in named or range(len(shape))]
    scales, sizes = call.static(2), call.static(3)
    if sizes:
        scales = [size / shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
    crops = call.node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = (call.static(1) if crops else None) or [0] * len(axes) + [1] * len(axes)
    call.require(scales and len(scales) == len(axes) and len(region) == 2 * len(axes))
    stretches = zip(axes, scales or (), region, region[len(axes) :], strict=False)
    return {
        axis: _Stretch(shape[axis], resized[axis], scale, start, end)
        for axis, scale, start, end in stretches
        if (scale, start, end) != (1, 0, 1)
    }


def _with_axis(x: Tensor, axis: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _pick(call: Call, x: Tensor, axis: int, places: Array) -> Tensor:
    shape, repeats = _with_axis(x, axis, len(places)), max(len(places) // x.shape[axis], 1)
    if np.array_equal(places, np.arange(len(places)) // repeats):
        return Tensor(shape, x.dtype, lambda at: x(replaced(at, axis, at[axis] // repeats)))
    place = table(call, places.astype(np.int64))
    return Tensor(shape, x.dtype, lambda at: x(replaced(at, axis, place([at[axis]]))))


def _blend(call: Call, x: Tensor, axis: int, places: Array, weights: Array) -> Tensor:
    dtype, (size, taps) = working_dtype(x.dtype), places.shape
    place = table(call, places.T.astype(np.int64))
    weight = call.builder.constant(weights.T.astype(dtype))

    def element(at: Indices) -> Expr:
        def term(tap: Index) -> Expr:
            return x(replaced(at, axis, place((tap, at[axis])))) * weight((tap, at[axis]))

        if taps <= _MOST_FUSED_TAPS:
            return fold("add", *(term(Index(tap)) for tap in range(taps)))
        (tap,) = new_axes([taps])
        return reduce("add", term(tap), variables([tap]))

    return Tensor(_with_axis(x, axis, size), dtype, element)
