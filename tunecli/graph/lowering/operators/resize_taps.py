"""Which inputs each output of a resized axis reads, and with what weights.

These are constants where the axis is fixed. Otherwise a small kernel works them out in each run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tunecli.graph.lowering.expression import Expr, apply, cast, constant, select, working_dtype
from tunecli.graph.lowering.factors import exact_quotient
from tunecli.graph.lowering.indices import Index, Indices, as_value
from tunecli.graph.lowering.operators.elementwise import fold
from tunecli.graph.lowering.operators.gathers import Places, table
from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Tensor
from tunecli.graph.semantics.protos import DeclinedError
from tunecli.ops.task import Array
from tunecli.sizes import Size, maximum, minimum, symbols_in

ROUNDINGS = {
    "round_prefer_floor": ("ceil", -0.5),
    "round_prefer_ceil": ("floor", 0.5),
    "floor": ("floor", 0.0),
    "ceil": ("ceil", 0.0),
}
CROPPING = "tf_crop_and_resize"
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
_SAMPLE_SIZE = 5


@dataclass(frozen=True)
class Method:
    """A Resize node's attributes."""

    mode: str
    transformation: str
    rounding: str
    sharpness: float
    exclude_outside: bool
    antialias: bool

    @property
    def dtype(self) -> str:
        """Which neighbour is nearest can hang on rounding, which ONNX Runtime does in float32."""
        return "float32" if self.mode == "nearest" else "float64"


@dataclass(frozen=True)
class Stretch:
    """What becomes of one axis."""

    size: Size
    resized: Size
    scale: float | Expr
    start: float | Expr
    end: float | Expr

    @property
    def is_fixed(self) -> bool:
        numbers = not any(isinstance(one, Expr) for one in (self.scale, self.start, self.end))
        return numbers and not symbols_in((self.size, self.resized))

    def positions(self, transformation: str, at: Any, real: Callable[[Any], Any]) -> Any:
        """Where outputs lie in the input. `real` makes a number of the kind that `at` holds."""
        scale, start, last = real(self.scale), real(self.start), real(self.size - 1)
        steps, several = real(maximum(self.resized - 1, 1)), real(minimum(self.resized - 1, 1))
        centred, span = (at + 0.5) / scale - 0.5, real(self.end) - start
        margin = (real(self.size) - real(self.resized) / scale) / 2
        found = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + margin,
            "pytorch_half_pixel": centred * several,
            "align_corners": at * last / steps,
            "asymmetric": at / scale,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            CROPPING: start * last + (at * span * last / steps + (1 - several) * span * last / 2),
        }
        if transformation not in found:
            raise DeclinedError
        return found[transformation]


@dataclass(frozen=True)
class Taps:
    count: int
    places: Places
    """Of a tap and an output."""
    weights: Tensor | None
    """`[tap, output]`, or None where an output is a copy of its one tap."""
    outside: Tensor | None = None
    """The outputs that a crop puts beyond the input."""


