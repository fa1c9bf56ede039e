"""Which of a program's buffers are a decoder's cache, to be kept between runs."""

from collections.abc import Iterator
from dataclasses import replace

from tunecli.artifact.plan import CachedTensor, CachePlan
from tunecli.graph.lowering.kept_cache import paths
from tunecli.graph.precision.steps import operands_of
from tunecli.graph.program import IfStep, KernelStep, Program
from tunecli.ops.cache import Append
from tunecli.sizes import plain


def cache_plan(program: Program) -> CachePlan | None:
    match program.steps:
        case [IfStep(safeguard=True) as guard]:
            # Runs may go from one side to the other, so both must keep the same tensors.
            fast, exact = (
                cache_plan(replace(program, steps=side)) for side in (guard.then, guard.otherwise)
            )
            return fast if fast == exact else None
    for branch, steps in paths(program):
        appends = [
            (step, step.task)
            for step in steps
            if isinstance(step, KernelStep) and isinstance(step.task, Append) and step.task.spare
        ]
        if appends:
            tensors = [tensor for step, task in appends for tensor in _tensors(step, task)]
            task = appends[0][1]
            return CachePlan(
                *(plain(task.batch), plain(task.past), plain(task.keys)),
                tensors=tuple(sorted(tensors, key=lambda tensor: not tensor.past)),
                branch=branch,
            )
    return None


def _tensors(step: KernelStep, task: Append) -> Iterator[CachedTensor]:
    buffers = {name: slot.buffer for name, slot in operands_of(step).items()}
    for at, part in task.cached.items():
        heads, depth = plain(part.heads), plain(part.depth)
        yield CachedTensor(buffers[f"present{at}"], heads, depth, task.dtype, buffers[f"past{at}"])
        if task.packing:
            yield CachedTensor(buffers[f"packed{at}"], heads, depth, task.packing)
            yield CachedTensor(buffers[f"scales{at}"], heads, 1, "float32")
