"""Giving a program's step another task, and the constants that this needs."""

from collections.abc import Mapping
from dataclasses import replace

from tunecli.graph.program import Buffer, KernelStep, Program, Slot, Step
from tunecli.ops.separable import Separable
from tunecli.ops.task import Array, Task


class Constants:
    """A program's constants, and those that its variants add."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = dict(arrays)

    def add(self, name: str, array: Array) -> Slot:
        self.arrays[name] = array
        return Slot(name)

    def given_to(self, program: Program, steps: list[Step]) -> Program:
        """The program with the constants that these steps read, and no others."""
        read = {name for step in steps for name in step.reads} & self.arrays.keys()
        constants = {name: array for name, array in self.arrays.items() if name in read}
        buffers = {name: one for name, one in program.buffers.items() if one.kind != "constant"}
        for name, array in constants.items():
            buffers[name] = Buffer(name, "constant", array.shape, array.dtype.name)
        return replace(program, buffers=buffers, constants=constants)


def operands_of(step: KernelStep) -> dict[str, Slot]:
    names = (operand.name for operand in step.task.inputs + step.task.outputs)
    return dict(zip(names, step.inputs + step.outputs, strict=True))


def with_task(step: KernelStep, task: Task, added: Mapping[str, Slot]) -> KernelStep:
    slots = {**operands_of(step), **added}
    inputs = tuple(slots[operand.name] for operand in task.inputs)
    outputs = tuple(slots[operand.name] for operand in task.outputs)
    return replace(step, task=task, inputs=inputs, outputs=outputs)


def stages_of(step: KernelStep) -> tuple[list[KernelStep], list[Buffer]]:
    """A separable block as its convolutions, with the buffers between them.

    A product that reads the parts of a concatenation is the copy and then the convolution.
    """
    if not isinstance(step.task, Separable):
        return list(step.unjoined or [step]), []
    slots, stages, buffers = operands_of(step), [], []
    x, (*inner, _) = slots["x"], step.task.stages
    for name, conv in step.task.stages.items():
        y = slots["y"]
        if name in inner:
            y = Slot(f"{y.buffer}.{name}")
            buffers.append(Buffer(y.buffer, "temporary", conv.output_shape, conv.dtype))
        others = (slots[f"{name}.{operand.name}"] for operand in conv.inputs[1:])
        stages.append(replace(step, task=conv, inputs=(x, *others), outputs=(y,)))
        x = y
    return stages, buffers
