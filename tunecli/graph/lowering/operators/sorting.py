"""Sorting, as a loop over the stages of a bitonic network or the digits of a radix sort."""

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
    within,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.rows import Row
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.repetition import repeated
from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Tensor, row_major
from tunecli.sizes import Size, at_most

Before: TypeAlias = Callable[[Indices, Expr, Expr], Expr]
"""Whether, in a row, one entry sorts before another. No two entries may tie."""
Key: TypeAlias = Callable[[Indices, Expr], Expr]
"""For an entry of a row, an int64 by which a stable sort gives the wanted order."""

LAST_ENTRY = np.iinfo(np.int64).max
"""It sorts after every entry that `entry` makes."""

_LONGEST_NETWORK = 128
_DIGIT_BITS = 8
_RADIX, _DIGITS = 1 << _DIGIT_BITS, 64 // _DIGIT_BITS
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


def key_in(_: Indices, packed: Expr) -> Expr:
    return apply("shift_right", packed, 32)


def has_key(dtype: str) -> bool:
    return dtype not in ("float64", "uint64")


def wide_key(value: Expr, descending: bool) -> Expr:
    """As `sort_key`, in an int64, and for one too."""
    if value.dtype != "int64":
        return cast(sort_key(value, descending), "int64")
    return ~value if descending else value


def position_in(packed: Expr) -> Index:
    return Index.of(apply("and", packed, (1 << 32) - 1))


def sort(
    call: Call, entries: Tensor, before: Before | None = None, key: Key | None = None
) -> Tensor:
    """int64 entries in order along their last axis, by default that of their own values."""
    is_long = not at_most(entries.shape[-1], _LONGEST_NETWORK)
    if key and is_long and call.builder.target.has_fast_threads:
        return _by_radix(call, entries, key)
    return _by_network(call, entries, before)


def _by_radix(call: Call, entries: Tensor, key: Key) -> Tensor:
    """From the least digit up, over only the digits in which the keys differ."""
    *rows, length = entries.shape
    keys = Tensor(entries.shape, "int64", lambda at: key(at[:-1], entries(at)))
    everything = Row(keys, (Index(),) * keys.rank, range(keys.rank))
    least = call.reusable(Tensor((), "int64", lambda _: everything.reduce("min")))

    def digits_from(value: Expr, number: Expr) -> Expr:
        above = cast(value, "uint64") - cast(least(()), "uint64")
        return apply("shift_right", above, cast(number * _DIGIT_BITS, "uint64"))

    most = call.reusable(Tensor((), "int64", lambda _: everything.reduce("max")))
    (each,) = new_axes([_DIGITS])
    differs = cast(~digits_from(most(()), as_value(each)).equals(0), "int64")
    count = reduce("add", differs, variables([each]))
    passes = call.measure(Tensor((), "int64", lambda _: count), _DIGITS)

    def moved(old: Tensor, number: Size) -> Tensor:
        def digit(at: Indices) -> Index:
            rest = digits_from(key(at[:-1], old(at)), as_value(Index(number)))
            return Index.of(apply("and", cast(rest, "int64"), _RADIX - 1))

        dealt = call.fill(
            (*rows, _RADIX + 1 + length),
            "int64",
            row_major(old.rank),
            lambda output: _dealing(output, old, digit),
        )
        return Tensor(old.shape, "int64", lambda at: dealt((*at[:-1], at[-1] + _RADIX + 1)))

    return repeated(call, entries, passes, moved)[0]


def _dealing(output: Tensor, old: Tensor, digit: Callable[[Indices], Index]) -> list[Statement]:
    """A counting sort. Each row of the output starts with the next free place for each digit."""
    *rows, _ = old.shape

    def in_turn(at: Indices, place: Index, value: Expr) -> Statement:
        target, along = output((*at[: len(rows)], place)), variables(at[len(rows) :])
        return Statement(tuple(variables(at)), target, value, tuple(along), overwrites=True)

    heads = new_axes((*rows, _RADIX + 1))
    cleared = Statement(tuple(variables(heads)), output(heads), constant(0, "int64"))
    at = new_axes(old.shape)
    counted = in_turn(at, digit(at) + 1, output((*at[:-1], digit(at) + 1)) + 1)
    *row, head = heads = new_axes((*rows, _RADIX + 1))
    earlier = within(Index().below(head), output((*row, head - 1)), _RADIX + 1)
    summed = in_turn(heads, head, earlier + output(heads))
    # A nest stores one value at a point, so an entry takes two: itself, and the next free place.
    steps = new_axes((*old.shape, 2))
    own, first = steps[:-1], steps[-1].equals(0)
    free = output((*own[:-1], digit(own)))
    place = Index.of(select(first, free, as_value(digit(own))))
    return [cleared, counted, summed, in_turn(steps, place, select(first, old(own), free + 1))]


def _by_network(call: Call, entries: Tensor, before: Before | None) -> Tensor:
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
