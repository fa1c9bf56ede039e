"""Small ONNX models and hand-made programs, compiled as `tunecli compile` would."""

from functools import cache

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tunecli.compiler.compile import compile_program
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.graph.program import Buffer, KernelStep, Program, Slot
from tunecli.targets.cpu.host import host_target
from tunecli.workloads.samples.example_inputs import example_inputs

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
node = helper.make_node


def make_model(nodes, inputs, outputs, **weights):
    """`inputs` and `outputs` map names to (type, shape). A weight is an array, or a shape."""
    rng = np.random.default_rng(0)

    def tensor(name, value):
        if isinstance(value, tuple):
            fan_in = np.prod(value[1:]) if len(value) > 2 else value[0]
            value = (rng.standard_normal(value) / np.sqrt(fan_in)).astype(np.float32)
        return numpy_helper.from_array(value, name)

    def declared(values):
        return [helper.make_tensor_value_info(name, *kind) for name, kind in values.items()]

    initializers = [tensor(name, value) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "test", declared(inputs), declared(outputs), initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def dense():
    """Two layers. The hidden one is an output too."""
    return make_model(
        [
            node("Gemm", ["x", "w1", "b1"], ["sum"], name="first"),
            node("Relu", ["sum"], ["hidden"]),
            node("MatMul", ["hidden", "w2"], ["y"], name="second"),
        ],
        {"x": (FLOAT, [5, 12])},
        {"y": (FLOAT, [5, 7]), "hidden": (FLOAT, [5, 20])},
        w1=(12, 20),
        b1=(20,),
        w2=(20, 7),
    )


def lookup():
    """An embedding of 50 rows and a projection."""
    return make_model(
        [
            node("Gather", ["table", "ids"], ["rows"], name="embedding"),
            node("MatMul", ["rows", "w"], ["y"]),
        ],
        {"ids": (INT64, [6])},
        {"y": (FLOAT, [6, 3])},
        table=(50, 4),
        w=(4, 3),
    )


def with_fallbacks():
    """Kernels on both sides of Det, and an output whose shape depends on the data."""
    return make_model(
        [
            node("Tanh", ["x"], ["squashed"]),
            node("Det", ["squashed"], ["volume"], name="determinant"),
            node("Add", ["squashed", "volume"], ["y"]),
            node("Relu", ["y"], ["positive"]),
            node("NonZero", ["positive"], ["places"], name="where"),
        ],
        {"x": (FLOAT, [3, 3, 3])},
        {"y": (FLOAT, [3, 3, 3]), "places": (INT64, [3, None])},
    )


def hybrid():
    """A convolutional stem and an inverted residual, then attention and a classifier."""
    same = {"pads": [1, 1, 1, 1]}
    return make_model(
        [
            node("Conv", ["image", "stem", "stem_bias"], ["a"], strides=[2, 2], **same),
            node("Relu", ["a"], ["b"]),
            node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
            node("Conv", ["c", "wide"], ["d"], **same),
            node("Conv", ["d", "expand"], ["e"]),
            node("Relu", ["e"], ["f"]),
            node("Conv", ["f", "depthwise"], ["g"], group=48, **same),
            node("Relu", ["g"], ["h"]),
            node("Conv", ["h", "project"], ["i"]),
            node("Add", ["i", "d"], ["j"]),
            node("Reshape", ["j", "heads"], ["keys"]),
            node("Transpose", ["keys"], ["tokens"], perm=[0, 1, 3, 2]),
            node("MatMul", ["tokens", "keys"], ["scores"]),
            node("Softmax", ["scores"], ["weights"]),
            node("MatMul", ["weights", "tokens"], ["mixed"]),
            node("LayerNormalization", ["mixed", "gain"], ["normal"]),
            node("MatMul", ["normal", "classes"], ["k"]),
            node("Gelu", ["k"], ["y"]),
        ],
        {"image": (FLOAT, [1, 3, 28, 28])},
        {"y": (FLOAT, [1, 2, 49, 10])},
        stem=(16, 3, 3, 3),
        stem_bias=(16,),
        wide=(16, 16, 3, 3),
        expand=(48, 16, 1, 1),
        depthwise=(48, 1, 3, 3),
        project=(16, 48, 1, 1),
        heads=np.array([1, 2, 8, 49]),
        gain=(8,),
        classes=(8, 10),
    )


def program_of(proto, target):
    return prepare(load_graph(proto), target)


@cache
def compiled(make):
    """Shared between tests."""
    target = host_target(2)
    return compile_program(program_of(make(), target), target)


def inputs_of(model, seed=0):
    return dict(example_inputs(model.artifact.plan, np.random.default_rng(seed)))


def expected_outputs(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def assert_close(outputs, expected):
    assert len(outputs) == len(expected)
    for got, wanted in zip(outputs, expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max(initial=0))


def side_by_side(tasks):
    """A program of independent tasks on their sample inputs, with its feed and its reference."""
    buffers, constants, steps, feed, outputs, expected = {}, {}, [], {}, {}, []
    for number, task in enumerate(tasks):
        values = task.sample_inputs(np.random.default_rng(number))
        reference = task.reference(values)
        for operand in task.inputs + task.outputs:
            name = f"{number}.{operand.name}"
            kind = "constant" if operand.constant else "input"
            if operand in task.outputs:
                kind, outputs[name] = "output", name
                expected.append(reference[operand.name].reshape(operand.shape))
            else:
                (constants if operand.constant else feed)[name] = values[operand.name]
            buffers[name] = Buffer(name, kind, operand.shape, operand.dtype)
        slots = [
            tuple(Slot(f"{number}.{operand.name}") for operand in operands)
            for operands in (task.inputs, task.outputs)
        ]
        steps.append(KernelStep(task, *slots, task.name, (task.kind,)))
    return Program(buffers, constants, tuple(steps), tuple(feed), outputs), feed, expected
