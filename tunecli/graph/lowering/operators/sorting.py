"""Sorting, as a loop over the stages of a bitonic network, and the largest elements of rows."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tunecli.graph.lowering.expression import (
    Expr,
    apply,
    cast,
    constant,
    guarded,
    make,
    reduce,
    select,
)
from tunecli.graph.lowering.factors import rough
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.repetition import repeated
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, row_major
from tunecli.sizes import Size, at_most, minimum

Before: TypeAlias = Callable[[Indices, Expr, Expr], Expr]
"""Whether, in a row, one entry sorts before another. No two entries may tie."""

LAST_ENTRY = np.iinfo(np.int64).max
"""It sorts after every entry that `entry` makes."""

_LONGEST_RANKED_ROW = 1024
_LEAST_GROUP = 4
_BITS = 31
# Each phase first mirrors a block, so every comparison is ascending and a row needs no padding.
_PARTNERS = [
    partner
    for phase in range(_BITS)
    for partner in ((2 << phase) - 1, *(1 << bit for bit in reversed(range(phase))))
]
"""What a position is XORed with in each stage."""


def precedes(first: Expr, second: Expr) -> Expr:
    """In ascending order, with NaN last."""
    return (first < second) | first.equals(first) & ~second.equals(second)


def entry(value: Expr, position: Index, descending: bool) -> Expr:
    """An int64 that sorts as a value of up to 32 bits does, and among equals by position."""
    if value.is_float:
        bits = make("apply", "int32", (value + 0,), "bitcast")
        key = select(bits < 0, apply("xor", bits, (1 << 31) - 1), bits)
        value = select(value.equals(value), key, (1 << 31) - 1)
    wide = cast(value, "int64") - (1 << 31) * (value.dtype == "uint32")
    return (~wide if descending else wide) * (1 << 32) + as_value(position)


def position_in(packed: Expr) -> Index:
    return Index.of(apply("and", packed, (1 << 32) - 1))


def sort(call: Call, entries: Tensor, before: Before | None = None) -> Tensor:
    """int64 entries in order along their last axis, by default that of their own values."""
    length = entries.shape[-1]
    partners = call.builder.constant(np.array(_PARTNERS))
    if isinstance(length, int):
        phases = max(length - 1, 0).bit_length()
        stages: Size = phases * (phases + 1) // 2
    else:
        (bit,) = new_axes([_BITS])
        needed = apply("shift_left", constant(1, "int64"), as_value(bit)) < length
        count = reduce("add", select(needed, as_value(bit + 1), 0), variables([bit]))
        stages = call.measure(Tensor((), "int64", lambda _: count), len(_PARTNERS))

    def exchanged(old: Tensor, stage: Size) -> Tensor:
        def element(at: Indices) -> Expr:
            *row, own = at
            other = Index.of(apply("xor", as_value(own), partners([Index(stage)])))
            mine = old(at)
            theirs = old((*row, Index.of(select(other.below(length), other.expr, own.expr))))
            first = mine < theirs if before is None else before(tuple(row), mine, theirs)
            return select(apply("xor", first, own.below(other)), theirs, mine)

        return Tensor(old.shape, "int64", element)

    return repeated(call, entries, stages, exchanged)[0]


def scattered(call: Call, places: Tensor, axis: int, value: Callable[[Indices], Expr]) -> Tensor:
    """Each int64 value put where `places`, a permutation along the axis, sends it."""

    def statements(output: Tensor) -> list[Statement]:
        at = new_axes(places.shape)
        place = replaced(at, axis, Index.of(cast(places(at), "int64")))
        axes, along = tuple(variables(at)), tuple(variables([at[axis]]))
        return [Statement(axes, output(place), value(at), along)]

    return call.fill(places.shape, "int64", row_major(places.rank), statements)


@lowers("TopK")
def top(call: Call, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    x, axis = call.stored(0), call.axis(axis)
    shape = call.graph.shape(next(filter(None, call.node.outputs)))
    length, count = x.shape[axis], shape[axis]
    call.assume(count, length, "K may be no larger than its axis")
    if at_most(length, _LONGEST_RANKED_ROW):
        order = _by_counting(call, x, axis, bool(largest))
    else:
        moved = [*range(axis), *range(axis + 1, x.rank), axis]
        order = _by_sorting(call, x.transposed(moved), count, bool(largest))
        order = order.transposed(np.argsort(moved).tolist())
    places = Tensor(shape, "int64", order)
    return [Tensor(shape, x.dtype, lambda at: x(replaced(at, axis, Index.of(places(at))))), places]


def _comes_first(first: Expr, second: Expr, earlier: Expr, largest: bool) -> Expr:
    high, low = (first, second) if largest else (second, first)
    high_nan, low_nan = ~high.equals(high), ~low.equals(low)
    tied = high.equals(low) | high_nan & low_nan
    return (high > low) | high_nan & ~low_nan | tied & earlier


def _by_counting(call: Call, x: Tensor, axis: int, largest: bool) -> Tensor:
    """Counts the elements that come before each one. That is quadratic, but has no branches."""

    def rank(at: Indices) -> Expr:
        (other,) = new_axes([x.shape[axis]])
        mine, theirs = x(at), x(replaced(at, axis, other))
        before = _comes_first(theirs, mine, other.below(at[axis]), largest)
        return reduce("add", cast(before, "int32"), variables([other]))

    ranks = call.reusable(Tensor(x.shape, "int32", rank))
    return scattered(call, ranks, axis, lambda at: as_value(at[axis]))


def _by_sorting(call: Call, x: Tensor, count: Size, largest: bool) -> Tensor:
    """The positions of at least the first `count` elements of each row, in order."""
    if np.dtype(x.dtype).itemsize > 4:

        def before(row: Indices, first: Expr, second: Expr) -> Expr:
            values = x((*row, Index.of(first))), x((*row, Index.of(second)))
            return _comes_first(*values, first < second, largest)

        return sort(call, Tensor(x.shape, "int64", lambda at: as_value(at[-1])), before)
    entries = Tensor(x.shape, "int64", lambda at: entry(x(at), at[-1], largest))
    width = math.isqrt(rough(x.shape[-1]) // count) if isinstance(count, int) and count else 0
    ordered = sort(
        call, _candidates(call, entries, count, width) if width >= _LEAST_GROUP else entries
    )
    return Tensor(ordered.shape, "int64", lambda at: position_in(ordered(at)).expr)


def _candidates(call: Call, entries: Tensor, count: int, width: int) -> Tensor:
    """The first `count` entries of a row lie in the `count` groups whose own first come first."""
    *rows, length = entries.shape

    def member(row: Indices, group: Index, offset: Index) -> Expr:
        place = group * width + offset
        inside = place.below(length)
        return select(inside, guarded(entries((*row, place)), inside), LAST_ENTRY)

    def first(at: Indices) -> Expr:
        (offset,) = new_axes([width])
        return reduce("min", member(at[:-1], at[-1], offset), variables([offset]))

    groups = -(-length // width)
    firsts = sort(call, Tensor((*rows, groups), "int64", first))

    def chosen(at: Indices) -> Expr:
        return member(at[:-2], position_in(firsts(at[:-1])) // width, at[-1])

    kept = minimum(count, groups)
    return Tensor((*rows, kept, width), "int64", chosen).reshaped((*rows, kept * width))
