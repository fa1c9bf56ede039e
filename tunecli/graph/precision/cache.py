"""A decoder's cache in 16 or 8 bits.

Attention then reads a rounded copy, which is written along with the presents and kept beside them.
"""

from dataclasses import replace

from tunecli.graph.precision.steps import with_task
from tunecli.graph.program import Buffer, KernelStep, Program, Slot, with_kernels
from tunecli.ops.attention import Attention
from tunecli.ops.cache import SPARE, Append
from tunecli.ops.formats import CACHE_FORMATS, FORMATS
from tunecli.ops.task import numpy_type
from tunecli.schedules.registry import has_template
from tunecli.sizes import substitute
from tunecli.targets.target import Target

CACHE = "KV cache"
"""Its name among a model's layers."""


def cache_formats(program: Program, target: Target) -> tuple[str, ...]:
    """Those narrower than the model's own. There are none unless it has a cache that is kept."""
    formats = []
    for name in CACHE_FORMATS:
        steps, _ = _packed_steps(program, name)
        tasks = {step.task for step in steps.values()}
        if tasks and all(has_template(task, target) for task in tasks):
            formats.append(name)
    return tuple(formats)


def cache_kernels(program: Program) -> list[int]:
    """The positions of those that a format changes."""
    return list(_packed_steps(program, CACHE_FORMATS[0])[0])


def with_cache_format(program: Program, name: str) -> Program:
    """Its kernels keep their positions, and its inputs and outputs their types."""
    steps, buffers = _packed_steps(program, name)
    replaced = with_kernels(program.steps, {at: (step,) for at, step in steps.items()})
    return replace(program, steps=replaced, buffers={**program.buffers, **buffers})


def _packed_steps(program: Program, name: str) -> tuple[dict[int, KernelStep], dict[str, Buffer]]:
    """The kernels that change, by position, and the buffers that they add."""
    (packing,) = FORMATS[name].dtypes
    width = numpy_type(packing).itemsize
    steps: dict[int, KernelStep] = {}
    buffers: dict[str, Buffer] = {}
    copies: dict[Slot, dict[str, Slot]] = {}
    """By the slot of a layer's present keys, the operands that its attention takes instead."""
    for position, step in enumerate(program.kernels()):
        task = step.task
        if isinstance(task, Append) and task.spare and width < numpy_type(task.dtype).itemsize:
            packed, keys = replace(task, packing=packing), step.outputs[0]
            added = {
                operand.name: Buffer(
                    f"{keys.buffer}.{operand.name}",
                    "temporary",
                    substitute(operand.shape, {SPARE.name: 0}),
                    operand.dtype,
                )
                for operand in packed.outputs[len(step.outputs) :]
            }
            buffers |= {buffer.name: buffer for buffer in added.values()}
            slots = [Slot(buffer.name) for buffer in added.values()]
            steps[position] = replace(step, task=packed, outputs=(*step.outputs, *slots))
            copies[keys] = dict(zip(("k", "k_scales", "v", "v_scales"), slots, strict=True))
        elif isinstance(task, Attention) and SPARE in task.symbols and step.inputs[1] in copies:
            narrow = replace(task, storage=packing)
            steps[position] = with_task(step, narrow, copies[step.inputs[1]])
    return steps, buffers
