import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graph.import_harness import Sketch, tasks, work


def conv(m, x=None):
    return m.Conv(x or m.input(2, 4, 4, 4), m.random(4, 4, 3, 3) / 6, pads=[1] * 4)


def batch_norm(m, x):
    return m.BatchNormalization(
        x, m.random(4), m.random(4), m.random(4), np.abs(m.random(4)), epsilon=0.1
    )


def tanh_gelu(m, x, cube, weight=0.044715):
    inner = m.Mul(m.Add(x, m.Mul(cube, weight)), math.sqrt(2 / math.pi))
    return m.Mul(m.Mul(0.5, x), m.Add(1.0, m.Tanh(inner)))


def erf(m, x):
    return m.Erf(m.Div(x, math.sqrt(2)))


def relu6(m, x):
    return m.Clip(m.Add(x, 3.0), 0.0, 6.0)


FUSED = [
    ("relu", lambda m, y: m.Relu(y)),
    ("clip_-1_2", lambda m, y: m.Clip(y, -1.0, 2.0)),
    ("leaky_relu_0.01", lambda m, y: m.LeakyRelu(y)),
    ("leaky_relu_0.25", lambda m, y: m.PRelu(y, np.float32([0.25]))),
    ("sigmoid", lambda m, y: m.Sigmoid(y)),
    ("tanh", lambda m, y: m.Tanh(y)),
    ("silu", lambda m, y: m.Mul(m.Sigmoid(y), y)),
    ("hard_sigmoid_0.2_0.5", lambda m, y: m.HardSigmoid(y)),
    ("hard_sigmoid_0.16666667_0.5", lambda m, y: m.Div(relu6(m, y), 6.0)),
    ("hard_swish", lambda m, y: m.HardSwish(y)),
    ("hard_swish", lambda m, y: m.Mul(y, m.HardSigmoid(y, alpha=1 / 6))),
    ("hard_swish", lambda m, y: m.Div(m.Mul(y, relu6(m, y)), 6.0)),
    ("hard_swish", lambda m, y: m.Mul(y, m.Mul(relu6(m, y), 1 / 6))),
    ("gelu", lambda m, y: m.Gelu(y)),
    ("gelu", lambda m, y: m.Mul(m.Mul(y, m.Add(erf(m, y), 1.0)), 0.5)),
    ("gelu", lambda m, y: m.Mul(y, m.Mul(0.5, m.Add(erf(m, y), 1.0)))),
    ("gelu", lambda m, y: m.Mul(m.Div(y, 2.0), m.Add(1.0, m.Erf(m.Mul(y, 0.70710678))))),
    ("gelu", lambda m, y: m.Mul(y, m.Add(m.Mul(erf(m, y), 0.5), 0.5))),
    ("gelu_tanh", lambda m, y: m.Gelu(y, approximate="tanh")),
    ("gelu_tanh", lambda m, y: tanh_gelu(m, y, m.Pow(y, 3.0))),
    ("gelu_tanh", lambda m, y: tanh_gelu(m, y, m.Mul(y, m.Mul(y, y)))),
    ("bias_relu", lambda m, y: m.Relu(batch_norm(m, y))),
    ("bias", lambda m, y: m.Div(m.Sub(m.Mul(m.random(4, 1, 1), y), 2.0), m.random(1, 4, 1, 1))),
    ("add_relu", lambda m, y: m.Relu(m.Add(m.input(2, 4, 4, 4), y))),
    ("relu_add", lambda m, y: m.Sum(m.Relu(y), m.input(2, 4, 4, 4))),
    (
        "bias_add",
        lambda m, y: m.Add(
            m.Add(m.Transpose(y, perm=[0, 2, 3, 1]), m.input(2, 4, 4, 4)), m.random(4)
        ),
    ),
    ("bias", lambda m, y: m.Add(m.Reshape(y, [2, 2, 2, 16]), m.random(2, 2, 1))),
]

