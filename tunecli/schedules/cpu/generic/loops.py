"""The loops of one work item of a nest."""

import math
from contextlib import ExitStack

from tunecli.ir.types import INDEX
from tunecli.ir.values import Index, Value
from tunecli.ops.generic import Generic
from tunecli.ops.nest import OUTPUT, Apply, Load, Nest, Reduce
from tunecli.schedules.cpu.generic.interior import interior_tests, is_interior
from tunecli.schedules.cpu.generic.plan import (
    LEAST_WORK_FOR_AN_ITEM,
    Loop,
    Plan,
    power_of_two_up_to,
)
from tunecli.schedules.cpu.generic.vectors import VectorScope
from tunecli.schedules.indexing import ceil_div
from tunecli.sizes import at_most, typical
from tunecli.targets.cpu.kernel import CpuKernel

_LONGEST_KEPT_ROW = 1 << 18
_MOST_ROW_VECTORS = 16
_MOST_ROW_NODES = 400
_FAR_APART = 1024
_TILES_AHEAD = 4
"""How far a transposition prefetches what it writes. What it reads takes twice that."""


def keepable_bodies(nest: Nest, plan: Plan) -> list[int]:
    """The exponentials that are summed along a row and then wanted again, as in a softmax."""
    if plan.vector is None or typical(nest.extents[plan.vector]) > _LONGEST_KEPT_ROW:
        return []
    reductions = [nest.nodes[at] for at in nest.outer_reductions]
    return [
        node.body
        for node in reductions
        if isinstance(node, Reduce)
        and node.axes == (plan.vector,)
        and node.body in nest.reachable(nest.value)
        and isinstance(body := nest.nodes[node.body], Apply)
        and body.function == "exp"
    ]


def _fits_registers(nest: Nest, plan: Plan) -> bool:
    """Whether all reductions are along one short row, whose vectors can then be spelt out."""
    reductions = [node for node in nest.nodes if isinstance(node, Reduce)]
    if not reductions or nest.ordered or nest.overwrites or plan.vector is None:
        return False
    extent = nest.extents[plan.vector]
    return (
        all(node.axes == (plan.vector,) for node in reductions)
        and len(nest.row_axes) == nest.rank - 1
        and isinstance(extent, int)
        and extent <= _MOST_ROW_VECTORS * plan.lanes
        and ceil_div(extent, plan.lanes) * len(nest.nodes) <= _MOST_ROW_NODES
    )


