import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.kernel_harness import host_targets
from tunecli.compiler.compile import compile_program
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.ops.codec import decode_task, encode_task


def inverted_residual(size, outputs):
    rng = np.random.default_rng(0)
    shapes = {"expand": (40, 8, 1, 1), "filter": (40, 1, 3, 3), "project": (8, 40, 1, 1)}
    nodes = [
        helper.make_node("Conv", ["x", "expand"], ["wide"]),
        helper.make_node("Relu", ["wide"], ["expanded"]),
        helper.make_node("Conv", ["expanded", "filter"], ["filtered"], group=40, pads=[1] * 4),
        helper.make_node("Conv", ["filtered", "project"], ["narrow"]),
        helper.make_node("Add", ["narrow", "x"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "block",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 8, size, size))],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [
            numpy_helper.from_array(rng.standard_normal(shape, np.float32), name)
            for name, shape in shapes.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


@pytest.mark.parametrize(
    ("size", "outputs", "joined"),
    [
        (61, ["y"], [["expand", "depthwise", "project"]]),
        (61, ["y", "expanded"], [["depthwise", "project"]]),
        (61, ["y", "filtered"], [["expand", "depthwise"]]),
        (13, ["y"], []),
    ],
)
def test_only_large_maps_that_nothing_else_reads_are_fused_away(size, outputs, joined):
    model, target = inverted_residual(size, outputs), host_targets()[0]
    program = prepare(load_graph(model), target)
    tasks = [task for task in program.tasks() if task.kind == "separable"]
    assert [list(task.stages) for task in tasks] == joined
    assert [decode_task(encode_task(task)) for task in tasks] == tasks
    feeds = {"x": np.random.default_rng(1).standard_normal((1, 8, size, size), np.float32)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for got, wanted in zip(
        compile_program(program, target).run(None, feeds), expected, strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())
