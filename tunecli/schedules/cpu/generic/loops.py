"""The loops of one work item of a nest."""

from contextlib import ExitStack

from tunecli.ir.values import Value
from tunecli.ops.generic import Generic
from tunecli.ops.nest import Apply, Load, Nest, Reduce
from tunecli.schedules.cpu.generic.plan import Loop, Plan, transposed_loads
from tunecli.schedules.cpu.generic.vectors import VectorScope
from tunecli.targets.team import CpuKernel

_LONGEST_KEPT_ROW = 1 << 18


def keepable_bodies(nest: Nest, plan: Plan) -> list[int]:
    """The exponentials that are summed along a row and then wanted again, as in a softmax."""
    if plan.vector is None or nest.extents[plan.vector] > _LONGEST_KEPT_ROW:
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


def emit_item(k: CpuKernel, task: Generic, nest: Nest, plan: Plan, keep: bool, item: Value) -> None:
    scope = VectorScope(k, task, nest, plan)
    if keep and plan.vector is not None:
        length, bodies = nest.extents[plan.vector], keepable_bodies(nest, plan)
        scope.kept = {at: k.thread_scratch(length, nest.nodes[at].dtype) for at in bodies}
    chunk, rest = item % plan.chunks, item // plan.chunks
    fixed = {}
    for loop in reversed(plan.loops[: max(plan.shared - 1, 0)]):
        fixed[loop.axis], rest = rest % loop.steps, rest // loop.steps

    with ExitStack() as loops:
        firsts = {}
        for depth, loop in enumerate(plan.loops, 1):
            scope.hoist(nest.value, nest.index)
            if loop.axis in fixed:
                step = fixed[loop.axis]
            elif depth == plan.shared and plan.chunks > 1:
                low, high = ((chunk + end) * loop.steps // plan.chunks for end in (0, 1))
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
            scope.write()
        else:
            _write_tile(k, scope, plan.across, firsts[plan.across])


def _first_point(k: CpuKernel, loop: Loop, step: Value) -> Value:
    first = step * loop.width
    return k.minimum(first, loop.extent - loop.width) if loop.extent % loop.width else first


def _write_tile(k: CpuKernel, scope: VectorScope, across: int, first: Value) -> None:
    """Reads a square of each transposed source by its own rows, and writes it by the output's."""
    nest, vector, side = scope.nest, scope.vector, scope.width
    assert vector is not None
    corner, tiles = scope.bind({across: first}), {}
    for at in transposed_loads(nest, vector, across):
        load = nest.nodes[at]
        assert isinstance(load, Load)
        start = scope.memory(load.operand) + corner.first_lane(load.index)
        stride = nest.stride(load.index, vector) or 0
        tile = k.local(start.dtype, side * side)
        columns = [k.load(start + lane * stride, side) for lane in range(side)]
        for row, values in enumerate(k.transpose(columns)):
            k.store(tile + row * side, values)
        tiles[at] = tile, scope.pointer(load.operand).dtype == "float16"
    with k.loop(side) as row:
        inner = scope.bind({across: first + row})
        for at, (tile, is_half) in tiles.items():
            loaded = k.load(tile + row * side, side)
            inner.values[at] = scope.from_half(loaded) if is_half else loaded
        inner.write()
