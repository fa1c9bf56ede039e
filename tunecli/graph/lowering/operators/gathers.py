"""Reading and writing at indices that come from the data. One out of range is a fault."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tunecli.graph.lowering.expression import Expr, apply, cast, select
from tunecli.graph.lowering.indices import (
    Index,
    Indices,
    as_value,
    linear,
    new_axes,
    unflatten,
    variables,
)
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, natural_order, row_major
from tunecli.ops.nest import Function
from tunecli.ops.task import Array, Shape
from tunecli.sizes import Symbolic, maximum, minimum, symbols_in

Places = Callable[[Sequence[Index]], Index]
_COMBINED: dict[str, Function] = {"add": "add", "mul": "mul", "max": "max", "min": "min"}


def table(call: Call, places: Array) -> Places:
    """Constant indices that are known to be in range. Evenly spaced ones need no memory."""
    first = int(places.flat[0])
    steps = [
        int(np.take(places, 1, axis).flat[0]) - first if size > 1 else 0
        for axis, size in enumerate(places.shape)
    ]
    grid: tuple[Array, ...] = np.indices(places.shape, sparse=True)
    if np.all(places == first + sum(at * step for at, step in zip(grid, steps, strict=True))):
        return lambda at: linear(at, steps, first)
    stored = call.builder.constant(places.astype(np.int64))
    return lambda at: Index.of(stored(at))


def _places(call: Call, position: int, size: int, column: int | None = None) -> Places:
    """An input as indices of an axis, negative ones counting from its end.

    With a column, only that one of the input's last axis.
    """
    call.require(size)
    known = call.known(position)
    if known is not None and known.size:
        known = known if column is None else known[..., column]
        if known.size == 1 and symbols_in((index := known.item(), size)):
            # One slice, such as a loop's own, is a view.
            for limit in (index + 1, -index):
                call.assume(limit, size, "an index must be within its axis")
            return lambda _: Index(index + size * minimum(maximum(-index, 0), 1))
        is_fixed = known.dtype != object and not isinstance(size, Symbolic)
        if is_fixed and -size <= known.min() and known.max() < size:
            return table(call, np.asarray(known.astype(np.int64) % size))
    indices = call.stored(position)
    # A bad index reads the first element while it is reported.
    call.assume(minimum(indices.size, 1), size, "there are indices into an empty axis")

    def place(at: Sequence[Index]) -> Index:
        index = cast(indices(at if column is None else (*at, Index(column))), "int64")
        return Index.of(select(index < 0, index + size, index)).checked(size)

    return place


@lowers("Gather")
def gather(call: Call, *, axis: int = 0) -> Tensor:
    x, axis = call.input(0), call.axis(axis)
    place, end = _places(call, 1, x.shape[axis]), axis + len(call.shape(1))
    return call.result(lambda at: x((*at[:axis], place(at[axis:end]), *at[end:])))


def _assume_fit(call: Call, axis: int) -> None:
    """The indices must reach no further than the data along the other axes."""
    call.require(len(call.shape(0)) == len(call.shape(1)))
    for at, (ours, theirs) in enumerate(zip(call.shape(1), call.shape(0), strict=True)):
        if at != axis:
            call.assume(ours, theirs, "the indices may not have more rows than the data")


@lowers("GatherElements")
def gather_elements(call: Call, *, axis: int = 0) -> Tensor:
    x, axis = call.input(0), call.axis(axis)
    _assume_fit(call, axis)
    place = _places(call, 1, x.shape[axis])
    return call.result(lambda at: x(replaced(at, axis, place(at))))


def _tuples(call: Call, sizes: Shape) -> tuple[list[Places], int]:
    """The columns of an input of index tuples, and the number of axes before them."""
    *outer, depth = call.shape(1)
    call.require(depth <= len(sizes))
    return [_places(call, 1, sizes[column], column) for column in range(depth)], len(outer)


@lowers("GatherND")
def gather_tuples(call: Call, *, batch_dims: int = 0) -> Tensor:
    x = call.input(0)
    call.check(0 <= batch_dims < len(call.shape(1)), "batch_dims is out of range")
    call.require(x.shape[:batch_dims] == call.shape(1)[:batch_dims])
    columns, outer = _tuples(call, x.shape[batch_dims:])
    return call.result(
        lambda at: x((*at[:batch_dims], *(place(at[:outer]) for place in columns), *at[outer:]))
    )


@lowers("ReverseSequence")
def reverse_sequence(call: Call, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x, lengths, steps = call.input(0), call.stored(1), call.shape()[time_axis]
    call.require(lengths.shape == (x.shape[batch_axis],))

    def element(at: Indices) -> Expr:
        length, step = Index.of(lengths([at[batch_axis]])).checked(steps + 1), at[time_axis]
        source = select(step.below(length), as_value(length - 1 - step), as_value(step))
        return x(replaced(at, time_axis, Index.of(source)))

    return call.result(element)


def _scatter(
    call: Call,
    data: Tensor,
    updates: Tensor,
    target: Callable[[Indices], Indices],
    colliding: Sequence[int],
    reduction: str = "none",
) -> Tensor:
    """The data with the updates applied. Updates that differ only along `colliding` may meet."""
    call.require(reduction == "none" or reduction in _COMBINED)

    def statements(output: Tensor) -> list[Statement]:
        everywhere, at = new_axes(data.shape), new_axes(updates.shape)
        old, new = output(target(at)), updates(at)
        if reduction != "none":
            either = reduction == "add" and new.dtype == "bool"
            new = apply("or" if either else _COMBINED[reduction], old, new)
        ordered = tuple(variables(at[axis] for axis in colliding))
        return [
            Statement(tuple(variables(everywhere)), output(everywhere), data(everywhere)),
            Statement(tuple(variables(at)), old, new, ordered, overwrites=True),
        ]

    order = natural_order(data) if data.view else row_major(data.rank)
    return call.fill(call.output_shape, call.output_dtype, order, statements)


@lowers("ScatterElements", limits="the mean")
def scatter_elements(call: Call, *, axis: int = 0, reduction: str = "none") -> Tensor:
    data, updates, axis = call.lazy(0), call.input(2), call.axis(axis)
    _assume_fit(call, axis)
    call.require(updates.shape == call.shape(1))
    place = _places(call, 1, data.shape[axis])
    return _scatter(
        call, data, updates, lambda at: replaced(at, axis, place(at)), [axis], reduction
    )


@lowers("ScatterND", limits="the mean")
def scatter_tuples(call: Call, *, reduction: str = "none") -> Tensor:
    data, updates = call.lazy(0), call.input(2)
    columns, outer = _tuples(call, data.shape)
    call.require(updates.shape == call.shape(1)[:-1] + data.shape[len(columns) :])

    def target(at: Indices) -> Indices:
        return (*(place(at[:outer]) for place in columns), *at[outer:])

    return _scatter(call, data, updates, target, range(outer), reduction)


@lowers("TensorScatter")
def update_cache(call: Call, *, axis: int = -2, mode: str = "linear") -> Tensor:
    cache, updates, axis = call.lazy(0), call.input(1), call.axis(axis)
    starts, length = call.stored(2) if call.has(2) else None, cache.shape[axis]
    call.require(mode in ("linear", "circular") and axis > 0)
    call.require(all(updates.shape[a] == size for a, size in enumerate(cache.shape) if a != axis))
    call.require(starts is None or starts.shape == cache.shape[:1])
    call.assume(minimum(updates.size, 1), length, "an empty cache cannot be updated")

    def target(at: Indices) -> Indices:
        place = at[axis] + (0 if starts is None else Index.of(starts(at[:1])))
        return replaced(at, axis, place % length if mode == "circular" else place.checked(length))

    return _scatter(call, cache, updates, target, [axis])


@lowers(
    "MaxUnpool",
    attributes=("kernel_shape", "pads", "strides"),
    limits="`output_shape`",
)
def unpool(call: Call) -> Tensor:
    # The attributes only give the output's shape. With `output_shape`, ONNX's reference and
    # ONNX Runtime disagree on what the indices mean.
    x, shape = call.input(0), call.output_shape
    call.require(not call.has(2) and x.shape == call.shape(1))
    place = _places(call, 1, math.prod(shape))
    zeros = call.builder.constant(np.broadcast_to(np.zeros((), x.dtype), shape))
    return _scatter(call, zeros, x, lambda at: unflatten(place(at), shape), range(x.rank))
