"""Pooling over sliding windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.graph.lowering.expression import (
    Expr,
    apply,
    cast,
    reduce,
    select,
    within,
    working_dtype,
)
from tunecli.graph.lowering.indices import (
    Index,
    Indices,
    all_inside,
    as_value,
    flatten,
    new_axes,
    unflatten,
    variables,
)
from tunecli.graph.lowering.operators.elementwise import fold
from tunecli.graph.lowering.operators.rows import raised, root
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, natural_order
from tunecli.graph.semantics.windows import window_axes
from tunecli.ops.conv import Axis
from tunecli.ops.interpreter import identity
from tunecli.ops.task import Array, Shape
from tunecli.sizes import Size, at_most, maximum, symbols_in

WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
"""The attributes that `window_axes` reads."""
# Shape inference has applied `ceil_mode`. The extra window just has taps outside the input.
_POOL = (*WINDOW, "ceil_mode")


@dataclass(frozen=True)
class Window:
    """Fresh loops over a window's taps, and the input positions that they visit."""

    taps: Indices
    places: Indices
    inside: Expr

    @classmethod
    def at(cls, outputs: Sequence[Index], axes: Sequence[Axis]) -> "Window":
        ranges = [_useful_taps(axis) for axis in axes]
        loops = new_axes(map(len, ranges))
        taps = tuple(loop + useful.start for loop, useful in zip(loops, ranges, strict=True))
        places = tuple(
            output * axis.stride + tap * axis.dilation - axis.pad_before
            for output, tap, axis in zip(outputs, taps, axes, strict=True)
        )
        return cls(taps, places, all_inside(places, [axis.size for axis in axes]))


