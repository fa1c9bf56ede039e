"""Lets a pointwise convolution read the parts of a concatenation where they already lie."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from tunecli.graph.program import KernelStep, Program, Slot, Step
from tunecli.ops.concat_matmul import ConcatMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.generic import Generic
from tunecli.ops.nest import Index, Load, Nest
from tunecli.schedules.registry import has_template
from tunecli.sizes import Size
from tunecli.targets.target import Target

_LEAST_RUN = 16
"""All parts are cut into runs of one length, and finding a shorter one costs more than a copy."""


@dataclass(frozen=True)
class _Part:
    column: int
    width: int
    pitch: int
    source: Slot


def join_concatenations(program: Program, target: Target) -> Program:
    readers = Counter(name for step in program.steps for name in step.reads)
    steps: list[Step | None] = list(program.steps)
    writers: dict[Slot, int] = {}
    for at, step in enumerate(program.steps):
        if not isinstance(step, KernelStep):
            continue
        if isinstance(step.task, Generic) and not step.task.checks_indices:
            writers[step.outputs[0]] = at
        elif _is_pointwise(step) and (x := step.inputs[0]) in writers:
            concat = program.steps[writers[x]]
            assert isinstance(concat, KernelStep)
            if program.buffers[x.buffer].kind == "temporary" and readers[x.buffer] == 1:
                joined = _joined(program, concat, step)
                if joined and has_template(joined[1].task, target):
                    steps[writers[x]], steps[at] = joined
    return replace(program, steps=tuple(filter(None, steps)))


def _is_pointwise(step: KernelStep) -> bool:
    conv = step.task
    if type(conv) is not Conv or conv.planar_input:
        return False
    return conv.pointwise and conv.dtype == "float32"


def _joined(
    program: Program, concat: KernelStep, step: KernelStep
) -> tuple[KernelStep | None, KernelStep] | None:
    """What is left of the concatenation, which is the parts that it computes, and the product."""
    task, conv = concat.task, step.task
    assert isinstance(task, Generic) and isinstance(conv, Conv)
    rows, depth = conv.batch * math.prod(conv.sizes), conv.in_channels
    if task.heavy or len(task.nests) < 2 or len(task.stages) > 1 or task.size != rows * depth:
        return None
    copies = {nest: part for nest in task.nests if (part := _copied(concat, nest, rows, depth))}
    parts: list[_Part] = []
    for part in (*sorted(copies.values(), key=lambda part: part.column), None):
        column = sum(one.width for one in parts)
        if width := (part.column if part else depth) - column:
            parts.append(_Part(column, width, depth, Slot(concat.outputs[0].buffer, column)))
        parts += filter(None, [part])
    widths, pitches = tuple(one.width for one in parts), tuple(one.pitch for one in parts)
    kinds = {program.buffers[part.source.buffer].kind for part in parts}
    if len(parts) < 2 or math.gcd(*widths) < _LEAST_RUN or "constant" in kinds:
        return None

    def only(nests: tuple[Nest, ...]) -> KernelStep:
        return replace(concat, task=replace(task, nests=nests))

    computed = tuple(nest for nest in task.nests if nest not in copies)
    product = replace(
        step,
        task=ConcatMatmul(rows, widths, pitches, conv.out_channels, conv.epilogue),
        inputs=(*(part.source for part in parts), *step.inputs[1:]),
        op_types=("Concat", *step.op_types),
        unjoined=(only(tuple(copies)), step),
    )
    return only(computed) if computed else None, product


def _copied(concat: KernelStep, nest: Nest, rows: Size, depth: int) -> _Part | None:
    """The columns that a nest fills, if it only copies them from evenly spaced rows."""
    load, target = nest.nodes[nest.value], nest.nodes[nest.index]
    if not isinstance(load, Load) or load.guard is not None or nest.extents[:-1] != (rows,):
        return None
    source, slot = nest.nodes[load.index], concat.inputs[load.operand]
    assert isinstance(source, Index) and isinstance(target, Index)
    pitch, width = nest.stride(load.index, 0), nest.extents[1]
    if (
        source.terms
        or target.terms
        or target.strides != ((0, depth), (1, 1))
        or nest.stride(load.index, 1) != 1
        or concat.task.inputs[load.operand].dtype != concat.task.dtype
        or not (isinstance(pitch, int) and isinstance(width, int) and pitch >= width)
    ):
        return None
    return _Part(target.offset, width, pitch, Slot(slot.buffer, slot.offset + source.offset))