UNFUSED = [
    lambda m, y: m.Add(y, m.random(4)),
    lambda m, y: m.Add(y, m.input(4, 1, 1)),
    lambda m, y: m.Add(y, m.random(1, 1, 4, 1, 1)),
    lambda m, y: m.Sub(1.0, y),
    lambda m, y: m.Div(1.0, y),
    lambda m, y: m.Add(y, y),
    lambda m, y: m.Mul(y, math.inf),
    lambda m, y: m.Clip(y, m.feed(np.float32(0))),
    lambda m, y: m.PRelu(y, m.random(4, 1, 1)),
    lambda m, y: m.Add(m.Relu(y), m.Exp(y)),
    lambda m, y: batch_norm(m, m.Transpose(y, perm=[0, 2, 1, 3])),
    lambda m, y: m.Add(m.Slice(y, [1], [3], [1]), m.input(2, 2, 4, 4)),
    lambda m, y: m.Mul(m.Mul(y, m.Add(erf(m, y), 1.0)), 0.51),
    lambda m, y: tanh_gelu(m, y, m.Pow(y, 3.0), weight=0.045),
    lambda m, y: m.Mul(y, m.HardSigmoid(y)),
]


@pytest.mark.parametrize(("name", "build"), FUSED)
def test_fused(name, build):
    m = Sketch(20)
    graph = m.check(build(m, conv(m)))
    assert ([task.epilogue.name for task in tasks(graph)], work(graph)) == ([name], {})


@pytest.mark.parametrize("build", UNFUSED)
def test_not_fused(build):
    m = Sketch()
    graph = m.check(build(m, conv(m)), tolerance=1e-3)
    assert [task.epilogue.name for task in tasks(graph)] == [""]
    assert not work(graph).keys() & {"Gelu", "HardSwish"}


def test_a_value_that_is_an_output_is_not_fused_away():
    m = Sketch()
    y = conv(m)
    assert work(m.check(y, m.Relu(y))) == {"Relu": 1}


def test_a_shared_weight_is_not_changed_for_its_other_user():
    m = Sketch()
    weight = m.constant(m.random(4, 4, 1))
    m.check(batch_norm(m, m.Conv(m.input(1, 4, 3), weight)), m.Conv(m.input(1, 4, 3), weight))


def test_a_residual_reaches_a_gemm_through_a_reshape():
    m = Sketch()
    x = m.input(2, 3, 4)
    y = m.Reshape(m.Gemm(m.Reshape(x, [6, 4]), m.random(4, 4), m.random(4)), [2, 3, 4])
    (node,) = (node for node in m.check(m.Add(x, y)).nodes if node.task)
    assert (node.task.name, node.name, node.op_types) == (
        "matmul_6x4x4_bias_add",
        "gemm1",
        ("Gemm", "Add"),
    )


def test_quick_gelu_is_a_swish():
    m = Sketch()
    x = m.input(5)
    assert work(m.check(m.Mul(x, m.Sigmoid(m.Mul(x, 1.702))))) == {"Swish": 1}


STEPS = [
    lambda m, a, b: conv(m, a),
    lambda m, a, b: conv(m, a),
    lambda m, a, b: m.MatMul(a, m.random(4, 4) / 2),
    lambda m, a, b: m.MatMul(a, m.Tanh(b)),
    lambda m, a, b: m.MatMul(m.Softmax(m.MatMul(a, m.Tanh(b))), a),
    lambda m, a, b: m.Add(a, b),
    lambda m, a, b: m.Add(a, b),
    lambda m, a, b: m.Relu(a),
    lambda m, a, b: m.Mul(a, m.Sigmoid(b)),
    lambda m, a, b: m.Mul(a, m.random(4)),
    lambda m, a, b: m.Add(m.random(4, 1, 1), a),
    lambda m, a, b: batch_norm(m, a),
    lambda m, a, b: m.Transpose(a, perm=[0, 2, 3, 1]),
    lambda m, a, b: m.Reshape(m.Relu(m.Reshape(a, [8, 16])), [2, 4, 4, 4]),
]


@settings(max_examples=150)
@given(st.integers(0, 1 << 30))
def test_random_graphs_with_shared_values(seed):
    m, rng = Sketch(), np.random.default_rng(seed)
    values = [m.input(2, 4, 4, 4)]
    for _ in range(10):
        a, b = (values[-min(rng.geometric(chance), len(values))] for chance in (0.7, 0.4))
        values.append(STEPS[rng.integers(len(STEPS))](m, a, b))
    m.check(*dict.fromkeys((values[-1], values[rng.integers(1, 11)])), tolerance=1e-4)
