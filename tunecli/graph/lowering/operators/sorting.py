"""Sorting, as a loop over the stages of a bitonic network."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tunecli.graph.lowering.expression import (
    Expr,
    apply,
    cast,
    constant,
    make,
    reduce,
    select,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.repetition import repeated
from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Tensor, row_major
from tunecli.sizes import Size

Before: TypeAlias = Callable[[Indices, Expr, Expr], Expr]
"""Whether, in a row, one entry sorts before another. No two entries may tie."""

LAST_ENTRY = np.iinfo(np.int64).max
"""It sorts after every entry that `entry` makes."""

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


def sort_key(value: Expr, descending: bool) -> Expr:
    """An int32 that sorts as a value of up to 32 bits does, with NaN as the largest."""
    if value.is_float:
        bits = make("apply", "int32", (value + 0,), "bitcast")
        key = select(bits < 0, apply("xor", bits, (1 << 31) - 1), bits)
        key = select(value.equals(value), key, (1 << 31) - 1)
    elif value.dtype == "uint32":
        key = cast(apply("xor", value, 1 << 31), "int32")
    else:
        key = cast(value, "int32")
    return ~key if descending else key


def packed_entry(key: Expr, position: Index) -> Expr:
    """An int64 that sorts by its key, and among equals by position."""
    return cast(key, "int64") * (1 << 32) + as_value(position)


def entry(value: Expr, position: Index, descending: bool) -> Expr:
    return packed_entry(sort_key(value, descending), position)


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
