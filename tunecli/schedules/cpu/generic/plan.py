"""How a nest's axes become loops, vectors and pieces of parallel work."""

import math
from dataclasses import dataclass, replace

import msgspec

from tunecli.ops.generic import Generic
from tunecli.ops.nest import OUTPUT, Apply, Index, Load, Nest, Reduce
from tunecli.schedules.indexing import ceil_div
from tunecli.sizes import Size, Symbolic, at_most, bounds, typical
from tunecli.targets.target import CpuTarget

LARGEST_SHUFFLED_STRIDE = 4
LEAST_WORK_FOR_AN_ITEM = 16_384
_LEAST_OPEN_EXTENT = 32
"""An open axis is planned as at least this long, since its typical size may well be 1."""
_OPEN_STRIDE = 1 << 20
_NARROWEST_SHARED_SCAN = 1024
"""Threads that divide a shorter row spend their time on the cache lines that they both write."""
_TILED_RUN = 64
"""Neighbouring outputs that are written together where the sources lie the other way."""


@dataclass(frozen=True)
class Loop:
    """Steps of `width` points along an axis. The last is moved back to end where the axis does.

    So an edge needs no mask and no second copy of the body: a few points are stored twice.
    """

    axis: int
    extent: Size
    width: int = 1

    @property
    def steps(self) -> Size:
        return ceil_div(self.extent, self.width)

    @property
    def fits(self) -> bool:
        """Whether the axis, unless it is empty, is sure to be as long as one step."""
        return self.extent % self.width == 0 or at_most(self.width, self.extent)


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
    """Where an extent is open, the kernel works this out for each call instead."""
    cost: float
    """Instructions, roughly."""

    @property
    def items(self) -> int:
        return math.prod(loop.steps for loop in self.loops[: max(self.shared - 1, 0)]) * self.chunks


def power_of_two_up_to(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def is_open(nest: Nest) -> bool:
    """Whether its loops' lengths wait for the sizes of a call."""
    return any(isinstance(extent, Symbolic) for extent in nest.extents)


def plan_nest(nest: Nest, target: CpuTarget, unroll: int, wanted: int, short: bool = False) -> Plan:
    """The loops of a nest, in about as many work items as are wanted.

    A `short` plan is for the calls in which an open axis is shorter than the usual plan's vectors.
    """
    wide = any(node.dtype == "float64" for node in nest.nodes)
    lanes = target.lanes // 2 if wide else target.lanes
    extents, nest = nest.extents, _with_fixed_sizes(nest, short)
    candidates = [axis for axis in reversed(range(nest.rank)) if axis not in nest.ordered]
    costs = {axis: _cost(nest, axis, lanes) for axis in (*candidates, None)}
    vector = min(costs, key=costs.__getitem__)
    order, independent = _loop_order(nest, vector)
    if nest.ordered and not nest.overwrites and order[:independent] == [vector]:
        independent = int(not at_most(extents[order[0]], _NARROWEST_SHARED_SCAN))
    widths, across = {}, _tiled_axis(nest, vector)
    if vector is not None and across is not None:
        run = _TILED_RUN if nest.extents[across] > 2 * _TILED_RUN else nest.extents[across]
        run = min(run, lanes) if run == nest.extents[across] != extents[across] else run
        widths = {vector: power_of_two_up_to(min(nest.extents[vector], lanes)), across: run}
        order = [*(axis for axis in order if axis not in widths), across, vector]
    elif vector is not None:
        others = nest.points(tuple(axis for axis in order[:independent] if axis != vector))
        steps = ceil_div(min(wanted, target.threads), others)
        widths = {vector: _width(nest, vector, lanes, unroll, steps)}
        # An update that reads the output must not be made twice.
        while not _may_repeat(nest) and extents[vector] % widths[vector] != 0:
            widths[vector] //= 2
    loops = tuple(Loop(axis, extents[axis], widths.get(axis, 1)) for axis in order)
    if any(isinstance(loop.extent, Symbolic) for loop in loops[:independent]):
        shared, chunks = _open_share(nest, loops[:independent]), 1
    else:
        shared, chunks = _share(loops[:independent], wanted)
    return Plan(loops, vector, lanes, unroll, across, shared, chunks, costs[vector])


def most_items(target: CpuTarget, pieces: int) -> int:
    return target.threads * pieces if target.threads > 1 else 1


def plan_task(task: Generic, target: CpuTarget, unroll: int, pieces: int) -> list[Plan]:
    wanted = most_items(target, pieces)
    if not isinstance(task.flops, Symbolic):
        wanted = min(wanted, max(task.flops // LEAST_WORK_FOR_AN_ITEM, 1))
    return [plan_nest(nest, target, unroll, wanted) for nest in task.nests]


def _with_fixed_sizes(nest: Nest, short: bool) -> Nest:
    """A nest to plan on. An open stride is far, and an open axis is long or as short as can be."""

    def length(axis: int, extent: Size) -> int:
        if not isinstance(extent, Symbolic):
            return max(extent, 1)
        if short and axis < nest.rank:
            factor = math.gcd(*(multiple for multiple, _ in extent.terms))
            return factor & -factor
        return max(min(max(typical(extent), _LEAST_OPEN_EXTENT), bounds(extent)[1]), 1)

    def far(node: Index) -> Index:
        strides = (
            (axis, _OPEN_STRIDE if isinstance(by, Symbolic) else by) for axis, by in node.strides
        )
        return msgspec.structs.replace(node, strides=tuple(strides))

    return replace(
        nest,
        extents=tuple(length(*pair) for pair in enumerate(nest.extents)),
        nodes=tuple(far(node) if isinstance(node, Index) else node for node in nest.nodes),
    )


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
        return width
    while width > lanes and (-extent % width > extent // 8 or extent < width * least_steps):
        width //= 2
    return width


def _may_repeat(nest: Nest) -> bool:
    """Whether storing a point twice does no harm, as in a scan that reads only earlier points."""
    store = nest.nodes[nest.index]
    assert isinstance(store, Index)
    loads = (node for node in nest.nodes if isinstance(node, Load) and node.operand == OUTPUT)
    return not any(nest.overwrites or store.terms or load.index == nest.index for load in loads)


def _accesses(nest: Nest) -> list[int]:
    return [nest.index, *(node.index for node in nest.nodes if isinstance(node, Load))]


def _contiguous(nest: Nest, axis: int) -> bool:
    return all(nest.stride(index, axis) in (0, 1) for index in _accesses(nest))


def _share(loops: tuple[Loop, ...], wanted: int) -> tuple[int, int]:
    items = 1
    for depth, loop in enumerate(loops, 1):
        # Whole steps of an outer loop do for items unless they are too few to come out even.
        steps = max(loop.steps, 1)
        if items * steps >= wanted or depth == len(loops):
            return depth, min(steps, ceil_div(wanted, items))
        items *= steps
    return 0, 1


def _open_share(nest: Nest, loops: tuple[Loop, ...]) -> int:
    """Every open loop, since any may have one step, and those under them that are worth sharing."""
    depth = max(at for at, loop in enumerate(loops, 1) if isinstance(loop.extent, Symbolic))
    while depth < len(loops):
        work = nest.work // nest.points(tuple(loop.axis for loop in loops[:depth]))
        if work < 2 * LEAST_WORK_FOR_AN_ITEM:
            break
        depth += 1
    return depth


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
