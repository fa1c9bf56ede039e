"""Generic tasks on a GPU: a thread for each few elements, or a team for each row of a reduction."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.values import Pointer, Value
from tunecli.ops.generic import Generic
from tunecli.ops.nest import Index, Load, Nest, Reduce
from tunecli.ops.task import Task
from tunecli.schedules import functions
from tunecli.schedules.cuda.occupancy import (
    BARRIER_LATENCY,
    L2_BYTES_PER_CYCLE,
    LAUNCH_S,
    MEMORY_LATENCY,
    SCHEDULERS,
    Occupancy,
    overlapped,
    sizes_up_to,
)
from tunecli.schedules.cuda.sources import aligned_run, unravel
from tunecli.schedules.expression import Scope
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.sizes import typical
from tunecli.targets.target import CudaTarget

_TEAMS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_SPLITS = (4, 16, 64, 256)
_LEAST_SPLIT_POINTS = 2048
_MOST_SPLIT_TEAMS = 256
"""For each multiprocessor. More rows than that keep it busy without being split."""
_PARTIAL_BYTES = 8
_MOST_UNROLLED_NODES = 256
_SECTOR_ELEMENTS = 8
"""Float32 values in the least that memory delivers."""
_LOADS_IN_FLIGHT = 4


@dataclass(frozen=True)
class NestPlan:
    """How a nest's points are dealt to the threads of its blocks."""

    nest: Nest
    threads: int
    rows: tuple[int, ...]
    """Axes that are shared among teams, with the one that is contiguous in the output last."""
    along: tuple[int, ...]
    """Output axes inside the reductions, which are shared within a team."""
    team: int
    spread: int
    """The distance between a team's threads. Whatever is contiguous should go to neighbours."""
    unroll: int
    """Neighbouring rows that one thread takes, so that the compiler can make vectors of them."""
    split: int
    """Teams, in different blocks, that share a row. Each reduction is then a launch of its own."""

    @classmethod
    def of(cls, nest: Nest, config: Config) -> "NestPlan":
        threads, usual = max(config["threads"], config["team"]), typical(nest)
        free = [axis for axis in range(nest.rank) if axis not in nest.ordered]
        free.sort(key=lambda axis: -abs(usual.stride(usual.index, axis) or 0))
        rows = tuple(axis for axis in free if axis in nest.row_axes)
        along = tuple(axis for axis in free if axis not in nest.row_axes)
        team = min(config["team"], sizes_up_to(_longest_row(usual), _TEAMS)[-1])
        across_rows = bool(rows) and _reading_step(usual, rows[-1]) < _reduction_step(usual)
        plain = rows and not nest.outer_reductions and not nest.ordered
        unroll = aligned_run(config["unroll"], nest.extents[rows[-1]]) if plain else 1
        spread = threads // team if across_rows else 1
        split = config["split"] if team > 1 else 1
        return cls(nest, threads, rows, along, team, spread, unroll, split)

    @property
    def items(self) -> int:
        return self.nest.points(self.rows) // self.unroll

    @property
    def blocks(self) -> int:
        return -(-self.items * self.team // self.threads)

    @property
    def neighbours(self) -> int:
        """How many threads in a row read neighbouring elements."""
        if self.spread > 1 or not self.nest.outer_reductions:
            return self.threads // self.team
        return self.team if _reduction_step(self.nest) == 1 else 1


class TeamScope(Scope):
    """Where every thread of a team has the same values, they share each reduction's work."""

    plan: NestPlan
    thread: Value
    member: Value
    part: Value
    together = False
    partials: Mapping[int, Pointer]
    """Where earlier launches left this row's partial results, by the reduction's node."""
    unfinished: int | None = None
    """The reduction of which this team computes only its part."""

    def shared_out(self, axes: Sequence[int], loops: ExitStack, parts: int) -> "TeamScope":
        """The scope inside a loop over this thread's share of some axes, among `parts` teams."""
        sizes, team = [self.nest.extents[axis] for axis in axes], self.plan.team
        first = self.member + self.part * team if parts > 1 else self.member
        point = loops.enter_context(self.k.loop(first, math.prod(sizes), team * parts))
        inner = self.bind(dict(zip(axes, unravel(point, sizes), strict=True)))
        inner.together = False
        return inner

    def reduce(self, at: int, node: Reduce) -> Value:
        if not self.together:
            return super().reduce(at, node)
        k, combine = cast(GpuKernel, self.k), partial(functions.combine, self.k, node.function)
        total = k.variable(self.start(node))
        axes = sorted(node.axes, key=lambda axis: -_reading_step(self.nest, axis))
        with ExitStack() as loops:
            if at in self.partials:
                part = loops.enter_context(k.loop(self.member, self.plan.split, self.plan.team))
                value = k.load(self.partials[at] + part)
            else:
                parts = self.plan.split if at == self.unfinished else 1
                value = self.shared_out(axes, loops, parts).value(node.body)
            total.set(combine(total.get(), value))

        result, spread, end = total.get(), self.plan.spread, self.plan.spread * self.plan.team
        while spread < min(end, WARP):
            result = combine(result, k.swap(result, spread))
            spread *= 2
        if spread == end:
            return result
        # The team spans several warps.
        results = k.shared(self.plan.threads, node.dtype)
        k.store(results + self.thread, result)
        k.barrier()
        first = results + (self.thread & ~(end - spread))
        result = k.load(first)
        for distance in range(spread, end, spread):
            result = combine(result, k.load(first + distance))
        return result


class GenericTemplate(Template[Generic, CudaTarget]):
    """
    | Knob    | Meaning                                                           |
    | threads | In a block                                                        |
    | team    | Threads that share a reduction                                    |
    | unroll  | Elements that a thread takes                                      |
    | split   | Blocks that share a long row, at the cost of a launch to merge it |
    """

    name = "cuda_generic"
    target_kind = "cuda"
    open_sizes = True

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return isinstance(task, Generic)

    def knobs(self, task: Generic, target: CudaTarget) -> Knobs:
        nodes = sum(len(nest.nodes) for nest in task.nests)
        plain = any(not nest.outer_reductions and not nest.ordered for nest in task.nests)
        return {
            "threads": (64, 128, 256),
            "team": sizes_up_to(max(map(_longest_row, task.nests)), _TEAMS),
            "unroll": (1, 2, 4) if plain and 4 * nodes <= _MOST_UNROLLED_NODES else (1,),
            "split": _splits(task, target),
        }

    def features(self, task: Generic, config: Config, target: CudaTarget) -> Features:
        plans = [NestPlan.of(nest, config) for nest in task.nests]
        main = max(plans, key=lambda plan: plan.nest.work)
        nest, blocks = main.nest, max(1, sum(plan.blocks * plan.split for plan in plans))
        reductions = len(nest.outer_reductions)
        sharers = main.team * main.split
        steps = ceil_div(_longest_row(nest), sharers) * (reductions + bool(main.along)) or 1
        if main.team == 1:
            steps = max(steps, nest.work // max(1, main.items * len(nest.nodes) * main.unroll))
        folding = reductions * (math.log2(main.team) + main.team // WARP / 2)
        instructions = (
            30 + 3 * steps * len(nest.nodes) * main.unroll / (1 + reductions) + 4 * folding
        )
        waste = max(1, _SECTOR_ELEMENTS / main.neighbours)
        loaded = 4 * main.threads * steps * main.unroll * waste
        features = Occupancy(target, blocks, main.threads, registers=32).features(
            task,
            busy=overlapped(
                main.threads / WARP * instructions / SCHEDULERS, loaded / L2_BYTES_PER_CYCLE
            ),
            latency=2 * instructions
            + MEMORY_LATENCY * (1 + steps / _LOADS_IN_FLIGHT)
            + BARRIER_LATENCY * folding,
            extra_s=reductions * LAUNCH_S if main.split > 1 else 0.0,
        )
        return replace(features, inner_steps=steps, unrolled_steps=main.unroll, loads_per_fma=waste)

    def emit(self, k: GpuKernel, task: Generic, config: Config, target: CudaTarget) -> None:
        # A reduction over a broadcast can have far more points than any operand has elements.
        for nest in task.nests:
            for node in nest.nodes:
                if isinstance(node, Reduce):
                    k.will_index(nest.points(node.axes))
        launches = [[NestPlan.of(nest, config) for nest in stage] for stage in task.stages]
        if launches and launches[0][0].split > 1:
            _emit_split(k, task, launches[0][0])
            return
        for plans in launches:
            with k.launch(sum(plan.blocks for plan in plans), plans[0].threads) as at:
                block = at.block
                for plan in (plan for plan in plans if plan.blocks):
                    with k.when(block < plan.blocks if plans[1:] else True):
                        _emit_nest(k, task, plan, replace(at, block=block), {})
                    block -= plan.blocks


def row_by_block(
    k: GpuKernel,
    task: Generic,
    operands: Mapping[str, Pointer],
    thread: Value,
    threads: int,
    row: Value,
) -> Callable[[Value], Value]:
    """A whole block reduces one row of a norm. The result gives the float32 at any column."""
    (nest,) = task.nests
    *rows, along = range(nest.rank)
    scope = TeamScope(k, task, nest, operands)
    scope.plan = NestPlan(nest, threads, tuple(rows), (along,), threads, 1, 1, 1)
    scope.thread = scope.member = thread
    scope.together, scope.partials = True, {}
    scope = scope.bind(dict(zip(rows, unravel(row, nest.extents[:along]), strict=True)))
    scope.hoist(nest.value)
    scope.together = False
    return lambda column: k.cast(scope.bind({along: column}).stored_value(), "float32")


def _splits(task: Generic, target: CudaTarget) -> tuple[int, ...]:
    """Worth trying where a few long rows would leave most of the GPU idle."""
    if len(task.nests) != 1:
        return (1,)
    (nest,) = task.nests
    most = min(
        _longest_row(nest) // _LEAST_SPLIT_POINTS,
        _MOST_SPLIT_TEAMS * target.multiprocessors // max(1, nest.points(tuple(nest.row_axes))),
    )
    return (1, *(split for split in _SPLITS if split <= most))


def _emit_split(k: GpuKernel, task: Generic, plan: NestPlan) -> None:
    """A launch for each reduction, and one that writes. The order of every sum is fixed."""
    nest, size = plan.nest, plan.items * plan.split * _PARTIAL_BYTES
    reductions = sorted(nest.outer_reductions)
    scratch = k.scratch(len(reductions) * size, "uint8")
    for done, unfinished in enumerate([*reductions, None]):
        parts = 1 if unfinished is None and not plan.along else plan.split
        with k.launch(plan.blocks, plan.threads, parts=parts, follows=done > 0) as at:
            partials = {
                node: (scratch + number * size).as_dtype(cast(Reduce, nest.nodes[node]).dtype)
                for number, node in enumerate(reductions[: done + 1])
            }
            _emit_nest(k, task, plan, at, partials, unfinished)


def _emit_nest(
    k: GpuKernel,
    task: Generic,
    plan: NestPlan,
    at: Position,
    partials: Mapping[int, Pointer],
    unfinished: int | None = None,
) -> None:
    """Write the nest's output, or else the partial results of its `unfinished` reduction."""
    nest, teams, thread = plan.nest, plan.threads // plan.team, at.thread
    outside = TeamScope(k, task, nest, k.operands)
    outside.plan, outside.thread, outside.together = plan, thread, plan.team > 1
    outside.member = thread // plan.spread % plan.team
    outside.part, outside.unfinished = at.part, unfinished
    item = at.block * teams + (thread % teams if plan.spread > 1 else thread // plan.team)
    wanted = item < plan.items if plan.items % teams else True
    sizes = [nest.extents[axis] for axis in plan.rows]
    with ExitStack() as nesting:
        # Spare teams repeat the last row, because shuffles and barriers wait for every thread.
        if outside.together:
            item = k.minimum(item, plan.items - 1)
        else:
            nesting.enter_context(k.when(wanted))
        first = dict(zip(plan.rows, unravel(item * plan.unroll, sizes), strict=True))
        own = {node: start + item * plan.split for node, start in partials.items()}
        outside.partials = {node: start for node, start in own.items() if node != unfinished}
        if plan.unroll > 1:
            _write_neighbours(outside, first, plan.rows[-1], plan.unroll)
            return
        scope = outside.bind(first)
        if unfinished is not None:
            result = scope.value(unfinished)
            with k.when(wanted), k.when(outside.member.eq(0)):
                k.store(own[unfinished] + at.part, result)
            return
        scope.hoist(nest.value, nest.index)
        for axis in nest.ordered:
            scope = scope.bind({axis: nesting.enter_context(k.loop(nest.extents[axis]))})
            scope.hoist(nest.value, nest.index)
        if outside.together:
            nesting.enter_context(k.when(wanted))
        scope.shared_out(plan.along, nesting, plan.split).write()


def _write_neighbours(outside: TeamScope, first: dict[int, Value], axis: int, count: int) -> None:
    """All loads come before all stores, and in 64 bits their addresses are seen to adjoin."""
    k, nest = outside.k, outside.nest
    start = k.cast(first[axis] & -count, "int64")
    row = outside.bind({other: at for other, at in first.items() if other != axis})
    row.hoist(nest.value, nest.index)
    scopes = [row.bind({axis: start + step}) for step in range(count)]
    for scope in scopes:
        scope.hoist(nest.value, nest.index)
    for scope in scopes:
        scope.write()


def _longest_row(nest: Nest) -> int:
    """The most points that a team could share. An ordered nest is each thread's own."""
    reductions = (cast(Reduce, nest.nodes[at]) for at in nest.outer_reductions)
    if nest.ordered or not nest.outer_reductions:
        return 1
    along = tuple(axis for axis in range(nest.rank) if axis not in nest.row_axes)
    return max(nest.points(along), *(nest.points(node.axes) for node in reductions))


def _reading_step(nest: Nest, axis: int) -> float:
    """The least that any load moves for one step along an axis."""
    indices = (nest.nodes[node.index] for node in nest.nodes if isinstance(node, Load))
    steps = (dict(cast(Index, index).strides).get(axis) for index in indices)
    return min((abs(typical(step)) for step in steps if step), default=math.inf)


def _reduction_step(nest: Nest) -> float:
    axes = (axis for node in nest.nodes if isinstance(node, Reduce) for axis in node.axes)
    return min((_reading_step(nest, axis) for axis in axes), default=0)
