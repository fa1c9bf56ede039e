"""The largest or smallest elements of rows."""

import math

import numpy as np

from tunecli.graph.lowering.expression import (
    Expr,
    cast,
    reduce,
    select,
    within,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.rows import Slabs
from tunecli.graph.lowering.operators.sorting import (
    LAST_ENTRY,
    Key,
    has_key,
    key_in,
    packed_entry,
    position_in,
    scattered,
    sort,
    sort_key,
    wide_key,
)
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, row_major
from tunecli.sizes import Size, Symbolic, at_most, bounds, minimum

_LONGEST_RANKED_ROW = 1024
_MOST_PASSES = 512
"""Up to this K, one pass over a row for each result is quicker than a sorting network."""
_THINNEST_SLAB, _OPEN_SLAB = 16, 64


@lowers("TopK")
def top(call: Call, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    x, axis = call.stored(0), call.axis(axis)
    shape = call.graph.shape(next(filter(None, call.node.outputs)))
    length, count = x.shape[axis], shape[axis]
    call.assume(count, length, "K may be no larger than its axis")
    has_keys = np.dtype(x.dtype).itemsize <= 4
    if at_most(length, _LONGEST_RANKED_ROW) and not (has_keys and at_most(4 * count, length)):
        order = _by_counting(call, x, axis, bool(largest))
    else:
        moved = [*range(axis), *range(axis + 1, x.rank), axis]
        last = x.transposed(moved)
        order = (
            _by_keys(call, last, count, bool(largest))
            if has_keys
            else _by_sorting(call, last, bool(largest))
        )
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


def _by_sorting(call: Call, x: Tensor, largest: bool) -> Tensor:
    """The positions of each row's elements, in order."""

    def before(row: Indices, first: Expr, second: Expr) -> Expr:
        values = x((*row, Index.of(first))), x((*row, Index.of(second)))
        return _comes_first(*values, first < second, largest)

    def key(row: Indices, position: Expr) -> Expr:
        return wide_key(x((*row, Index.of(position))), largest)

    positions = Tensor(x.shape, "int64", lambda at: as_value(at[-1]))
    return sort(call, positions, before, key if has_key(x.dtype) else None)


def _by_keys(call: Call, x: Tensor, count: Size, largest: bool) -> Tensor:
    """The positions of at least the first `count` elements of each row, in order."""
    keys = Tensor(x.shape, "int32", lambda at: sort_key(x(at), largest))
    entries = Tensor(x.shape, "int64", lambda at: packed_entry(keys(at), at[-1]))
    length, most = x.shape[-1], max(bounds(count)[1], 1)
    if isinstance(length, Symbolic):
        width = _OPEN_SLAB if most <= _MOST_PASSES or isinstance(count, int) else 0
    else:
        # At the square root, choosing the slabs takes as long as choosing from their members.
        width = 1 << math.isqrt(length // most).bit_length() >> 1
    if width >= _THINNEST_SLAB:
        slabs = Slabs.along_last(keys, width), Slabs.along_last(entries, width)
        # The candidates are no longer in order of position, which breaks ties.
        ordered = _least(call, _candidates(call, *slabs, count), count, None)
    else:
        ordered = _least(call, entries, count, key_in)
    return Tensor(ordered.shape, "int64", lambda at: position_in(ordered(at)).expr)


def _candidates(call: Call, keys: Slabs, entries: Slabs, count: Size) -> Tensor:
    """The first `count` entries of a row lie in the `count` slabs whose own first come first."""
    *rows, slabs = keys.shape
    kept = minimum(count, slabs)
    firsts = Tensor(keys.shape, "int64", lambda at: packed_entry(keys.reduce("min", at), at[-1]))
    best = _least(call, firsts, kept, key_in)

    def member(at: Indices) -> Expr:
        slab = (*at[:-2], position_in(best(at[:-1])))
        return entries.member("min", slab, {entries.axis: at[-1]})

    members = Tensor((*rows, kept, keys.thickness), "int64", member)
    return call.reusable(members).reshaped((*rows, kept * keys.thickness))


def _least(call: Call, entries: Tensor, count: Size, key: Key | None) -> Tensor:
    """At least the `count` least entries of each row, in order."""
    if not at_most(count, _MOST_PASSES):
        return sort(call, entries, key=key)
    entries, shape = call.reusable(entries), (*entries.shape[:-1], count)

    def statements(output: Tensor) -> list[Statement]:
        *row, rank = at = new_axes(shape)
        (place,) = new_axes(entries.shape[-1:])
        floor = within(Index().below(rank), output((*row, rank - 1)) + 1, -LAST_ENTRY - 1)
        candidate = entries((*row, place))
        value = reduce("min", select(candidate >= floor, candidate, LAST_ENTRY), variables([place]))
        return [Statement(tuple(variables(at)), output(at), value, tuple(variables([rank])))]

    return call.fill(shape, "int64", row_major(len(shape)), statements)