def cubic_weights(distance: Any, sharpness: float) -> tuple[Any, Any]:
    """Keys' cubic convolution kernel, up to a distance of 1 and from there to 2."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    return near, sharpness * (distance - 1) * (distance - 2) * (distance - 2)


def taps_of(call: Call, stretch: Stretch, method: Method) -> Taps | None:
    """None where the axis stays as it is."""
    if stretch.is_fixed:
        return _fixed_taps(call, stretch, method)
    repeats = exact_quotient(stretch.resized, stretch.size)
    if method.mode == "nearest" and method.transformation in _PERIODIC and repeats == stretch.scale:
        assert isinstance(repeats, int)
        sample = replace(stretch, size=_SAMPLE_SIZE, resized=_SAMPLE_SIZE * repeats)
        if _repeats(_nearest(_fixed_positions(sample, method), sample, method), repeats):
            return Taps(1, lambda at: at[1] // repeats, None)
    return _open_taps(call, stretch, method)


def _reach(stretch: Stretch, method: Method) -> tuple[int, float]:
    """The taps on each side, and by how much the kernel is widened against aliasing."""
    squeeze = 1.0
    if method.antialias:
        if isinstance(stretch.scale, Expr):
            raise DeclinedError
        squeeze = min(stretch.scale, 1)
    return math.ceil((1 if method.mode == "linear" else 2) / squeeze), squeeze


def _fixed_positions(stretch: Stretch, method: Method) -> Array:
    at = np.arange(stretch.resized, dtype=method.dtype)
    return np.asarray(stretch.positions(method.transformation, at, at.dtype.type))


def _nearest(positions: Array, stretch: Stretch, method: Method) -> Array:
    function, shift = ROUNDINGS[method.rounding]
    rounded = (np.floor if function == "floor" else np.ceil)(positions + shift)
    return np.asarray(np.clip(rounded, 0, stretch.size - 1), np.int64)


def _repeats(places: Array, times: int) -> bool:
    return np.array_equal(places, np.arange(len(places)) // times)


def _fixed_taps(call: Call, stretch: Stretch, method: Method) -> Taps | None:
    positions, outside = _fixed_positions(stretch, method), None
    if np.array_equal(positions, np.arange(stretch.size)):
        return None
    if method.transformation == CROPPING:
        outside = call.builder.constant((positions < 0) | (positions > stretch.size - 1))
    if method.mode == "nearest":
        places, times = _nearest(positions, stretch, method), max(len(positions) // stretch.size, 1)
        if _repeats(places, times):
            return Taps(1, lambda at: at[1] // times, None, outside)
        return Taps(1, table(call, places[None]), None, outside)
    reach, squeeze = _reach(stretch, method)
    places = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(places - positions) * squeeze
    weights = np.maximum(1 - distance, 0)
    if method.mode == "cubic":
        near, far = cubic_weights(distance, method.sharpness)
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    if method.exclude_outside:
        weights *= (places >= 0) & (places < stretch.size)
    totals = weights.sum(axis=0)
    weights /= np.where(totals == 0, 1, totals)
    found = table(call, np.clip(places, 0, stretch.size - 1).astype(np.int64))
    dtype = working_dtype(call.output_dtype)
    return Taps(2 * reach, found, call.builder.constant(weights.astype(dtype)), outside)


def _open_taps(call: Call, stretch: Stretch, method: Method) -> Taps:
    dtype, last = method.dtype, stretch.size - 1
    nearest = method.mode == "nearest"
    reach, squeeze = (1, 1.0) if nearest else _reach(stretch, method)
    shape = (1 if nearest else 2 * reach, stretch.resized)
    call.assume_elements(stretch.size)

    def real(number: Any) -> Expr:
        return cast(number, dtype) if isinstance(number, Expr) else constant(number, dtype)

    def position(output: Index) -> Expr:
        found: Expr = stretch.positions(method.transformation, real(as_value(output)), real)
        return found

    def source(tap: Index, output: Index) -> Expr:
        function, shift = ROUNDINGS[method.rounding if nearest else "floor"]
        rounded = apply("floor" if function == "floor" else "ceil", position(output) + shift)
        return rounded + real(as_value(tap + 1 - reach))

    def share(tap: Index, output: Index) -> Expr:
        place = source(tap, output)
        distance = apply("abs", place - position(output)) * squeeze
        weight = apply("max", 1 - distance, 0)
        if method.mode == "cubic":
            near, far = cubic_weights(distance, method.sharpness)
            weight = select(distance <= 1, near, select(distance < 2, far, 0))
        return (
            select((place >= 0) & (place <= last), weight, 0) if method.exclude_outside else weight
        )

    def weight(at: Indices) -> Expr:
        total = fold("add", *(share(Index(tap), at[1]) for tap in range(shape[0])))
        return cast(share(*at) / select(total.equals(0), 1, total), call.output_dtype)

    def place(at: Indices) -> Expr:
        return as_value(Index.of(cast(source(*at), "int64")).clamped(0, last))

    def is_outside(at: Indices) -> Expr:
        return (position(at[0]) < 0) | (position(at[0]) > last)

    def stored(shape: tuple[Size, ...], dtype: str, element: Callable[[Indices], Expr]) -> Tensor:
        return call.builder.store(Tensor(shape, dtype, element, nodes=(call.node,)))

    places = stored(shape, "int64", place)
    weights = None if nearest else stored(shape, working_dtype(call.output_dtype), weight)
    outside = stored(shape[1:], "bool", is_outside) if method.transformation == CROPPING else None
    return Taps(shape[0], lambda at: Index.of(places(at)), weights, outside)