def _useful_taps(axis: Axis) -> range:
    """The taps that some window has inside the input. A window may be far larger than the input."""
    if symbols_in(axis):
        return range(axis.kernel)
    last_window = -(-(axis.size + axis.pad_before + axis.pad_after - axis.reach) // axis.stride)
    first = -((max(last_window, 0) * axis.stride - axis.pad_before) // axis.dilation)
    end = min((axis.size - 1 + axis.pad_before) // axis.dilation + 1, axis.kernel)
    return range(max(first, 0), end)


def _pooled(call: Call) -> tuple[Tensor, tuple[Axis, ...]]:
    shape, kernel = call.shape(), call.node.attributes["kernel_shape"]
    axes = window_axes(call.node, shape[2:], kernel)
    overlaps = any(axis.reach > axis.stride and axis.output != 1 for axis in axes)
    return call.stored(0) if overlaps else call.input(0), axes


def _is_separable(axes: Sequence[Axis], planar: bool) -> bool:
    """Whether two passes, each along a part of the window, are quicker than one."""
    taps = [axis.kernel for axis in axes]
    if len(axes) < 2 or min(taps) < 3:
        return False
    # Along the contiguous axis every tap takes an edge test, or a shuffle.
    return planar or math.prod(taps) >= 3 * sum(taps) * max(axis.stride for axis in axes)


def _peaks(call: Call, x: Tensor, axes: Sequence[Axis], along: Sequence[int]) -> Tensor:
    """The largest element of each window, along some of the tensor's axes."""
    along = sorted(along)
    own = [axes[axis - 2] for axis in along]
    # A tap outside the input may read the edge instead, which its window holds anyway. That needs
    # no select, but is not contiguous along the window's own axes.
    clamps = natural_order(x)[-1] not in along and all(
        axis.dilation == 1 and at_most(maximum(axis.pad_before, axis.pad_after) + 1, axis.kernel)
        for axis in own
    )
    if clamps:
        call.assume_elements(math.prod(axis.size for axis in own))

    def element(at: Indices) -> Expr:
        window, places = Window.at([at[axis] for axis in along], own), list(at)
        for axis, place in zip(along, window.places, strict=True):
            places[axis] = place.clamped(0, x.shape[axis] - 1) if clamps else place
        value = x(places)
        value = value if clamps else within(window.inside, value, identity("peak", value.dtype))
        return reduce("peak", value, variables(window.taps))

    sizes = enumerate(zip(x.shape, call.output_shape, strict=True))
    return Tensor(tuple(pair[axis in along] for axis, pair in sizes), x.dtype, element)


@lowers("MaxPool", attributes=_POOL)
def max_pool(call: Call, *, storage_order: int = 0) -> list[Tensor | None]:
    x, axes = _pooled(call)
    sizes = x.shape[2:]
    peaks, waiting = x, [axis for axis in natural_order(x) if axis > 1]
    if not call.wants(1) and _is_separable(axes, waiting[-1] == natural_order(x)[-1]):
        *first, last = waiting
        peaks, waiting = call.reusable(_peaks(call, x, axes, first)), [last]
    largest = _peaks(call, peaks, axes, waiting)

    def position(at: Indices) -> Expr:
        window = Window.at(at[2:], axes)
        found = within(window.inside, x((*at[:2], *window.places)).equals(largest(at)), False)
        first = select(found, as_value(flatten(window.places, sizes)), math.prod(sizes) - 1)
        place = Index.of(reduce("min", first, variables(window.taps)))
        if storage_order:
            place = flatten(unflatten(place, sizes)[::-1], sizes[::-1])
        return as_value(flatten(at[:2], x.shape[:2]) * math.prod(sizes) + place)

    return call.results(largest, position)


@lowers("AveragePool", attributes=_POOL, limits="a dilated window that overhangs counted pads")
def average_pool(call: Call, *, count_include_pad: int = 0) -> Tensor:
    x, axes = _pooled(call)
    outputs = call.output_shape[2:]
    if count_include_pad:
        # ONNX's tests count the taps beyond the pads, and ONNX Runtime and PyTorch do not. Models
        # come from PyTorch, but it has no dilation, so there nothing settles which is meant.
        sizes = zip(axes, outputs, strict=True)
        call.require(all(axis.dilation == 1 or at_most(size, axis.output) for axis, size in sizes))
    dtype, with_pads = working_dtype(x.dtype), bool(count_include_pad)
    if symbols_in(axes):

        def factor(at: Indices) -> Expr:
            along = (_count(*pair, with_pads) for pair in zip(at, axes, strict=True))
            count = cast(apply("max", fold("mul", *along), 1), dtype)
            return count if call.exact else 1 / count

        table = call.reusable(Tensor(outputs, dtype, factor))
    else:
        counts = np.maximum(_counts(axes, outputs, with_pads), 1)
        table = call.builder.constant((counts if call.exact else 1 / counts).astype(dtype))

    def element(at: Indices) -> Expr:
        window = Window.at(at[2:], axes)
        value = within(window.inside, x((*at[:2], *window.places)), 0)
        total, factor = reduce("add", value, variables(window.taps)), table.broadcast(at[2:])
        return total / factor if call.exact else total * factor

    return call.result(element)


def _counted(axis: Axis, with_pads: bool) -> tuple[Size, Size]:
    """The start and the end of the padded positions that count."""
    end = axis.pad_before + axis.size + axis.pad_after * with_pads
    return 0 if with_pads else axis.pad_before, end


def _counts(axes: Sequence[Axis], outputs: Shape, with_pads: bool) -> Array:
    """The taps that each window divides by. An axis along which that is constant has one entry."""
    counts = np.ones((), np.int64)
    for axis, size in zip(axes, outputs, strict=True):
        places = np.add.outer(np.arange(size) * axis.stride, np.arange(axis.kernel) * axis.dilation)
        start, end = _counted(axis, with_pads)
        along = ((places >= start) & (places < end)).sum(axis=1)
        counts = np.multiply.outer(counts, along if np.ptp(along) else along[:1])
    return counts


def _count(output: Index, axis: Axis, with_pads: bool) -> Expr:
    """The same for one window along one axis, where open sizes rule out a constant."""

    def taps_before(place: Size) -> Index:
        taps = (place - output * axis.stride + (axis.dilation - 1)) // axis.dilation
        if taps.at_least(axis.kernel) or taps.at_most(0):
            return Index(0 if taps.at_most(0) else axis.kernel)
        return taps.clamped(0, axis.kernel)

    start, end = _counted(axis, with_pads)
    return as_value(taps_before(end) - taps_before(start))


@lowers("LpPool", attributes=_POOL)
def norm_pool(call: Call, *, p: int = 2) -> Tensor:
    x, axes = _pooled(call)

    def element(at: Indices) -> Expr:
        window = Window.at(at[2:], axes)
        value = within(window.inside, x((*at[:2], *window.places)), 0)
        return root(reduce("add", raised(value, p), variables(window.taps)), p)

    return call.result(element)
