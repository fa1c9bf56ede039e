"""Operators that keep as many elements as the data says: counted first, and then gathered."""

import math
from dataclasses import dataclass

from tunecli.graph.lowering.expression import Expr, cast, reduce, select, within
from tunecli.graph.lowering.indices import (
    Index,
    Indices,
    as_value,
    new_axes,
    unflatten,
    variables,
)
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.reductions import scanned
from tunecli.graph.lowering.operators.sorting import has_key, precedes, scattered, sort, wide_key
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, row_major
from tunecli.sizes import Size, minimum


@dataclass(frozen=True)
class Flags:
    """Bools along the last axis, with how many are set up to and including each."""

    call: Call
    totals: Tensor

    @classmethod
    def of(cls, call: Call, flags: Tensor) -> "Flags":
        ones = Tensor(flags.shape, "int64", lambda at: cast(flags(at), "int64"))
        return cls(call, scanned(call, ones, flags.rank - 1, "add", row_major(flags.rank)))

    def before(self, row: Indices, place: Index) -> Expr:
        """How many are set before a place, which may be the row's end."""
        return within(Index().below(place), self.totals((*row, place - 1)), 0)

    def count(self, row: Indices = ()) -> Expr:
        return self.before(row, Index(self.totals.shape[-1]))

    def places(self, most: Size) -> Tensor:
        """Where the set ones are, in rows of `most`. What follows a row's last means nothing."""
        rows = self.totals.shape[:-1]

        def statements(output: Tensor) -> list[Statement]:
            # One that is not set is written too, and then overwritten, which saves a branch.
            *row, place = at = new_axes(self.totals.shape)
            target = output((*row, Index.of(self.before(tuple(row), place))))
            axes, along = tuple(variables(at)), tuple(variables([place]))
            return [Statement(axes, target, as_value(place), along)]

        found = self.call.fill((*rows, most + 1), "int64", row_major(len(rows) + 1), statements)
        return Tensor((*rows, most), "int64", found)


def selected(call: Call, flags: Tensor) -> tuple[Flags, Tensor]:
    """The flat places of the set flags. Their number is the size that the node sets."""
    (symbol,) = call.node.binds
    counted = Flags.of(call, flags.reshaped((flags.size,)))
    call.builder.set_size(symbol, Tensor((), "int64", lambda _: counted.count()))
    return counted, counted.places(symbol.size)


@lowers("NonZero")
def non_zero(call: Call) -> Tensor:
    x = call.input(0)
    _, places = selected(call, Tensor(x.shape, "bool", lambda at: cast(x(at), "bool")))

    def element(at: Indices) -> Expr:
        first, *others = unflatten(Index.of(places(at[1:])), x.shape if x.size else ()) or [Index()]
        value = as_value(first)
        for axis, coordinate in enumerate(others, 1):
            value = select(at[0].equals(axis), as_value(coordinate), value)
        return value

    return call.result(element)


def _along(call: Call, axis: int | None) -> tuple[Tensor, int]:
    """The data and the axis to select along. With none named, the data is flattened."""
    x = call.stored(0)
    return (x.reshaped((x.size,)), 0) if axis is None else (x, call.axis(axis))


@lowers("Compress")
def compress(call: Call, *, axis: int | None = None) -> Tensor:
    (x, along), condition = _along(call, axis), call.input(1)
    call.check(condition.rank == 1, "its condition must have one axis")
    length = minimum(x.shape[along], condition.shape[0])
    _, places = selected(call, Tensor((length,), "bool", condition))
    return call.result(lambda at: x(replaced(at, along, Index.of(places([at[along]])))))


@lowers("Unique")
def unique(call: Call, *, axis: int | None = None, sorted: int = 1) -> list[Tensor | None]:
    x, along = _along(call, axis)
    length, others = x.shape[along], [at for at in range(x.rank) if at != along]
    slices = x.transposed([along, *others])
    width = math.prod(slices.shape[1:])
    call.assume(minimum(length, 1), width, "the slices may not be empty")
    slices = slices.reshaped((length, width))

    def deciding(first: Expr, second: Expr) -> tuple[Expr, Expr]:
        """Two slices' elements at the first place where they differ, or else at the last."""

        def pair(place: Index) -> tuple[Expr, Expr]:
            return slices((Index.of(first), place)), slices((Index.of(second), place))

        (column,) = new_axes([width])
        place = select(_differ(*pair(column)), as_value(column), width - 1)
        return pair(Index.of(reduce("min", place, variables([column]))))

    def before(_: Indices, first: Expr, second: Expr) -> Expr:
        pair = deciding(first, second)
        return select(_differ(*pair), precedes(*pair), first < second)

    def key(_: Indices, position: Expr) -> Expr:
        return wide_key(slices((Index.of(position), Index())), descending=False)

    positions = Tensor((length,), "int64", lambda at: as_value(at[0]))
    order = sort(call, positions, before, key if width == 1 and has_key(x.dtype) else None)

    def is_new(at: Indices) -> Expr:
        previous = order([(at[0] - 1).clamped(0, length - 1)])
        return at[0].equals(0) | _differ(*deciding(previous, order(at)))

    flags, starts = selected(call, call.reusable(Tensor((length,), "bool", is_new)))
    (count,) = starts.shape
    firsts = Tensor((count,), "int64", lambda at: order([Index.of(starts(at))]))
    groups = ranks = Tensor((count,), "int64", lambda at: as_value(at[0]))
    if not sorted:

        def start(_: Indices, group: Expr) -> Expr:
            return firsts([Index.of(group)])

        groups = sort(call, groups, lambda row, a, b: start(row, a) < start(row, b), start)
        ranks = scattered(call, groups, 0, lambda at: as_value(at[0]))
    inverse = scattered(call, order, 0, lambda at: ranks([Index.of(flags.totals(at)) - 1]))

    def first(at: Indices) -> Expr:
        return firsts([Index.of(groups(at))])

    def size(at: Indices) -> Expr:
        group = Index.of(groups(at))
        return within((group + 1).below(count), starts([group + 1]), length) - starts([group])

    return call.results(
        lambda at: x(replaced(at, along, Index.of(first((at[along],))))), first, inverse, size
    )


def _differ(first: Expr, second: Expr) -> Expr:
    return precedes(first, second) | precedes(second, first)