def emit_share(
    k: CpuKernel, task: Generic, nest: Nest, plan: Plan, keep: bool, item: Value, items: Value
) -> None:
    """One of so many even parts of a nest that is not empty, whatever its extents turn out."""
    *outer, last = [loop.steps for loop in plan.loops[: plan.shared]] or [1]
    rows = k.coerce(math.prod(outer), INDEX)
    chunks = k.minimum((items + rows - 1) // rows, last)
    with k.loop(*((item + end) * rows * chunks // items for end in (0, 1))) as part:
        emit_item(k, task, nest, plan, keep, part, chunks)


def emit_item(
    k: CpuKernel, task: Generic, nest: Nest, plan: Plan, keep: bool, item: Value, chunks: Index
) -> None:
    scope = VectorScope(k, task, nest, plan)
    if keep and _fits_registers(nest, plan):
        scope.row = {}
    elif keep and plan.vector is not None:
        length, bodies = nest.extents[plan.vector], keepable_bodies(nest, plan)
        scope.kept = {at: k.thread_scratch(length, nest.nodes[at].dtype) for at in bodies}
    chunk, rest = item % chunks, item // chunks
    fixed = {}
    for loop in reversed(plan.loops[: max(plan.shared - 1, 0)]):
        fixed[loop.axis], rest = rest % loop.steps, rest // loop.steps

    with ExitStack() as loops:
        firsts = {}
        for loop in _nesting(nest, plan):
            scope.hoist(nest.value, nest.index)
            if scope.row is not None and loop.axis == plan.vector:
                for _, vector in scope.row_vectors(loop.axis):
                    vector.write()
                return
            if loop.axis in fixed:
                step = fixed[loop.axis]
            elif loop in plan.loops[: plan.shared] and chunks != 1:
                low, high = ((chunk + end) * loop.steps // chunks for end in (0, 1))
                step = loops.enter_context(k.loop(low, high))
            else:
                step = loops.enter_context(k.loop(loop.steps))
            first = firsts[loop.axis] = _first_point(k, loop, step)
            if loop.axis == plan.vector:
                scope = scope.across_lanes(loop.axis, first, loop.width)
                scope.values |= {
                    at: k.load(row + first, loop.width) for at, row in scope.kept.items()
                }
            elif loop.axis != plan.across:
                scope = scope.bind({loop.axis: first})
        if plan.across is None:
            _write(k, scope)
        else:
            _write_tiles(k, scope, plan.loops[-2], firsts[plan.across])


def _nesting(nest: Nest, plan: Plan) -> list[Loop]:
    """A scan or a scatter of rows walks along each row, though threads divide the columns."""
    along_rows = (
        bool(nest.ordered) and plan.vector is not None and nest.stride(nest.index, plan.vector) == 1
    )
    return sorted(plan.loops, key=lambda loop: along_rows and loop.axis == plan.vector)


def _write(k: CpuKernel, scope: VectorScope) -> None:
    """Away from the edges, a second copy of the body runs without masks."""
    nest = scope.nest
    varying = {scope.vector, *range(nest.rank, len(nest.extents))}
    tests = interior_tests(nest) if not at_most(nest.work, LEAST_WORK_FOR_AN_ITEM) else {}
    if all(nest.free[at].isdisjoint(varying) for at in tests):
        scope.write()
        return
    inside = is_interior(scope, tests, scope.vector, scope.width)
    for case in k.cases(k.cast(inside, "int64"), (1, 0)):
        inner = scope.bind({})
        inner.assumed = tests if case else {}
        inner.write()


def _first_point(k: CpuKernel, loop: Loop, step: Value) -> Value:
    first = step * loop.width
    return k.minimum(first, loop.extent - loop.width) if loop.extent % loop.width else first


def _write_tiles(k: CpuKernel, scope: VectorScope, run: Loop, start: Value) -> None:
    """Computes vectors for a few neighbouring outputs, and transposes them to store them."""
    nest, vector, width = scope.nest, scope.vector, scope.width
    side = power_of_two_up_to(min(run.width, scope.plan.lanes))
    assert vector is not None
    stride = nest.stride(nest.index, vector)
    assert stride is not None
    output, tiles = scope.memory(OUTPUT), Loop(run.axis, run.width, side)
    tile = k.local(output.dtype, side * width)
    scope.hoist(nest.value)
    with k.loop(tiles.steps) as step:
        first = start + _first_point(k, tiles, step)
        with k.loop(side) as row:
            point = scope.bind({run.axis: first + row})
            k.store(tile + row * width, k.broadcast(point.stored_value(), width))
            for load in _streams(nest, vector, run.axis):
                source = scope.memory(load.operand) + point.first_lane(load.index)
                k.prefetch(source + 2 * _TILES_AHEAD * width, level=2)
        rows = k.transpose([k.load(tile + row * width, width) for row in range(side)])
        corner = output + scope.bind({run.axis: first}).first_lane(nest.index)
        piece = width if stride == side else min(side, width)
        for at in range(0, side * width, piece):
            woven, lane = rows[at // width], at % width
            lanes = k.shuffle(woven, woven, range(lane, lane + piece))
            destination = corner + (at // side * stride + at % side)
            k.store(destination, lanes)
            if typical(stride) >= _FAR_APART:
                k.prefetch(destination + _TILES_AHEAD * side, level=2)


def _streams(nest: Nest, along: int, across: int) -> list[Load]:
    """The loads that give each row of a tile its own stream: more than the hardware prefetches."""
    return [
        node
        for at in sorted(nest.reachable(nest.value))
        if isinstance(node := nest.nodes[at], Load)
        and nest.stride(node.index, along) == 1
        and abs(typical(nest.stride(node.index, across) or 0)) >= _FAR_APART
    ]
