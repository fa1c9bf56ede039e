"""Small models in ONNX's text syntax, run by tunecli and by ONNX Runtime."""

import numpy as np
import onnx.parser
from onnx import helper

from tests.kernel_harness import host_targets
from tunecli.compiler.compile import compile_program
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare


def model(inputs, body, outputs="y", opset=23):
    """Weights are declared among the inputs with a value, as in `int64[1] axes = {0}`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    proto = onnx.parser.parse_model(f"{header} case ({inputs}) => ({outputs}) {{ {body} }}")
    weights = {tensor.name for tensor in proto.graph.initializer}
    kept = [value for value in proto.graph.input if value.name not in weights]
    del proto.graph.input[:]
    proto.graph.input.extend(kept)
    return proto


def sample(proto, seed=0):
    """Floats around zero, and small integers."""
    rng, feed = np.random.default_rng(seed), {}
    for value in proto.graph.input:
        kind = value.type.tensor_type
        dtype, shape = (
            helper.tensor_dtype_to_np_dtype(kind.elem_type),
            [d.dim_value for d in kind.shape.dim],
        )
        low, high = {"b": (0, 2), "i": (-3, 3), "u": (0, 9), "f": (0, 1)}[dtype.kind]
        values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(low, high, shape)
        feed[value.name] = np.asarray(values).astype(dtype)
    return feed


def program_of(proto, target=None):
    return prepare(load_graph(proto), target or host_targets()[0])


def generated(proto, feed, target=None):
    """The outputs from generated code alone."""
    target = target or host_targets()[0]
    compiled = compile_program(program_of(proto, target), target, fallback=False)
    try:
        return compiled.run(None, feed)
    finally:
        compiled.close()


def interpreted(proto, feed):
    """The outputs from the NumPy references of the program's tasks, with no LLVM."""
    program = program_of(proto)
    memory = {name: np.zeros(b.shape, b.dtype).ravel() for name, b in program.buffers.items()}
    memory |= {name: np.ravel(array) for name, array in {**program.constants, **feed}.items()}
    for step in program.steps:
        inputs = {
            operand.name: memory[slot.buffer][slot.offset :][: operand.size].reshape(operand.shape)
            for operand, slot in zip(step.task.inputs, step.inputs, strict=True)
        }
        results = step.task.reference(inputs)
        for operand, slot in zip(step.task.outputs, step.outputs, strict=True):
            memory[slot.buffer][:] = results[operand.name].ravel()
    return [memory[name].reshape(program.buffers[name].shape) for name in program.outputs.values()]


def assert_same(outputs, expected, message=""):
    for got, wanted in zip(outputs, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), message
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, message)
            continue
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        tolerance = 2e-3 if wanted.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(got, wanted, 0, tolerance * float(largest), err_msg=message)
