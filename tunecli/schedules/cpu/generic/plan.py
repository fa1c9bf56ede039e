"""How a nest's axes become loops, vectors and pieces of parallel work."""

import math
from dataclasses import dataclass

from tunecli.ops.generic import Generic
from tunecli.ops.nest import Apply, Index, Load, Nest, Reduce
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.target import CpuTarget

LARGEST_SHUFFLED_STRIDE = 4
_LEAST_WORK_FOR_AN_ITEM = 16_384
_TILED_RUN = 64
"""Neighbouring outputs that are written together where the sources lie the other way."""


@dataclass(frozen=True)
class Loop:
    """Steps of `width` points along an axis. The last is moved back to end where the axis does.

    So an edge needs no mask and no second copy of the body: a few points are stored twice.
    """

    axis: int
    extent: int
    width: int = 1

    @property
    def steps(self) -> int:
        return ceil_div(self.extent, self.width)


@dataclass(frozen=True)
class Plan:
    loops: tuple[Loop, ...]
    """Outermost first."""
    vector: int | None
    """The output axis that lies across the lanes."""
    lanes: int
    unroll: int
    across: int | None
    """The output's contiguous axis, if results are transposed in tiles to be stored along it."""
    shared: int
    """How many of the loops are spread over the work items: whole ones, and chunks of the last."""
    chunks: int
    cost: float
    """Instructions, roughly."""

    @property
    def items(self) -> int:
        return math.prod(loop.steps for loop in self.loops[: max(self.shared - 1, 0)]) * self.chunks


def power_of_two_up_to(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def plan_nest(nest: Nest, target: CpuTarget, unroll: int, wanted: int) -> Plan:
    """The loops of a nest, in about as many work items as are wanted."""
    wide = any(node.dtype == "float64" for node in nest.nodes)
    lanes = target.lanes // 2 if wide else target.lanes
    candidates = [axis for axis in reversed(range(nest.rank)) if axis not in nest.ordered]
    costs = {axis: _cost(nest, axis, lanes) for axis in (*candidates, None)}
    vector = min(costs, key=costs.__getitem__)
    order, independent = _loop_order(nest, vector)
    widths, across = {}, _tiled_axis(nest, vector)
    if vector is not None and across is not None:
        run = _TILED_RUN if nest.extents[across] > 2 * _TILED_RUN else nest.extents[across]
        widths = {vector: power_of_two_up_to(min(nest.extents[vector], lanes)), across: run}
        order = [*(axis for axis in order if axis not in widths), across, vector]
    elif vector is not None:
        others = nest.points(tuple(axis for axis in order[:independent] if axis != vector))
        steps = ceil_div(min(wanted, target.threads), others)
        widths = {vector: _width(nest, vector, lanes, unroll, steps)}
    loops = tuple(Loop(axis, nest.extents[axis], widths.get(axis, 1)) for axis in order)
    shared, chunks = _share(loops[:independent], wanted)
    return Plan(loops, vector, lanes, unroll, across, shared, chunks, costs[vector])


def plan_task(task: Generic, target: CpuTarget, unroll: int, pieces: int) -> list[Plan]:
    worth = max(task.flops // _LEAST_WORK_FOR_AN_ITEM, 1)
    wanted = min(target.threads * pieces, worth) if target.threads > 1 else 1
    return [plan_nest(nest, target, unroll, wanted) for nest in task.nests]


def _loop_order(nest: Nest, vector: int | None) -> tuple[list[int], int]:
    """The axes from the outside in, and how many of the first can go to different threads."""
    rows = [axis for axis in nest.row_axes if axis not in nest.ordered]
    columns = [axis for axis in range(nest.rank) if axis not in (*rows, *nest.ordered)]
    for group in (rows, columns):
        group.sort(key=lambda axis: axis == vector)
    return [*rows, *nest.ordered, *columns], len(rows)


def _width(nest: Nest, axis: int, lanes: int, unroll: int, least_steps: int) -> int:
    extent = nest.extents[axis]
    width = power_of_two_up_to(min(extent, lanes * (unroll if _contiguous(nest, axis) else 1)))
    if nest.ordered or nest.overwrites:
        # An update that reads the output must not be made twice.
        return math.gcd(width, extent)
    while width > lanes and (-extent % width > extent // 8 or extent < width * least_steps):
        width //= 2
    return width


def _accesses(nest: Nest) -> list[int]:
    return [nest.index, *(node.index for node in nest.nodes if isinstance(node, Load))]


def _contiguous(nest: Nest, axis: int) -> bool:
    return all(nest.stride(index, axis) in (0, 1) for index in _accesses(nest))


def _share(loops: tuple[Loop, ...], wanted: int) -> tuple[int, int]:
    items = 1
    for depth, loop in enumerate(loops, 1):
        # Whole steps of an outer loop do for items unless they are too few to come out even.
        if items * loop.steps >= wanted or depth == len(loops):
            return depth, min(loop.steps, ceil_div(wanted, items))
        items *= loop.steps
    return 0, 1


def _cost(nest: Nest, vector: int | None, lanes: int) -> float:
    """The instructions that the nest takes with this axis across the lanes."""

    def per_point(at: int, axis: int | None) -> float:
        if axis is None or axis not in nest.free[at]:
            return 1
        return 1 / power_of_two_up_to(min(nest.extents[axis], lanes))

    def access(index: int, axis: int | None, shuffled: int) -> float:
        stride = 0 if axis is None else nest.stride(index, axis)
        if stride is None or abs(stride) > shuffled:
            return 1.5
        return max(abs(stride), 1) * per_point(index, axis)

    def under(roots: set[int], axis: int | None) -> float:
        total = 0.0
        for at in roots:
            node, points = nest.nodes[at], nest.points(nest.free[at])
            if isinstance(node, Reduce):
                own = axis if axis in nest.free[at] else node.axes[-1]
                total += under(nest.reachable(node.body), own)
                total += nest.points(nest.free[node.body]) * per_point(node.body, own)
                total += points * math.log2(lanes) * (own != axis)
            elif isinstance(node, Load):
                total += points * access(node.index, axis, LARGEST_SHUFFLED_STRIDE)
            elif isinstance(node, Apply):
                total += points * per_point(at, axis)
        return total

    store = access(nest.index, vector, 1)
    if (across := _tiled_axis(nest, vector)) is not None:
        side = power_of_two_up_to(min(nest.extents[across], lanes))
        whole = vector is not None and nest.stride(nest.index, vector) == side
        store = per_point(nest.index, vector) * (math.log2(side) + 1) + (not whole) / side
    return nest.points(tuple(range(nest.rank))) * store + under(nest.reachable(nest.value), vector)


def _tiled_axis(nest: Nest, vector: int | None) -> int | None:
    """The output's contiguous axis, if it is not the vector axis and its loop can go innermost."""
    store = nest.nodes[nest.index]
    assert isinstance(store, Index)
    if vector is None or nest.ordered or nest.overwrites or len(nest.row_axes) < nest.rank:
        return None
    return next((axis for axis, stride in store.strides if stride == 1 and axis != vector), None)
