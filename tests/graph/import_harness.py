"""Small ONNX models, and holding what the passes make of them to ONNX Runtime's answers."""

from collections import Counter

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tunecli.compiler.compile import compile_program
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import optimise, prepare
from tunecli.graph.semantics.evaluate import evaluate
from tunecli.ops.attention import Attention
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import BatchMatmul
from tunecli.targets.parse import parse_target
from tunecli.targets.target import CpuTarget

CPU = CpuTarget("x86_64-unknown-linux-gnu", "haswell", ("avx", "avx2", "fma"), threads=1)


class Sketch:
    """A model written as calls: `m.Relu(m.input(2, 3))`. Numbers and arrays become weights."""

    def __init__(self, opset=17, dtype="float32"):
        self.opset, self.dtype = opset, dtype
        self.rng = np.random.default_rng(0)
        self.nodes, self.weights, self.feeds, self.axes = [], [], {}, {}

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def input(self, *shape):
        return self.feed(self.random(*shape))

    def feed(self, array, axes=None):
        """`axes` is what the model declares, where that is not the array's shape."""
        name = f"x{len(self.feeds)}"
        self.axes[name] = np.shape(array) if axes is None else axes
        self.feeds[name] = np.asarray(array)
        return name

    def constant(self, value):
        array = np.asarray(value, self.dtype if isinstance(value, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            name = f"{op_type.lower()}{len(self.nodes)}"
            results = [f"{name}_{at}" for at in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), self.axes.get(name, x.shape)
            )
            for name, x in self.feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [
            helper.make_opsetid(name, 1) for name in {one.domain for one in self.nodes} if name
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def check(self, *outputs, target=CPU, tolerance=2e-5):
        return checked(self.model(*outputs), self.feeds, target, tolerance)


def checked(model, feeds, target=CPU, tolerance=2e-5):
    """The optimised graph, once it has given ONNX Runtime's answers."""
    graph = optimise(load_graph(model), target)
    assert_close(interpret(graph, feeds), run_peer(model, feeds), tolerance)
    return graph


def compiled(model, fallback=False, **options):
    """The model as generated code for this machine, with its axes left open."""
    target = parse_target("llvm", 1)
    program = prepare(load_graph(model, open_axes=True, **options), target)
    return compile_program(program, target, fallback=fallback)


def check_calls(model, calls, tolerance=2e-5, **options):
    """One compiled model gives ONNX Runtime's answers to each of the calls."""
    with compiled(model, **options) as ours:
        for feeds in calls:
            assert_close(ours.run(None, feeds), run_peer(model, feeds), tolerance)


def assert_close(outputs, wanted, tolerance=2e-5):
    for got, expected in zip(outputs, wanted, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(got, expected)


def run_peer(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model if isinstance(model, str) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def interpret(graph, feeds):
    """The graph's outputs by the tasks' references and ONNX's evaluator, with no generated code."""
    known = graph.copy()
    known.constants.update(feeds)
    for node in graph.nodes:
        with np.errstate(all="ignore"):
            results = [_run_task(node, known)] if node.task else evaluate(node, known)
        for name, result in zip(filter(None, node.outputs), results, strict=True):
            kind = graph.types[name]
            if kind.dtype != "object":
                result = np.asarray(result).astype(kind.dtype)
                assert node.binds or kind.shape in (None, result.shape), node.name
            known.constants[name] = result
    return [known.constants[value] for value in graph.outputs.values()]


def _run_task(node, graph):
    task, names = node.task, [operand.name for operand in node.task.inputs]
    inputs = {name: graph.constants[value] for name, value in zip(names, node.inputs, strict=True)}
    if isinstance(task, Conv):
        inputs |= {name: np.moveaxis(inputs[name], 1, -1) for name in {"x", "residual"} & {*names}}
    if isinstance(task, BatchMatmul):
        inputs["a"] = np.broadcast_to(inputs["a"], task.a_shape)
        inputs["b"] = np.broadcast_to(inputs["b"], task.b_shape)
    shaped = {
        operand.name: np.ascontiguousarray(inputs[operand.name]).reshape(operand.shape)
        for operand in task.inputs
    }
    assert all(array.dtype == task.dtype for array in shaped.values())
    y = task.reference(shaped)["y"]
    if isinstance(task, Attention):
        return y.swapaxes(1, 2)
    return np.moveaxis(y, -1, 1) if isinstance(task, Conv) else y.reshape(graph.shape(node.output))


def tasks(graph):
    return [node.task for node in graph.nodes if node.task]


def work(graph):
    """The operators that are neither tasks nor views, counted."""
    views = ("Reshape", "Transpose", "Slice", "Expand")
    return Counter(node.op_type for node in graph.nodes if not node.task and not node.is_a(*views))
