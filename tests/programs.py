"""Programs made by hand from one kind of kernel, and what NumPy makes of them."""

import math

import numpy as np

from tunecli.graph.program import (
    Buffer,
    CheckStep,
    IfStep,
    KernelStep,
    LoopStep,
    Program,
    SizeStep,
    Slot,
)
from tunecli.ops.conditions import Condition
from tunecli.ops.matmul import Matmul
from tunecli.sizes import Symbol, substitute
from tunecli.targets.cpu.host import host_target

TARGET = host_target(2)
WIDTH = 4
ROWS, COUNT = Symbol("rows", typical=8), Symbol("count", typical=8)


class Sketch:
    """Buffers of WIDTH columns, and steps that turn each of their rows by a rotation."""

    def __init__(self):
        self.buffers, self.constants, self.symbols = {}, {}, 0

    def input(self, name, shape, dtype="float32"):
        self.buffers[name] = Buffer(name, "input", shape, dtype)
        return name

    def output(self, name, rows):
        self.buffers[name] = Buffer(name, "output", (rows, WIDTH), "float32")
        return name

    def temporary(self, rows):
        name = f"temporary{len(self.buffers)}"
        self.buffers[name] = Buffer(name, "temporary", (rows, WIDTH), "float32")
        return name

    def symbol(self):
        self.symbols += 1
        return Symbol(f"symbol{self.symbols}")

    def product(self, source, result, rows=None):
        source, result = (
            one if isinstance(one, Slot) else Slot(str(one)) for one in (source, result)
        )
        name, rng = f"weight{len(self.constants)}", np.random.default_rng(len(self.constants))
        self.constants[name] = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH), np.float32))[0]
        self.buffers[name] = Buffer(name, "constant", (WIDTH, WIDTH), "float32")
        task = Matmul(self.buffers[result.buffer].shape[0] if rows is None else rows, WIDTH, WIDTH)
        return KernelStep(task, (source, Slot(name)), (result,), name, ("MatMul",))

    def program(self, steps):
        def named(kind):
            return tuple(name for name, buffer in self.buffers.items() if buffer.kind == kind)

        outputs = {name: name for name in named("output")}
        return Program(self.buffers, self.constants, tuple(steps), named("input"), outputs)


def counted_rows():
    """The first `count` rows of x, an input's value, and all of them."""
    sketch = Sketch()
    sketch.input("x", (ROWS.size, WIDTH))
    sketch.input("count", (), "int64")
    some, turned = sketch.output("some", COUNT.size), sketch.temporary(ROWS.size)
    return sketch.program(
        [
            sketch.product("x", turned),
            SizeStep(COUNT, Slot("count"), "read"),
            CheckStep(Condition(COUNT.size, "<=", ROWS.size, "too few rows"), "enough"),
            sketch.product(turned, some),
            sketch.product(turned, sketch.output("all", ROWS.size)),
        ]
    )


def evaluated(program, feed):
    """The outputs, with memory of its own for every buffer."""
    memory = {name: array.ravel() for name, array in (*feed.items(), *program.constants.items())}
    sizes = {}
    for name in program.inputs:
        for size, given in zip(program.buffers[name].shape, feed[name].shape, strict=True):
            sizes.setdefault(str(size), given)

    def shape_of(name):
        return substitute(program.buffers[name].shape, sizes)

    def at(slot):
        if len(memory.get(slot.buffer, ())) < (count := math.prod(shape_of(slot.buffer))):
            memory[slot.buffer] = np.zeros(count, np.float32)
        return memory.get(slot.buffer, np.zeros(0))[substitute(slot.offset, sizes) :]

    def run(steps):
        for step in steps:
            if isinstance(step, KernelStep):
                count = WIDTH * substitute(step.task.m, sizes)
                rows, weight = at(step.inputs[0])[:count], program.constants[step.inputs[1].buffer]
                at(step.outputs[0])[:count] = (rows.reshape(-1, WIDTH) @ weight).ravel()
            elif isinstance(step, SizeStep):
                source = step.source
                value = at(source)[0] if isinstance(source, Slot) else substitute(source, sizes)
                sizes[step.symbol.name] = int(value)
            elif isinstance(step, IfStep):
                run(step.then if at(step.condition)[0] else step.otherwise)
            elif isinstance(step, LoopStep):
                counter, trips = step.counter.name, substitute(step.trips, sizes)
                sizes[counter] = 0
                while sizes[counter] < trips and (not step.condition or at(step.condition)[0]):
                    run(step.body)
                    sizes[counter] += 1

    run(program.steps)
    shapes = {name: shape_of(name) for name in program.outputs}
    return [at(Slot(name))[: math.prod(shape)].reshape(shape) for name, shape in shapes.items()]
