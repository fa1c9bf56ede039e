from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tunecli
from tunecli.comparison.onnx_runtime import compare_with_onnxruntime
from tunecli.comparison.rounding import rounding_error


def layers(arithmetic, fault=1.0):
    """Float32 in and out. `fault` scales one row in eight of the middle layer's weights."""
    rng, nodes, constants = np.random.default_rng(0), [], {}

    def node(op_type, *inputs, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    x = node("Cast", "x", to=TensorProto.FLOAT16) if arithmetic == "float16" else "x"
    for at, shape in enumerate(pairwise([96] * 6)):
        weight = rng.normal(0, 0.12, shape)
        weight[::8] *= fault if at == 2 else 1
        constants[f"w{at}"] = weight.astype("float16" if arithmetic == "float16" else "float32")
        if arithmetic == "quantised":
            constants.update(scale=np.float32(1 / 40), zero=np.uint8(128))
            x = node("QuantizeLinear", x, "scale", "zero")
            x = node("DequantizeLinear", x, "scale", "zero")
        x = node("Tanh", node("MatMul", x, f"w{at}"))
    y = node("Cast", x, to=TensorProto.FLOAT)
    ends = [[helper.make_tensor_value_info(one, TensorProto.FLOAT, [256, 96])] for one in ("x", y)]
    weights = [numpy_helper.from_array(np.asarray(one), name) for name, one in constants.items()]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


@pytest.mark.parametrize(("arithmetic", "fault"), [("float16", 1.1), ("quantised", 0.5)])
def test_a_narrow_model_matches_and_a_wrong_layer_in_it_does_not(arithmetic, fault, tmp_path):
    right, wrong = tmp_path / "right.onnx", tmp_path / "wrong.onnx"
    onnx.save(layers(arithmetic), right)
    onnx.save(layers(arithmetic, fault), wrong)
    inputs = {"x": np.random.default_rng(1).standard_normal((256, 96), np.float32)}
    with tunecli.compile(right, library=False) as model:
        assert compare_with_onnxruntime(model, right, inputs, 0).matches
        assert not compare_with_onnxruntime(model, wrong, inputs, 0).matches


def test_the_error_follows_the_coarsest_arithmetic():
    plain, quantised = layers("float32"), layers("quantised")
    assert rounding_error(plain, {"float32"}) == 0
    assert rounding_error(plain, {"bfloat16", "int8"}) > rounding_error(plain, {"bfloat16"}) > 0
    assert rounding_error(quantised, {"int8"}) == rounding_error(layers("float16"), ())


def test_sums_that_saturate_in_onnx_runtime_are_no_mismatch(tmp_path):
    nodes = [
        helper.make_node("QLinearMatMul", ["x", "s", "z", "w", "s", "wz", "big", "z"], ["y"]),
    ]
    constants = {"s": np.float32(1), "big": np.float32(9000), "z": np.uint8(0), "wz": np.int8(0)}
    constants["w"] = np.full((64, 64), 127, np.int8)
    ends = [[helper.make_tensor_value_info(one, TensorProto.UINT8, [8, 64])] for one in "xy"]
    weights = [numpy_helper.from_array(np.asarray(one), name) for name, one in constants.items()]
    graph = helper.make_graph(nodes, "full", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path := tmp_path / "model.onnx")
    with tunecli.compile(path, library=False) as compiled:
        inputs = {"x": np.full((8, 64), 255, np.uint8)}
        assert compare_with_onnxruntime(compiled, path, inputs, 0).matches
