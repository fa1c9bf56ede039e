"""Generic tasks on the CPU: fused, vectorised and threaded."""

import functools
import operator

from tunecli.ir.types import INDEX
from tunecli.ops.generic import Generic
from tunecli.ops.nest import Apply, Nest
from tunecli.ops.task import Task
from tunecli.schedules.cpu.generic.loops import emit_item, emit_share, keepable_bodies
from tunecli.schedules.cpu.generic.plan import (
    LEAST_WORK_FOR_AN_ITEM,
    Plan,
    is_open,
    most_items,
    plan_nest,
    plan_task,
)
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_LONG_FUNCTIONS = {"exp": 12, "sigmoid": 14, "tanh": 14, "erf": 16, "floor_div": 16}
_VERY_LONG_FUNCTIONS = frozenset(("expm1", "log", "log1p", "sin", "cos", "atan", "pow", "rem"))
_UNROLLED_INSTRUCTIONS = 160
_USUAL_PIECES = 4
_SECONDS_AN_INSTRUCTION = 3e-10
_SECONDS_AN_ITEM = 5e-8


class GenericTemplate(Template[Generic, CpuTarget]):
    """
    | Knob   | Meaning                                                                    |
    | unroll | Vectors in one step, which is also a reduction's independent totals        |
    | pieces | Work items for each thread                                                 |
    | keep   | Whether a softmax keeps a row of exponentials, or computes them once again |
    """

    name = "generic"
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, Generic)

    def knobs(self, task: Generic, target: CpuTarget) -> Knobs:
        if not task.tunable:
            # More pieces would cut the rows of a scan or a scatter too short to stream.
            pieces = 1 if any(nest.ordered for nest in task.nests) else _USUAL_PIECES
            return {"unroll": (_usual_unroll(task),), "pieces": (pieces,), "keep": (True,)}
        keeps = any(keepable_bodies(nest, plan_nest(nest, target, 1, 1)) for nest in task.nests)
        return {
            "unroll": (1, 2, 4, 8),
            "pieces": (1, 2, 4, 8, 16) if target.threads > 1 else (1,),
            "keep": (False, True) if keeps else (True,),
        }

    def features(self, task: Generic, config: Config, target: CpuTarget) -> Features:
        plans = plan_task(task, target, config["unroll"], config["pieces"])
        items = max(1, *(plan.items for plan in plans))
        rounds = ceil_div(items, target.threads)
        balance = items / (rounds * target.threads)
        unroll, usual = config["unroll"], _usual_unroll(task)
        # Too few totals wait for each other, and too many leave the registers.
        stalls = 1 + 0.1 * (max(unroll / usual, usual / unroll) - 1) + 0.3 * (not config["keep"])
        # Threads never run quite evenly, and the others wait for part of the last item.
        waiting = 1 + 0.03 / rounds
        busy = sum(plan.cost for plan in plans) * _SECONDS_AN_INSTRUCTION * stalls * waiting
        return Features(
            estimate_s=busy / (balance * target.threads) + rounds * _SECONDS_AN_ITEM,
            balance=balance,
            work_items=items / target.threads,
            register_use=2 * unroll / target.registers,
            unrolled_steps=unroll,
            l2_footprint=task.nbytes / target.threads / target.l2_bytes,
        )

    def emit(self, k: CpuKernel, task: Generic, config: Config, target: CpuTarget) -> None:
        plans = iter(plan_task(task, target, config["unroll"], config["pieces"]))
        for nests in task.stages:
            stage = [(nest, next(plans)) for nest in nests]
            if any(map(is_open, nests)):
                _emit_open_stage(k, task, stage, config)
                continue
            # An item takes the same part of every nest, so a thread writes whole rows of a
            # concatenation, and reads the rows that it has just made.
            items = max(plan.items for _, plan in stage)
            with k.parallel(items) as item:
                for nest, plan in stage:
                    with k.when(plan.items == items or item < plan.items):
                        emit_item(k, task, nest, plan, config["keep"], item, plan.chunks)


def _emit_open_stage(
    k: CpuKernel, task: Generic, stage: list[tuple[Nest, Plan]], config: Config
) -> None:
    """As many items as the call's sizes are worth. Axes too short for vectors get another plan."""
    most, keep = most_items(k.target, config["pieces"]), config["keep"]
    worth = k.coerce(sum(nest.work for nest, _ in stage), INDEX) // LEAST_WORK_FOR_AN_ITEM
    items = k.maximum(k.minimum(worth, most), 1)
    with k.parallel(items) as item:
        for nest, plan in stage:
            with k.when(k.coerce(nest.points(tuple(range(nest.rank))), INDEX) > 0):
                if all(loop.fits for loop in plan.loops):
                    emit_share(k, task, nest, plan, keep, item, items)
                    continue
                tests = (
                    k.coerce(loop.extent, INDEX) >= loop.width
                    for loop in plan.loops
                    if not loop.fits
                )
                fits = functools.reduce(operator.and_, tests)
                with k.when(fits):
                    emit_share(k, task, nest, plan, keep, item, items)
                with k.when(~fits):
                    short = plan_nest(nest, k.target, 1, most, short=True)
                    emit_share(k, task, nest, short, keep, item, items)


def _usual_unroll(task: Generic) -> int:
    """Four vectors where a reduction needs them to hide latency, and fewer for a long body."""
    functions = [
        node.function for nest in task.nests for node in nest.nodes if isinstance(node, Apply)
    ]
    if not _VERY_LONG_FUNCTIONS.isdisjoint(functions):
        return 1
    length = sum(_LONG_FUNCTIONS.get(function, 1) for function in functions)
    unroll = 4 if any(nest.outer_reductions for nest in task.nests) else 2
    while unroll > 1 and unroll * length > _UNROLLED_INSTRUCTIONS:
        unroll //= 2
    return unroll
