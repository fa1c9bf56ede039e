"""Generic kernels of open size, on operands that end where a page that faults begins."""

from functools import cache

import numpy as np
import pytest

from tests.graph.lowering.random_graphs import OpenGraph
from tests.graph.lowering.running import Interpreter, model, program_of, sample
from tests.graph.lowering.test_random_graphs import EXAMPLES, target_for
from tests.kernel_harness import pool_of
from tunecli.measure.buffers import GuardedBuffer
from tunecli.ops.generic import Generic
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import render_cpu
from tunecli.sizes import substitute, symbols_in
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import StepTable

SIZES = ((0, 3), (5, 0), (1, 1), (2, 7), (15, 17), (16, 1), (31, 3), (33, 32), (3, 65))
IMAGE = "float[2,a,b,24] x, float[24] s"
LAST = "t = Transpose<perm=[0,3,1,2]>(x) u = {} y = Transpose<perm=[0,2,3,1]>(u)"
CASES = [
    ("float[a,b] x", "t = Transpose(x) y = Softmax(t)"),
    ("float[a,b] x, float[1] s", "y, mean = LayerNormalization(x, s)", "y, mean"),
    ("float[3,a] x, float[3,b] z", "c = Concat<axis=1>(x, z) y = ReduceMax(c)"),
    ("float[1,2,a,b] x", "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)"),
    (IMAGE, LAST.format("GroupNormalization<num_groups=2>(t, s, s)")),
]


@cache
def loaded(task, target):
    source = render_cpu(task, space_for(task, target).defaults[0], target)
    return source, LoadedCode([compile_object(target, source.text)], [source.symbol])


class Fenced(Interpreter):
    """It also runs each generic kernel, and holds it to the reference."""

    target = None

    def kernel(self, step):
        super().kernel(step)
        if not isinstance(step.task, Generic):
            return
        task, (source, code) = step.task.at(self.sizes), loaded(step.task, self.target)
        inputs = [
            GuardedBuffer.holding(self.at(slot)[: one.size], tight=True)
            for one, slot in zip(task.inputs, step.inputs, strict=True)
        ]
        shapes = [(one.shape, one.dtype) for one in task.outputs]
        shapes.append(((substitute(source.scratch_bytes, self.sizes),), "uint8"))
        outputs = [GuardedBuffer(*one, writable=True, tight=True) for one in shapes]
        sizes = np.array([self.sizes[one.name] for one in step.task.symbols], np.int64)
        addresses = [*(one.address for one in inputs + outputs), sizes.ctypes.data]
        pool_of(self.target.threads).run(StepTable([(code[source.symbol], addresses)]))
        assert not any(one.damage("an operand") for one in inputs + outputs)
        expected = self.at(step.outputs[0])[: task.size]
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(outputs[0].array, expected, 0, 1e-3 * largest, err_msg=task.name)


def is_taken(program, sizes):
    symbols = symbols_in([program.buffers[name].shape for name in program.inputs])
    conditions = substitute(program.conditions, sizes)
    return all(one.least <= sizes[one.name] <= one.most for one in symbols) and all(
        one.left == one.right or (one.relation == "<=" and one.left < one.right)
        for one in conditions
    )


def check(proto, target):
    program = program_of(proto, target)
    for a, b in SIZES:
        run = Fenced(program, sample(proto, a=a, b=b))
        run.target = target
        if is_taken(program, run.sizes):
            with np.errstate(all="ignore"):
                run.outputs()


@pytest.mark.parametrize("number", range(len(CASES)))
def test_rows_edges_and_empty_axes(number):
    check(model(*CASES[number]), target_for(number))


@pytest.mark.parametrize("seed", range(EXAMPLES, EXAMPLES + EXAMPLES // 4))
def test_random_graphs(seed):
    check(OpenGraph(seed).model(), target_for(seed))
