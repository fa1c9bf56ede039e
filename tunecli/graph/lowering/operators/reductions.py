"""Reductions along axes, and the operators that look for the largest elements."""

import math
from collections.abc import Callable, Sequence

from tunecli.graph.lowering.expression import (
    Expr,
    apply,
    cast,
    reduce,
    within,
    working_dtype,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.elementwise import as_float
from tunecli.graph.lowering.operators.rows import Row, Slabs
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, natural_order, row_major, strided
from tunecli.ops.nest import Function, Reducer

_LONGEST_RANKED_ROW = 1024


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


def _summed(call: Call, x: Tensor, axes: Sequence[int], average: bool) -> Tensor:
    count, slabs = math.prod(x.shape[axis] for axis in axes), Slabs.of(x, axes)
    if slabs is not None and x.dtype.startswith("float"):
        totals = Tensor(slabs.shape, working_dtype(x.dtype), slabs.total, nodes=call.nodes)
        x = call.builder.store(totals)
    if not average:
        return reduced(call, x, axes, lambda row: row.reduce("add"))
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
    return reduced(call, x, [axis], lambda row: row.position_of(function, last))


@lowers("Hardmax")
def hardmax(call: Call, *, axis: int = -1) -> Tensor:
    x, axis = call.stored(0), call.axis(axis)
    return call.result(
        lambda at: cast(Row(x, at, [axis]).position_of("max").equals(as_value(at[axis])), x.dtype)
    )


@lowers("TopK", static=(1,), limits=f"rows of more than {_LONGEST_RANKED_ROW}")
def top(call: Call, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Counts the elements that come before each one. That is quadratic, but has no branches."""
    x, axis = call.stored(0), call.axis(axis)
    length = x.shape[axis]
    call.require(length <= _LONGEST_RANKED_ROW)
    shape = call.graph.shape(next(filter(None, call.node.outputs)))
    call.require(shape[axis] <= length)

    def rank(at: Indices) -> Expr:
        (other,) = new_axes([length])
        mine, theirs = x(at), x(replaced(at, axis, other))
        high, low = (theirs, mine) if largest else (mine, theirs)
        high_nan, low_nan = ~high.equals(high), ~low.equals(low)
        tied = high.equals(low) | high_nan & low_nan
        before = (high > low) | high_nan & ~low_nan | tied & other.below(at[axis])
        return reduce("add", cast(before, "int32"), variables([other]))

    ranks = call.reusable(Tensor(x.shape, "int32", rank))

    def invert(output: Tensor) -> list[Statement]:
        at = new_axes(x.shape)
        place = replaced(at, axis, Index.of(cast(ranks(at), "int64")))
        axes, along = tuple(variables(at)), tuple(variables([at[axis]]))
        return [Statement(axes, output(place), as_value(at[axis]), along)]

    order = call.builder.run(x.shape, "int64", row_major(x.rank), invert, call.nodes)
    places = strided(order, shape, "int64")
    return [Tensor(shape, x.dtype, lambda at: x(replaced(at, axis, Index.of(places(at))))), places]


@lowers("CumSum", "CumProd", static=(1,))
def scan(call: Call, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    x, (axis,) = call.input(0), map(call.axis, call.static(1) or [])
    function: Function = "add" if call.node.op_type == "CumSum" else "mul"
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

    return call.run(natural_order(x), statements)
