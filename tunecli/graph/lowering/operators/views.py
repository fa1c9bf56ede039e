"""Operators that only move elements. They cost nothing until a kernel reads through them."""

import itertools
import math
from collections.abc import Sequence
from operator import mul
from typing import TypeVar

from tunecli.graph.lowering.expression import Expr, within
from tunecli.graph.lowering.factors import exact_quotient, rough
from tunecli.graph.lowering.indices import Index, Indices
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, natural_order
from tunecli.ops.task import Shape
from tunecli.sizes import maximum, minimum, symbols_in

Item = TypeVar("Item")


def replaced(items: Sequence[Item], axis: int, item: Item) -> tuple[Item, ...]:
    """Indices or a shape, with another entry for one axis."""
    return (*items[:axis], item, *items[axis + 1 :])


@lowers("Squeeze", "Unsqueeze", static=(1,))
@lowers("Reshape", "Flatten", "Identity")
def reshape(call: Call, *, allowzero: int = 0, axis: int = 1) -> Tensor:
    # Shape inference has already applied the attributes.
    shape = call.output_shape
    call.assume(math.prod(shape), math.prod(call.shape()), "a reshape keeps the element count")
    # A reduction's rows stay whole only if axes are just split and merged.
    return (call.lazy(0) if _nested(call.shape(), shape) else call.input(0)).reshaped(shape)


def _nested(first: Shape, second: Shape) -> bool:
    cuts = sorted(
        dict.fromkeys(cut for one in (first, second) for cut in itertools.accumulate(one, mul)),
        key=rough,
    )
    return all(exact_quotient(larger, smaller) for smaller, larger in itertools.pairwise(cuts))


@lowers("Transpose")
def transpose(call: Call, *, perm: Sequence[int] | None = None) -> Tensor:
    x = call.lazy(0)
    order = list(range(x.rank))[::-1] if perm is None else [call.axis(axis) for axis in perm]
    call.require(sorted(order) == list(range(x.rank)))
    return x.transposed(order)


@lowers("Expand")
def expand(call: Call) -> Tensor:
    return call.result(call.stored(0).broadcast)


def stretch(call: Call) -> Tensor:
    """Each axis that changes is read with a stride of 0 in the calls in which it is 1."""
    x, shape = call.input(0), call.output_shape
    steps = [
        1 if own == size else minimum(maximum(own - 1, 0), 1)
        for own, size in zip(x.shape, shape, strict=True)
    ]
    wide = (axis for axis in reversed(natural_order(x)) if x.shape[axis] != 1)
    inner = next(wide)
    if 0 in steps or steps[inner] != 1:
        x = call.reusable(x)

    def element(at: Indices) -> Expr:
        places = [index * step for index, step in zip(at, steps, strict=True)]
        if isinstance(steps[inner], int):
            return x(places)
        # An open stride would make each vector a gather. This is one load, and one broadcast.
        whole, first = (x(replaced(places, inner, index)) for index in (at[inner], Index()))
        return within(Index(1).below(x.shape[inner]), whole, first)

    return call.result(element)


@lowers("Tile")
def tile(call: Call) -> Tensor:
    x = call.stored(0)
    return call.result(lambda at: x([i % size for i, size in zip(at, x.shape, strict=True)]))


@lowers("Slice", static=(3, 4))
def cut(call: Call) -> Tensor:
    x, starts = call.input(0), call.static(1) or []
    axes = call.static(3) or range(len(starts))
    steps = call.static(4) or [1] * len(starts)
    first, stride = [0] * x.rank, [1] * x.rank
    for axis, start, step in zip(map(call.axis, axes), starts, steps, strict=True):
        size, count = x.shape[axis], call.output_shape[axis]
        first[axis], stride[axis] = start, step
        # On an open axis the importer has already brought the start into range.
        if not symbols_in((start, size, count)):
            first[axis] = min(max(start + size if start < 0 else start, 0), size - 1)
            call.require(0 <= first[axis] + (count - 1) * step < size)
    return call.result(lambda at: x([i * s + f for i, s, f in zip(at, stride, first, strict=True)]))


@lowers("Split")
def split(call: Call, *, axis: int = 0, num_outputs: int = 0) -> list[Tensor | None]:
    x, axis, count = call.input(0), call.axis(axis), len(call.node.outputs)
    sizes = call.static(1) or [-(-x.shape[axis] // count)] * count

    def part(position: int) -> Tensor:
        start = sum(sizes[:position])
        result = call.result(lambda at: x(replaced(at, axis, at[axis] + start)), position)
        if result.size:
            call.assume(start + result.shape[axis], x.shape[axis], "the parts must fit the axis")
        return result

    return [part(position) if call.wants(position) else None for position in range(count)]


@lowers("DepthToSpace")
def depth_to_space(call: Call, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x, channels = call.input(0), call.output_shape[1]
    call.require(mode in ("DCR", "CRD"))

    def element(at: Indices) -> Expr:
        batch, channel, row, column = at
        place = row % blocksize * blocksize + column % blocksize
        depth = place * channels + channel if mode == "DCR" else channel * blocksize**2 + place
        return x((batch, depth, row // blocksize, column // blocksize))

    return call.result(element)


@lowers("SpaceToDepth")
def space_to_depth(call: Call, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = call.input(0)
    call.require(mode in ("DCR", "CRD"))

    def element(at: Indices) -> Expr:
        batch, depth, row, column = at
        if mode == "DCR":
            place, channel = depth // x.shape[1], depth % x.shape[1]
        else:
            place, channel = depth % blocksize**2, depth // blocksize**2
        row, column = row * blocksize + place // blocksize, column * blocksize + place % blocksize
        return x((batch, channel, row, column))

    return call.result(element)
