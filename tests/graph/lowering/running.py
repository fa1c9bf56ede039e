"""Small models in ONNX's text syntax, run by tunecli and by ONNX Runtime."""

import math
from contextlib import closing

import numpy as np
import onnx.parser
from onnx import helper

from tests.kernel_harness import host_targets
from tunecli.compiler.compile import compile_program
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.graph.program import IfStep, KernelStep, LoopStep, SizeStep, Slot
from tunecli.ops.cache import CACHE_SYMBOLS
from tunecli.ops.generic import RUN
from tunecli.sizes import substitute, symbols_in


def model(inputs, body, outputs="y", opset=23):
    """Weights are declared among the inputs with a value, as in `int64[1] axes = {0}`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    proto = onnx.parser.parse_model(f"{header} case ({inputs}) => ({outputs}) {{ {body} }}")
    weights = {tensor.name for tensor in proto.graph.initializer}
    kept = [value for value in proto.graph.input if value.name not in weights]
    del proto.graph.input[:]
    proto.graph.input.extend(kept)
    return proto


def sample(proto, seed=0, **sizes):
    """Floats around zero, and small integers. Open axes take their sizes by name."""
    rng, feed = np.random.default_rng(seed), {}
    for value in proto.graph.input:
        kind = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = [sizes.get(axis.dim_param, axis.dim_value) for axis in kind.shape.dim]
        low, high = {"b": (0, 2), "i": (-3, 3), "u": (0, 9), "f": (0, 1)}[dtype.kind]
        values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(low, high, shape)
        feed[value.name] = np.asarray(values).astype(dtype)
    return feed


def program_of(proto, target=None):
    return prepare(load_graph(proto, open_axes=True), target or host_targets()[0])


def compiled(proto, target=None):
    """A model of generated code alone, to use in a `with`."""
    target = target or host_targets()[0]
    return closing(compile_program(program_of(proto, target), target, fallback=False))


def generated(proto, feed, target=None):
    with compiled(proto, target) as runnable:
        return runnable.run(None, feed)


def interpreted(proto, feed):
    """The outputs from the NumPy references of the program's tasks, with no LLVM."""
    return Interpreter(program_of(proto), feed).outputs()


class Interpreter:
    def __init__(self, program, feed):
        self.program, self.sizes = program, {symbol.name: 0 for symbol in (*CACHE_SYMBOLS, RUN)}
        self.memory = {name: np.ravel(one) for name, one in {**program.constants, **feed}.items()}
        for name, array in feed.items():
            for axis, size in zip(program.buffers[name].shape, array.shape, strict=True):
                self.sizes |= {one.name: size for one in symbols_in(axis) if one.size == axis}

    def outputs(self):
        self.run(self.program.steps)
        return [
            self.at(Slot(name)).reshape(self.shape(name)) for name in self.program.outputs.values()
        ]

    def shape(self, name):
        return substitute(self.program.buffers[name].shape, self.sizes)

    def at(self, slot):
        size = math.prod(self.shape(slot.buffer))
        if slot.buffer not in self.memory or self.memory[slot.buffer].size != size:
            self.memory[slot.buffer] = np.zeros(size, self.program.buffers[slot.buffer].dtype)
        return self.memory[slot.buffer][substitute(slot.offset, self.sizes) :]

    def run(self, steps):
        for step in steps:
            match step:
                case KernelStep():
                    self.kernel(step)
                case SizeStep(symbol, Slot() as source):
                    self.sizes[symbol.name] = int(self.at(source)[0])
                case SizeStep(symbol, size):
                    self.sizes[symbol.name] = substitute(size, self.sizes)
                case IfStep():
                    self.run(step.then if self.at(step.condition)[0] else step.otherwise)
                case LoopStep(counter, trips, condition):
                    self.sizes[counter.name] = 0
                    for _ in range(substitute(trips, self.sizes)):
                        if condition and not self.at(condition)[0]:
                            break
                        self.run(step.body)
                        self.sizes[counter.name] += 1

    def kernel(self, step):
        task = step.task.at(self.sizes)
        inputs = {
            operand.name: self.at(slot)[: operand.size].reshape(operand.shape)
            for operand, slot in zip(task.inputs, step.inputs, strict=True)
        }
        results = task.reference(inputs)
        for operand, slot in zip(task.outputs, step.outputs, strict=True):
            self.at(slot)[: operand.size] = results[operand.name].ravel()


def assert_same(outputs, expected, message=""):
    for got, wanted in zip(outputs, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), message
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, message)
            continue
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        tolerance = 2e-3 if wanted.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(got, wanted, 0, tolerance * float(largest), err_msg=message)
