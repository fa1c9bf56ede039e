"""Reductions along axes, and the operators that look for the largest elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunecli.graph.lowering.expression import Expr, apply, cast, reduce, select, within
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.elementwise import as_float, log_sum_exp
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, natural_order, row_major, strided
from tunecli.ops.nest import Function, Reducer

_LONGEST_RANKED_ROW = 1024


@dataclass(frozen=True)
class Row:
    """The elements of a tensor that differ from one of them only along some axes."""

    tensor: Tensor
    at: Sequence[Index]
    axes: Sequence[int]

    @property
    def count(self) -> int:
        return math.prod(self.tensor.shape[axis] for axis in self.axes)

    def walk(self) -> tuple[Expr, list[Expr]]:
        """An element, and the fresh axes that take it along the row."""
        own = dict(zip(self.axes, new_axes(self.tensor.shape[a] for a in self.axes), strict=True))
        element = self.tensor([own.get(axis, index) for axis, index in enumerate(self.at)])
        return element, variables(own.values())

    def reduce(self, function: Reducer, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        element, axes = self.walk()
        return reduce(function, term(element), axes)

    def log_sum_exp(self) -> tuple[Expr, Expr]:
        element, axes = self.walk()
        return log_sum_exp(as_float(element), axes)

    def mean(self, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        return self.reduce("add", term) / self.count

    def norm(self, power: float) -> Expr:
        return root(self.reduce("add", lambda x: raised(as_float(x), power)), power)

    def position_of(self, function: Reducer, last: bool = False) -> Expr:
        """Where along its one axis the extreme is. A NaN counts as the extreme, as in NumPy."""
        (axis,), best = self.axes, self.reduce(function)
        (place,) = new_axes([self.count])
        element = self.tensor(replaced(self.at, axis, place))
        found = element.equals(best) | ~element.equals(element)
        candidate = select(found, as_value(place), 0 if last else self.count - 1)
        return reduce("max" if last else "min", candidate, variables([place]))


def raised(x: Expr, power: float) -> Expr:
    """A term of a p-norm."""
    if power == 2:
        return x * x
    return apply("abs", x) if power == 1 else apply("pow", apply("abs", x), power)


def root(total: Expr, power: float) -> Expr:
    if power == 2:
        return apply("sqrt", total)
    return total if power == 1 else apply("pow", total, 1 / power)


_REDUCTIONS: dict[str, Callable[[Row], Expr]] = {
    "ReduceSum": lambda row: row.reduce("add"),
    "ReduceProd": lambda row: row.reduce("mul"),
    "ReduceMax": lambda row: row.reduce("max"),
    "ReduceMin": lambda row: row.reduce("min"),
    "ReduceMean": lambda row: row.mean(as_float),
    "ReduceL1": lambda row: row.reduce("add", lambda x: apply("abs", x)),
    "ReduceL2": lambda row: row.norm(2),
    "ReduceSumSquare": lambda row: row.reduce("add", lambda x: x * x),
    "ReduceLogSum": lambda row: apply("log", row.reduce("add", as_float)),
    "ReduceLogSumExp": lambda row: apply("add", *row.log_sum_exp()),
}


def reduced(call: Call, x: Tensor, axes: Sequence[int], of_row: Callable[[Row], Expr]) -> Tensor:
    """One element for each row, whether or not the output keeps the rows' axes."""
    kept = [axis for axis in range(x.rank) if axis not in axes]

    def element(at: Indices) -> Expr:
        if len(at) < x.rank:
            at = tuple(at[kept.index(axis)] if axis in kept else Index() for axis in range(x.rank))
        return cast(of_row(Row(x, at, axes)), call.output_dtype)

    return call.result(element)


@lowers(*_REDUCTIONS, static=(1,))
def reduction(call: Call, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    x = call.stored(0) if call.node.op_type == "ReduceLogSumExp" else call.input(0)
    everything = [] if noop_with_empty_axes else range(x.rank)
    axes = sorted({call.axis(axis) for axis in call.static(1) or everything})
    return reduced(call, x, axes, _REDUCTIONS[call.node.op_type])


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Tensor:
    x, average = call.input(0), call.node.op_type == "GlobalAveragePool"
    return reduced(call, x, range(2, x.rank), Row.mean if average else _REDUCTIONS["ReduceMax"])


@lowers("GlobalLpPool")
def global_norm(call: Call, *, p: int = 2) -> Tensor:
    x = call.input(0)
    return reduced(call, x, range(2, x.rank), lambda row: row.norm(p))


@lowers("ArgMax", "ArgMin")
def position(call: Call, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    x, axis, last = call.stored(0), call.axis(axis), bool(select_last_index)
    call.require(x.shape[axis])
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

    order = call.assembly.run(x.shape, "int64", row_major(x.rank), invert, call.nodes)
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
