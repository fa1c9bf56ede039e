"""Operators that choose between sources by position: concatenation, padding and masks."""

import itertools
from collections.abc import Sequence

from tunecli.graph.lowering.expression import (
    TRUE,
    Expr,
    apply,
    cast,
    constant,
    guarded,
    select,
    within,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.operators.elementwise import arithmetic
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor
from tunecli.ops.task import Array
from tunecli.sizes import Symbolic, maximum, minimum

_MOST_PIECES = 16
"""In one kernel. Each is a loop nest for LLVM to build."""
_MOST_SELECTED_PIECES = 2


@lowers("Concat")
def concat(call: Call, *, axis: int) -> Tensor:
    axis = call.axis(axis)
    parts = [part for part in map(call.lazy, range(len(call.node.inputs))) if part.size]
    parts = [call.reusable(part) if part.pieces else part for part in parts]
    while len(parts) > _MOST_PIECES:
        groups = (parts[at : at + _MOST_PIECES] for at in range(0, len(parts), _MOST_PIECES))
        parts = [call.reusable(_joined(group, axis)) for group in groups]
    return _joined(parts, axis)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    *starts, size = itertools.accumulate((part.shape[axis] for part in parts), initial=0)

    def element(at: Indices) -> Expr:
        value = constant(0, parts[0].dtype)
        for part, start in zip(parts, starts, strict=True):
            place = at[axis] - start
            here, piece = place.inside(part.shape[axis]), part(replaced(at, axis, place))
            value = within(here, piece, value) if start else guarded(piece, here)
        return value

    def pieces(output: Tensor) -> list[Statement]:
        statements = []
        for part, start in zip(parts, starts, strict=True):
            at = new_axes(part.shape)
            target = output(replaced(at, axis, at[axis] + start))
            statements.append(Statement(tuple(variables(at)), target, part(at)))
        return statements

    shape = (*parts[0].shape[:axis], size, *parts[0].shape[axis + 1 :])
    # A reader of the lazy form computes every part for each element.
    shared = len(parts) > _MOST_SELECTED_PIECES or any(part.reduces for part in parts)
    return Tensor(shape, parts[0].dtype, element, pieces, shared=shared)


def scalar(tensor: Tensor) -> Expr:
    return tensor([Index()] * tensor.rank)


def reflected(index: Index, size: int) -> Index:
    """Mirrored in the first and last elements until it is in range."""
    if size == 1:
        return Index()
    return _folded(index % maximum(2 * size - 2, 1), size)


def _folded(index: Index, size: int) -> Index:
    return Index.of(apply("min", as_value(index), as_value(2 * size - 2 - index)))


@lowers("Pad", static=(3,))
def pad(call: Call, *, mode: str = "constant") -> Tensor:
    x, pads = call.input(0), call.static(1) or []
    axes = [call.axis(axis) for axis in call.static(3) or range(x.rank)]
    call.require(len(pads) == 2 * len(axes) and mode in ("constant", "edge", "reflect", "wrap"))
    fill = call.stored(2) if call.has(2) and call.graph.size(call.node.inputs[2]) else None
    # Negative pads crop, and they come first.
    sides = list(zip(axes, pads, pads[len(axes) :], strict=False))
    kept = {at: x.shape[at] + minimum(before, 0) + minimum(after, 0) for at, before, after in sides}
    for axis, before, after in sides:
        if mode == "constant" or before == after == 0:
            continue
        call.assume_elements(kept[axis])
        if mode == "reflect" and isinstance(kept[axis], Symbolic):
            call.assume(maximum(before, after) + 1, kept[axis], "a pad must be less than its axis")

    def element(at: Indices) -> Expr:
        places, inside = list(at), TRUE
        for axis, before, _ in sides:
            place, size = at[axis] - maximum(before, 0), kept[axis]
            if mode == "constant":
                inside &= place.inside(size)
            elif mode == "edge":
                place = place.clamped(0, size - 1)
            elif place.inside(size) is TRUE:
                pass
            elif mode == "reflect" and isinstance(size, Symbolic):
                # One reflection is enough here, and needs no division.
                place = _folded(Index.of(apply("abs", as_value(place))), size)
            else:
                place = place % size if mode == "wrap" else reflected(place, size)
            places[axis] = place - minimum(before, 0)
        return within(inside, x(places), 0 if fill is None else scalar(fill))

    result = call.result(element)
    before, after = next((pair for axis, *pair in sides if axis == x.rank - 1), (0, 0))
    fixed = isinstance(before, int) and isinstance(after, int)
    if mode == "constant" or not fixed or min(before, after) < 0 or before + after == 0:
        return result

    def pieces(output: Tensor) -> list[Statement]:
        """Between its two borders, each row is a copy that needs no gather."""
        statements, length = [], x.shape[-1]
        for start, count in ((0, before), (before, length), (before + length, after)):
            *row, column = at = new_axes((*result.shape[:-1], count))
            place = (*row, column + start)
            if count != 0:
                statements.append(Statement(tuple(variables(at)), output(place), element(place)))
        return statements

    return Tensor(result.shape, result.dtype, element, pieces)


@lowers("Trilu")
def triangle(call: Call, *, upper: int = 1) -> Tensor:
    x, diagonal = call.input(0), call.stored(1) if call.has(1) else None
    call.check(x.rank > 1, "it needs two axes")

    def element(at: Indices) -> Expr:
        above, first = as_value(at[-1] - at[-2]), 0 if diagonal is None else scalar(diagonal)
        return select(above >= first if upper else above <= first, x(at), 0)

    return call.result(element)


@lowers("EyeLike")
def eye(call: Call, *, k: int = 0, dtype: int = 0) -> Tensor:
    return call.result(lambda at: cast((at[0] + k).equals(at[1]), call.output_dtype))


@lowers("OneHot")
def one_hot(call: Call, *, axis: int = -1) -> Tensor:
    indices, values = call.stored(0), call.stored(2)
    axis = call.axis(axis, indices.rank + 1)
    call.require(values.shape == (2,))

    def element(at: Indices) -> Expr:
        chosen = cast(indices((*at[:axis], *at[axis + 1 :])), "int64")
        chosen = select(chosen < 0, chosen + call.output_shape[axis], chosen)
        return select(chosen.equals(as_value(at[axis])), values([Index(1)]), values([Index(0)]))

    return call.result(element)


@lowers("ConstantOfShape")
def fill_shape(call: Call, *, value: Array | None = None) -> Tensor:
    return call.result(lambda _: constant(0 if value is None else value.item(), call.output_dtype))


@lowers("Range")
def count_up(call: Call, *, stash_type: int = 1) -> Tensor:
    start, step = scalar(call.stored(0)), scalar(call.stored(2))

    def element(at: Indices) -> Expr:
        return arithmetic("add", start, arithmetic("mul", cast(as_value(at[0]), start.dtype), step))

    return call.result(element)
