"""Joins a depthwise convolution's step with the convolutions before and after it."""

from collections import Counter
from dataclasses import replace

from tunecli.graph.program import IfStep, KernelStep, LoopStep, Program, Step
from tunecli.ops.conv import Conv
from tunecli.ops.separable import Separable
from tunecli.schedules.registry import has_template
from tunecli.sizes import typical
from tunecli.targets.target import Target

# A smaller map stays in a core's cache anyway. These are the same for every machine, so that a
# model has the same tasks wherever it is compiled.
_LEAST_MAP_BYTES = 512 << 10
_MOST_WEIGHT_BYTES = 128 << 10
"""Of a neighbour, since a joined kernel reads them again for every line."""


def join_separable_convolutions(program: Program, target: Target) -> Program:
    readers = Counter(name for step in program.steps for name in step.reads)
    steps = _joined_steps(program, program.steps, readers, target)
    used = {*program.inputs, *program.outputs.values()}
    used.update(name for step in steps for name in (*step.reads, *step.writes))
    buffers = {name: buffer for name, buffer in program.buffers.items() if name in used}
    return replace(program, steps=steps, buffers=buffers)


def _joined_steps(
    program: Program, given: tuple[Step, ...], readers: Counter[str], target: Target
) -> tuple[Step, ...]:
    def feeds(first: KernelStep, second: KernelStep) -> bool:
        """Whether a large map goes from one convolution to the other, and nowhere else."""
        (written,), (slot,) = first.task.outputs, first.outputs
        return (
            second.inputs[0] == slot
            and second.task.inputs[0].shape == written.shape
            and program.buffers[slot.buffer].kind == "temporary"
            and readers[slot.buffer] == 1
            and typical(written.nbytes) >= _LEAST_MAP_BYTES
            and all(operand.name != "residual" for operand in first.task.inputs)
        )

    steps: list[Step] = []
    waiting = list(reversed(given))
    while waiting:
        step = waiting.pop()
        if isinstance(step, IfStep):
            then, otherwise = (
                _joined_steps(program, branch, readers, target)
                for branch in (step.then, step.otherwise)
            )
            step = replace(step, then=then, otherwise=otherwise)
        elif isinstance(step, LoopStep):
            step = replace(step, body=_joined_steps(program, step.body, readers, target))
        depthwise = _conv(step)
        if (
            not isinstance(step, KernelStep)
            or depthwise is None
            or not depthwise.depthwise
            or not has_template(Separable(None, depthwise, None), target)
        ):
            steps.append(step)
            continue
        members, expand, project = [step], None, None
        before, after = (steps[-1] if steps else None), (waiting[-1] if waiting else None)
        if isinstance(before, KernelStep) and _light(conv := _conv(before)) and feeds(before, step):
            members, expand = [before, *members], conv
            steps.pop()
        if (
            isinstance(after, KernelStep)
            and _pointwise(conv := _conv(after))
            and feeds(step, after)
        ):
            members, project = [*members, after], conv
            waiting.pop()
        steps.append(
            _joined(Separable(expand, depthwise, project), members) if members[1:] else step
        )
    return tuple(steps)


def _conv(step: Step) -> Conv | None:
    task = step.task if isinstance(step, KernelStep) else None
    if isinstance(task, Conv) and len(task.axes) == 2 and task.precision == "float32":
        return task
    return None


def _light(conv: Conv | None) -> bool:
    return conv is not None and conv.groups == 1 and conv.inputs[1].nbytes <= _MOST_WEIGHT_BYTES


def _pointwise(conv: Conv | None) -> bool:
    return conv is not None and conv.pointwise and _light(conv) and not conv.planar_input


def _joined(task: Separable, members: list[KernelStep]) -> KernelStep:
    return KernelStep(
        task,
        (members[0].inputs[0], *(slot for member in members for slot in member.inputs[1:])),
        members[-1].outputs,
        members[0].label,
        tuple(op_type for member in members for op_type in member.op_types),
    )
