"""Reductions along axes, and the operators that look for the largest elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tunecli.graph.lowering.expression import (
    Expr,
    apply,
    cast,
    within,
    working_dtype,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.elementwise import as_float
from tunecli.graph.lowering.operators.rows import Row, Slabs
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Order, Tensor, natural_order
from tunecli.ops.nest import Function, Reducer
from tunecli.sizes import maximum

_SEARCHED_SLAB = 128
"""The extreme of a long row is found among its slabs' extremes, and then within one slab."""
_REDUCTIONS: dict[str, Callable[[Row], Expr]] = {
    "ReduceProd": lambda row: row.reduce("mul"),
    "ReduceMax": lambda row: row.reduce("max"),
    "ReduceMin": lambda row: row.reduce("min"),
    "ReduceL1": lambda row: row.reduce("add", lambda x: apply("abs", x)),
    "ReduceL2": lambda row: row.norm(2),
    "ReduceSumSquare": lambda row: row.reduce("add", lambda x: x * x),
    "ReduceLogSum": lambda row: apply("log", row.reduce("add", as_float)),
    "ReduceLogSumExp": lambda row: apply("add", *row.log_sum_exp()),
}


def _in_slabs(call: Call, x: Tensor, axes: Sequence[int], function: Reducer) -> Tensor:
    """A tensor that reduces along the axes to the same result, with less left to do."""
    slabs = Slabs.of(x, axes)
    if slabs is None or not x.dtype.startswith("float"):
        return x
    element = partial(slabs.reduce, function)
    return call.builder.store(
        Tensor(slabs.shape, working_dtype(x.dtype), element, nodes=call.nodes)
    )


def _summed(call: Call, x: Tensor, axes: Sequence[int], average: bool) -> Tensor:
    count, x = math.prod(x.shape[axis] for axis in axes), _in_slabs(call, x, axes, "add")
    if not average:
        return reduced(call, x, axes, lambda row: row.reduce("add"))
    if call.node.is_a("ReduceMean"):
        count = maximum(count, 1)  # The mean of no elements is 0, as in ONNX Runtime.
    return reduced(call, x, axes, lambda row: row.reduce("add", as_float) / count)


def reduced(call: Call, x: Tensor, axes: Sequence[int], of_row: Callable[[Row], Expr]) -> Tensor:
    """One element for each row, whether or not the output keeps the rows' axes."""
    kept = [axis for axis in range(x.rank) if axis not in axes]

    def element(at: Indices) -> Expr:
        if len(at) < x.rank:
            at = tuple(at[kept.index(axis)] if axis in kept else Index() for axis in range(x.rank))
        return cast(of_row(Row(x, at, axes)), call.output_dtype)

    return call.result(element)


@lowers("ReduceSum", "ReduceMean", *_REDUCTIONS, static=(1,))
def reduction(call: Call, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    x = call.stored(0) if call.node.op_type == "ReduceLogSumExp" else call.input(0)
    everything = [] if noop_with_empty_axes else range(x.rank)
    axes = sorted({call.axis(axis) for axis in call.static(1) or everything})
    if call.node.is_a("ReduceSum", "ReduceMean"):
        return _summed(call, x, axes, call.node.is_a("ReduceMean"))
    if call.node.is_a("ReduceMax", "ReduceMin"):
        x = _in_slabs(call, x, axes, "max" if call.node.is_a("ReduceMax") else "min")
    return reduced(call, x, axes, _REDUCTIONS[call.node.op_type])


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Tensor:
    x = call.input(0)
    if call.node.is_a("GlobalAveragePool"):
        return _summed(call, x, range(2, x.rank), average=True)
    return reduced(call, x, range(2, x.rank), _REDUCTIONS["ReduceMax"])


@lowers("GlobalLpPool")
def global_norm(call: Call, *, p: int = 2) -> Tensor:
    x = call.input(0)
    return reduced(call, x, range(2, x.rank), lambda row: row.norm(p))


@lowers("ArgMax", "ArgMin")
def position(call: Call, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    x, axis, last = call.stored(0), call.axis(axis), bool(select_last_index)
    call.assume_elements(x.shape[axis])
    function: Reducer = "max" if call.node.op_type == "ArgMax" else "min"
    slabs = Slabs.of(x, [axis]) if axis == natural_order(x)[-1] else None
    if slabs is None:
        return reduced(call, x, [axis], lambda row: row.position_of(function, last))
    slabs = replace(slabs, thickness=_SEARCHED_SLAB)
    extremes = call.reusable(
        Tensor(slabs.shape, working_dtype(x.dtype), partial(slabs.reduce, function))
    )
    shape = replaced(x.shape, axis, 1)
    chosen = call.reusable(
        Tensor(shape, "int64", lambda at: Row(extremes, at, [axis]).position_of(function, last))
    )

    def within_slab(row: Row) -> Expr:
        start = Index.of(chosen(replaced(row.at, axis, Index()))) * _SEARCHED_SLAB
        # Past the end the last element repeats, and its place is clamped in the same way.
        end = x.shape[axis] - 1
        slab = Tensor(
            replaced(x.shape, axis, _SEARCHED_SLAB),
            x.dtype,
            lambda at: x(replaced(at, axis, (start + at[axis]).clamped(0, end))),
        )
        found = Row(slab, row.at, [axis]).position_of(function, last)
        return as_value((start + Index.of(found)).clamped(0, end))

    return reduced(call, x, [axis], within_slab)


@lowers("Hardmax")
def hardmax(call: Call, *, axis: int = -1) -> Tensor:
    x, axis = call.stored(0), call.axis(axis)
    return call.result(
        lambda at: cast(Row(x, at, [axis]).position_of("max").equals(as_value(at[axis])), x.dtype)
    )


@lowers("CumSum", "CumProd", static=(1,))
def scan(call: Call, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    x, (axis,) = call.input(0), map(call.axis, call.static(1) or [])
    function: Function = "add" if call.node.op_type == "CumSum" else "mul"
    return scanned(call, x, axis, function, natural_order(x), bool(exclusive), bool(reverse))


def scanned(
    call: Call,
    x: Tensor,
    axis: int,
    function: Function,
    order: Order,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """The running sums or products along an axis."""
    start = int(function == "mul")

    def statements(output: Tensor) -> list[Statement]:
        axes = new_axes(x.shape)
        step = axes[axis]
        at, previous = (
            replaced(axes, axis, x.shape[axis] - 1 - place if reverse else place)
            for place in (step, step - 1)
        )
        later = Index().below(step)
        if exclusive:
            value = within(later, apply(function, output(previous), x(previous)), start)
        else:
            value = apply(function, within(later, output(previous), start), x(at))
        return [Statement(tuple(variables(axes)), output(at), value, tuple(variables([step])))]

    return call.fill(x.shape, x.dtype, order, statements)
