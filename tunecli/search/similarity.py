"""Which tasks are alike, so that one's best config is a good start for another."""

import math
from collections.abc import Iterable
from functools import lru_cache

from tunecli.ops.task import Task
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config

PROFILE_WIDTH = 6


@lru_cache(maxsize=4096)
def task_profile(task: Task) -> tuple[float, ...]:
    """Logarithms of the sizes that decide a schedule, for any kind of task."""
    task = task.typical
    if not task.outputs:
        return (0.0,) * PROFILE_WIDTH
    output = task.outputs[0]
    columns = output.shape[-1] if output.shape else 1
    constant = sum(operand.size for operand in task.inputs if operand.constant)
    first = task.inputs[0].size if task.inputs else 0
    rows, depth = output.size / max(columns, 1), task.flops / max(output.size, 1)
    sizes = (rows, columns, depth, constant, first / max(output.size, 1), task.flops)
    return tuple(math.log2(max(size, 2**-8)) for size in sizes)


def distance(first: Task, second: Task) -> float:
    """Infinite across dtypes, whose configs say nothing of each other."""
    if first.dtype != second.dtype:
        return math.inf
    return math.dist(task_profile(first), task_profile(second)) + 2 * (first.kind != second.kind)


def transfers(space: Space, tuned: Iterable[tuple[Task, Config]], count: int) -> list[Config]:
    """The nearest tasks' configs, each moved to its closest point in this space."""
    known = [(task, config) for task, config in tuned if config.get("template") in space.families]
    found: list[Config] = []
    for task, config in sorted(known, key=lambda pair: distance(space.task, pair[0])):
        if len(found) == count or distance(space.task, task) == math.inf:
            break
        if (moved := space.nearest(config)) is not None and moved not in found:
            found.append(moved)
    return found
